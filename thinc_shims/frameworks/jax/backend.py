"""The backend for a pure function and its parameters, and what Flax's backends share with it."""

import copy
import functools
import inspect
import operator
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import numpy
from thinc.types import ArgsKwargs

from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.contract import Kind, Variable
from thinc_shims.backend.pickling import Picklable, PickleRules
from thinc_shims.backend.trace_cache import IdentityKey
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import interruptible
from thinc_shims.rng import Seeds

from . import calling, masks
from .runner import OnJax, Values
from .tensors import is_differentiable, is_key
from .trees import LeafVariable, ParamTree

# Beside "params", these are collections of Linen's that hold no weights.
_STATE_COLLECTIONS = ("cache.", "constants.", "intermediates.", "perturbations.")


class JaxRules(PickleRules):
    def reduce(self, obj: Any) -> Any:
        # Functions such as `relu` are objects, which pickle would take apart and not look up.
        if not callable(obj) or not type(obj).__module__.startswith("jax"):
            return None
        name = getattr(obj, "__name__", "")
        for home in (getattr(obj, "__module__", ""), "jax.numpy"):
            if home.startswith(("jax.", "flax.")) and vars(sys.modules[home]).get(name) is obj:
                return getattr, (sys.modules[home], name)
        return None


class JaxModel(OnJax):
    """The base of the backends for functions and Flax modules, which gives each its own RNG."""

    name = "jax"
    passes_masks = True

    rules: PickleRules = JaxRules()
    dropout_rate: float | None = None
    # This holds the two things that the variables were last listed from, and then that list.
    _known: tuple[Any, Any, tuple[Variable, ...]] = (None, None, ())

    def __init__(self, module: Any, stream: LeafVariable | None = None) -> None:
        super().__init__(module)
        # This RNG serves models that are given their keys, and hold none.
        self.stream = stream or LeafVariable(new_key(Seeds.fresh()))
        # It holds the bits of its key, since `jit` is several times slower to take a typed one.
        if is_key(self.stream.value):
            self.stream.value = jax.random.key_data(self.stream.value)

    def rng_variable(self) -> Variable:
        return "<rng>", self.stream, "rng"

    def draw(
        self, values: Values, training: bool, is_used: bool = True
    ) -> tuple[jax.Array, Values]:
        """Return a key for this pass, and the RNG's next state. Inference doesn't advance it."""
        following, key = jax.random.split(jax.random.wrap_key_data(values[id(self.stream)]))
        advances = training and is_used
        return key, {id(self.stream): jax.random.key_data(following)} if advances else {}

    def reseed(self, generator: numpy.random.Generator) -> None:
        for _, handle, kind in self.variables():
            if kind == "rng":
                state = self.read(handle)
                if handle is self.stream or is_key(self.value_of(handle)):
                    self.write(handle, generator.integers(2**32, size=state.shape, dtype="uint32"))
                else:  # It counts the keys that were drawn.
                    self.write(handle, numpy.zeros_like(state))

    def __getstate__(self) -> dict[str, Any]:
        module = Picklable(self.module, self.rules)
        return {"module": module, "stream": self.stream, "dropout_rate": self.dropout_rate}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["module"], state["stream"])
        self.dropout_rate = state["dropout_rate"]


def new_key(generator: numpy.random.Generator) -> jax.Array:
    return jax.random.key(int(generator.integers(2**31)))


class JaxFunction:
    """A function `apply(params, *inputs)`, with the pytree `params` as its weights.

    `frozen` is a set of paths, such as "encoder" or "encoder.W", under which nothing is trained.
    """

    tree_class = ParamTree

    def __init__(self, apply: Callable[..., Any], params: Any) -> None:
        if not callable(apply):
            raise ShimError(
                f"apply must be a function, not a {type(apply).__name__}. Pass the function "
                "first, and then its params."
            )
        self.apply = _plain(apply)
        self.frozen: set[str] = set()
        self.tree = self.tree_class(params)

    @property
    def params(self) -> Any:
        """The current values. Assign another tree, or an item of this one, to change them."""
        return self.tree.show()

    @params.setter
    def params(self, params: Any) -> None:
        self.tree.assign(params)

    def __repr__(self) -> str:
        return f"JaxFunction({getattr(self.apply, '__qualname__', type(self.apply).__name__)})"


def _plain(apply: Any) -> Any:
    """Unwrap a module's own method from a `jax.jit` or an empty `partial`."""
    inner = inspect.unwrap(apply, stop=inspect.ismethod) if hasattr(apply, "lower") else apply
    if isinstance(inner, functools.partial) and not inner.args and not inner.keywords:
        inner = inner.func
    return inner if inspect.ismethod(inner) else apply


class FunctionBackend(JaxModel):
    module: JaxFunction

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, JaxFunction)

    def is_weight(self, path: str) -> bool:
        # The params may be the variables of a Linen module, behind a function of the user's own.
        if path.startswith(_STATE_COLLECTIONS):
            return not any(other.startswith("params.") for other in self.module.tree.leaves)
        return not path.startswith("batch_stats.")

    def variables(self) -> tuple[Variable, ...]:
        if self.is_checked and self._known[2]:
            return self._known[2]
        self.module.tree.refresh()
        leaves, frozen = self.module.tree.leaves, self.module.frozen
        if leaves is not self._known[0] or frozen != self._known[1]:
            self._known = (leaves, copy.copy(frozen), self._variables(leaves))
        return self._known[2]

    def _variables(self, leaves: dict[str, LeafVariable]) -> tuple[Variable, ...]:
        frozen = tuple([f"{path}." for path in self.module.frozen])
        for prefix in frozen if leaves else ():
            if prefix[:-1] not in leaves and not any(x.startswith(prefix) for x in leaves):
                raise ShimError(
                    f"Can't freeze {prefix[:-1]!r}: there is no such path. Use a set of paths "
                    f"such as {next(iter(leaves))!r}, or of their first parts."
                )

        def kind(path: str, leaf: LeafVariable) -> Kind:
            if not is_differentiable(leaf.value) or not self.is_weight(path):
                return "rng" if is_key(leaf.value) else "buffer"
            return "frozen" if f"{path}.".startswith(frozen) else "trainable"

        return (*[(path, x, kind(path, x)) for path, x in leaves.items()], self.rng_variable())

    value_of = staticmethod(operator.attrgetter("value"))  # type: ignore[assignment]

    def set_value(self, handle: LeafVariable, value: jax.Array) -> None:
        if handle is self.stream:
            handle.value = value
        else:
            self.module.tree.write([handle], [value])

    def set_values(self, handles: Sequence[LeafVariable], values: Sequence[jax.Array]) -> None:
        self.module.tree.write(handles, values)

    def settings(self) -> Hashable:
        return IdentityKey(self.module.apply), self.module.tree.fingerprint, self.dropout_rate

    def apply(self, values: Values, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, None, Values]:
        training = mode.training
        function = functools.partial(self.module.apply, self.module.tree.filled(values))
        if training and any(path.startswith("batch_stats.") for path in self.module.tree.leaves):
            warnings.warn(
                "A plain function can't update batch_stats. Pass the Linen module's own apply "
                "to JaxWrapper, or use wrap(module.bind(variables)).",
                stacklevel=1,
            )
        if mode.masked:
            inputs = masks.with_mask(function, inputs)
        key, after = self.draw(values, training, calling.takes_key(function, inputs))
        inputs = calling.completed(function, inputs, calling.offers(training, key))
        with interruptible():
            return function(*inputs.args, **inputs.kwargs), None, after

    def set_frozen(self, handles: Collection[LeafVariable], frozen: bool) -> None:
        chosen = set(map(id, handles))
        paths = {path for path, leaf in self.module.tree.leaves.items() if id(leaf) in chosen}
        if frozen:
            self.module.frozen = paths.union(self.module.frozen)
        else:  # The set may hold the first part of a path, which stands for others too.
            self.module.frozen = {x for x, _, kind in self.variables() if kind == "frozen"} - paths
