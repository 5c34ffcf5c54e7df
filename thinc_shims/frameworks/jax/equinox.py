"""Equinox modules, which take one example at a time and keep their state apart."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.backend import modes
from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.hooks import StateHooks
from thinc_shims.errors import LoadError, ShimError
from thinc_shims.interrupts import interruptible
from thinc_shims.registry.recipes import inherit_recipe

from . import calling, masks
from .runner import Values
from .stateful import PairTree, StatefulBackend, StatefulFunction
from .tensors import is_tensor
from .trees import LeafVariable


class ModuleTree(PairTree):
    """A module and its state. A Python float in it is a setting, such as a dropout rate."""

    variable_types = (numpy.ndarray,)


class EquinoxModel(StatefulFunction):
    """The holder of a module, since the module itself can't change. `params` is the current one."""

    tree_class = ModuleTree
    vmap = True

    def __repr__(self) -> str:
        return repr(self.params)


class EquinoxBackend(StatefulBackend):
    module: EquinoxModel
    options = (*StatefulBackend.options, "vmap")

    def __init__(self, module: Any, stream: LeafVariable | None = None) -> None:
        super().__init__(module if isinstance(module, EquinoxModel) else _held(module), stream)

    @classmethod
    def accepts(cls, module: Any) -> bool:
        if type(module) is tuple and len(module) == 2:
            return isinstance(module[0], eqx.Module) and isinstance(module[1], eqx.nn.State)
        return isinstance(module, eqx.Module | EquinoxModel)

    @property
    def vmap(self) -> bool:
        return self.module.vmap

    @vmap.setter
    def vmap(self, value: bool) -> None:
        self.module.vmap = value

    def settings(self) -> Hashable:
        return super().settings(), self.vmap

    def apply(self, values: Values, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, None, Values]:
        module, state = self.module.tree.filled(values)
        _set_modes(module, mode.training, self.dropout_rate)
        if mode.masked:
            inputs = masks.with_mask(module.__call__, inputs, module)
        key, after = self.draw(values, mode.training, calling.takes_key(module.__call__, inputs))
        call = functools.partial(_call, module, mode.training)
        with interruptible():
            if self.vmap:
                outputs, state = _mapped(call, _axis_name(module), inputs, state, key)
            else:
                outputs, state = call(inputs, state, key)
        return outputs, None, after | (self.state_values(state) if mode.training else {})

    def set_dropout(self, rate: float) -> None:
        self.dropout_rate = rate

    def evaluating_layers(self) -> list[int]:
        return modes.evaluating(_switches(self.module.params))

    def extra_state(self) -> dict[str, Any]:
        return {"vmap": self.vmap}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if type(state["vmap"]) is not bool:
            raise LoadError(f"The saved vmap is {state['vmap']!r}, and not True or False.")
        self.vmap = state["vmap"]

    def state_hooks(self) -> StateHooks:
        return _Hooks(self)

    def packages(self) -> set[str]:
        own = type(self.module.params).__module__.partition(".")[0]
        return {*super().packages(), "equinox", own}


class _Hooks(StateHooks):
    def other_state(self) -> list[str]:
        return []  # `vmap` is an option of the wrapper, which nobody seeks among its arrays.


def _held(model: Any) -> EquinoxModel:
    given, state = model if isinstance(model, tuple) else (model, None)
    module = given
    if state is None and any(isinstance(x, eqx.nn.StateIndex) for x in _layers(given)):
        try:
            module, state = eqx.nn.make_with_state(lambda: given)()
        except ValueError as error:
            raise ShimError(
                f"make_with_state has taken the state out of this {type(given).__name__}. Pass "
                "both, as in wrap((model, state))."
            ) from error
    held = EquinoxModel(_apply, module, state)
    inherit_recipe(held, given)
    return held


def _apply(module: eqx.Module, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _call(
    module: eqx.Module, training: bool, inputs: ArgsKwargs, state: Any, key: jax.Array
) -> tuple[Any, Any]:
    """Call a module as Equinox's own layers are called, and return its outputs and its state."""
    offers = calling.offers(training, key)
    if state is not None:
        if "state" in inspect.signature(module.__call__).parameters:
            offers["state"] = state
        else:
            inputs = ArgsKwargs((*inputs.args, state), inputs.kwargs)
    inputs = calling.completed(module.__call__, inputs, offers, module)
    result = module(*inputs.args, **inputs.kwargs)
    if state is None:
        return result, None
    if not isinstance(result, tuple) or not isinstance(result[-1], eqx.nn.State):
        raise ShimError("A module that has state must return (outputs, state).")
    return result[0] if len(result) == 2 else result[:-1], result[-1]


def _mapped(
    call: Callable[..., Any], axis_name: Hashable, inputs: ArgsKwargs, state: Any, key: jax.Array
) -> tuple[Any, Any]:
    """Map `call` over the first axis of the inputs, with a key for each example."""
    rows, treedef = pytree.flatten(inputs, lambda leaf: is_tensor(leaf) and leaf.ndim > 0)
    if not rows or any(each.shape[0] != rows[0].shape[0] for each in rows):
        raise ShimError(
            "An Equinox module is mapped over the first axis of its inputs, which have the shapes "
            f"{[each.shape for each in rows]}. If it takes a whole batch, pass vmap=False to wrap."
        )

    def one(row: list[jax.Array], key: jax.Array) -> tuple[Any, Any]:
        return call(treedef.unflatten(row), state, key)

    mapped = eqx.filter_vmap(one, out_axes=(eqx.if_array(0), None), axis_name=axis_name)
    return mapped(rows, jax.random.split(key, rows[0].shape[0]))


def _axis_name(module: eqx.Module) -> Hashable:
    """Name the batch axis as the module's BatchNorm layers do."""
    names = (getattr(layer, "axis_name", None) for layer in _layers(module))
    name = next(filter(None, names), "batch")
    return name[0] if isinstance(name, list | tuple) else name


def _layers(module: eqx.Module) -> Iterator[eqx.Module]:
    """Yield a module and all modules inside it."""
    yield module
    for leaf in jax.tree.leaves(module, lambda x: x is not module and isinstance(x, eqx.Module)):
        if isinstance(leaf, eqx.Module):
            yield from _layers(leaf)


class _Switch(NamedTuple):
    """A layer that has the flag `inference`."""

    layer: eqx.Module
    training: bool


def _switches(module: eqx.Module) -> list[_Switch]:
    flags = ((layer, vars(layer).get("inference")) for layer in _layers(module))
    return [_Switch(layer, not flag) for layer, flag in flags if isinstance(flag, bool)]


def _set_modes(module: eqx.Module, training: bool, dropout_rate: float | None) -> None:
    """Change a module in place, which only a copy that was made for one pass allows."""

    def has_statistics(switch: _Switch) -> bool:
        return any(isinstance(x, eqx.nn.StateIndex) for x in vars(switch.layer).values())

    switches = _switches(module)
    for switch in modes.to_train(switches, has_statistics) if training else switches:
        vars(switch.layer)["inference"] = not training
    if dropout_rate is not None:
        for layer, name in modes.dropout_attributes(_layers(module), ((eqx.nn.Dropout, "p"),)):
            vars(layer)[name] = dropout_rate
