"""Flax NNX modules."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from thinc.types import ArgsKwargs

from thinc_shims.arrays import aligned_copy
from thinc_shims.backend import modes
from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.contract import Kind, Variable
from thinc_shims.backend.trace_cache import BoundedCache
from thinc_shims.errors import LoadError, MissingFrameworkError, ShimError
from thinc_shims.interrupts import interruptible
from thinc_shims.rng import Seeds

from . import calling, masks
from .backend import JaxModel, JaxRules, new_key
from .contents import Contents
from .programs import MAX_PROGRAMS
from .runner import Values
from .tensors import adopted, is_differentiable, is_tensor, to_tensor
from .trees import LeafVariable

_DROPOUT_RATES = ((nnx.Dropout, "rate"), (nnx.MultiHeadAttention, "dropout_rate"))


class NnxRules(JaxRules):
    def is_variable(self, obj: Any) -> bool:
        return isinstance(obj, nnx.Variable)


class NnxBackend(JaxModel):
    rules = NnxRules()

    def __init__(self, module: Any, stream: LeafVariable | None = None) -> None:
        if not hasattr(nnx.Variable, "get_raw_value"):
            raise MissingFrameworkError(
                'NNX modules need a newer Flax, and so Python 3.11. Run: pip install "flax>=0.12.8"'
            )
        super().__init__(module, stream)
        self._contents: Contents | None = None
        # An object stands for each state that the module has been in, as it is quicker to hash.
        self._states: BoundedCache[object] = BoundedCache(MAX_PROGRAMS)

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, nnx.Module)

    @property
    def contents(self) -> Contents:
        if self._contents is None or not self._contents.is_current():
            self._contents = Contents(self.module)
            key = self._contents.fingerprint()
            self._state = self._states.get(key) or self._states.put(key, object())
        return self._contents

    def variables(self) -> tuple[Variable, ...]:
        if self.is_checked and self._known[2]:
            return self._known[2]
        found = self.contents.variables
        kinds = list(map(self._kind, found.values()))
        if found is not self._known[0] or kinds != self._known[1]:
            listed = zip(found, found.values(), kinds, strict=True)
            self._known = (found, kinds, (*listed, self.rng_variable()))
        return self._known[2]

    def _kind(self, variable: nnx.Variable) -> Kind:
        if isinstance(variable, nnx.Param) and is_differentiable(self.value_of(variable)):
            return "trainable" if variable.get_metadata("trainable", True) else "frozen"
        if isinstance(variable, nnx.RngState):
            return "rng"
        return "transient" if isinstance(variable, nnx.Intermediate) else "buffer"

    def value_of(self, handle: Any) -> jax.Array:
        if handle is self.stream:
            return handle.value
        value = handle.get_raw_value()
        if not is_tensor(value):
            handle.set_raw_value(value := adopted(value, f"A {type(handle).__name__}"))
        return value

    def set_value(self, handle: Any, value: jax.Array) -> None:
        if handle is self.stream:
            handle.value = value
        else:
            handle.set_raw_value(value)

    def settings(self) -> Hashable:
        return self._state

    def apply(self, values: Values, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, None, Values]:
        training = mode.training
        # A variable can be changed only under the trace in which it was made.
        module = nnx.clone(self.module)
        own, copied = self.contents, Contents(module)
        for path, variable in own.variables.items():
            copied.variables[path].set_raw_value(values[id(variable)])
        _set_modes(copied.layers, training)
        numbers = Contents(module).numbers()
        if mode.masked:
            inputs = masks.with_mask(module.__call__, inputs, module)
        key, after = self.draw(values, training, calling.takes_key(module.__call__, inputs))
        first, second = jax.random.split(key)
        offers = calling.offers(training, first) | {"rngs": nnx.Rngs(second)}
        inputs = calling.completed(module.__call__, inputs, offers, module)
        with _modes_in_sequentials(copied.layers, training), interruptible():
            outputs = module(*inputs.args, **inputs.kwargs)
        copied = Contents(module)
        for path, number in copied.numbers().items():
            if number is not numbers.get(path, number) and number != numbers[path]:
                raise ShimError(
                    f"The model changes its attribute {path!r} as it runs, which a compiled "
                    "function can't do. Keep that value in an nnx.Variable."
                )
        for path, variable in own.variables.items():
            # NNX's transforms put new arrays into all variables, also into those they only read.
            if path in copied.variables and not isinstance(variable, nnx.Param):
                value = copied.variables[path].get_raw_value()
                after[id(variable)] = value if is_tensor(value) else jnp.asarray(value)
        return outputs, None, after

    def set_dropout(self, rate: float) -> None:
        for layer, attribute in modes.dropout_attributes(self.contents.layers, _DROPOUT_RATES):
            if getattr(layer, attribute) != rate:
                setattr(layer, attribute, rate)
                if layer.rngs is None:  # It was made with a rate of zero.
                    layer.rngs = nnx.data(nnx.RngStream(new_key(Seeds.fresh()), tag="dropout"))

    def tie(self, path: str, handle: nnx.Variable) -> bool:
        return self._put(path, handle)

    def set_frozen(self, handles: Collection[nnx.Variable], frozen: bool) -> None:
        for handle in handles:
            handle.set_metadata(trainable=not frozen)

    def extra_state(self) -> dict[str, Any] | None:
        return self.contents.arrays() or None

    def set_extra_state(self, state: dict[str, Any]) -> None:
        own = self.contents.arrays()
        for path, value in state.items():
            old, new = (self.to_array(each) for each in (own[path], value))
            if old.shape != new.shape:
                raise LoadError(
                    f"Can't load {path!r}: saved as {new.shape}, but the model has {old.shape}. "
                    "Build the model with the sizes it was trained with."
                )
            if old.tobytes() != new.tobytes() and not self._put(path, _like(own[path], new)):
                raise LoadError(f"Can't load {path!r} into a tuple. Keep it in an nnx.Variable.")

    def _put(self, path: str, value: Any) -> bool:
        items, key = self.contents.places[path]
        if not isinstance(items, tuple):
            items[key] = value
        return not isinstance(items, tuple)


def _like(old: Any, new: Any) -> Any:
    return to_tensor(aligned_copy(new), old) if is_tensor(old) else new.copy()


class _Switch(NamedTuple):
    """An attribute that `train()` makes False and `eval()` True."""

    layer: nnx.Module
    name: str
    training: bool


def _set_modes(layers: list[nnx.Module], training: bool) -> None:
    switches = [
        _Switch(layer, name, not vars(layer)[name])
        for layer in layers
        for name in ("deterministic", "use_running_average")
        if name in vars(layer)
    ]
    # Those that are on are set too, because layers refuse the None that some of them start with.
    on = [switch for switch in switches if switch.training]
    on += modes.to_train(switches, lambda switch: switch.name == "use_running_average")
    for switch in on if training else switches:
        setattr(switch.layer, switch.name, not training)


@contextlib.contextmanager
def _modes_in_sequentials(layers: list[nnx.Module], training: bool) -> Iterator[None]:
    """Bind the mode to each layer of a Sequential that takes it as an argument.

    A Sequential has no way to pass it on.
    """
    first, flags = ArgsKwargs((None,), {}), calling.flags(training)
    with contextlib.ExitStack() as stack:
        for steps in [each.layers for each in layers if isinstance(each, nnx.Sequential)]:
            for index, step in enumerate(steps):
                if not isinstance(step, nnx.Module):
                    continue
                if mode := calling.completed(step, first, flags, step).kwargs:
                    steps[index] = functools.partial(step, **mode)
                    stack.callback(steps.__setitem__, index, step)
        yield
