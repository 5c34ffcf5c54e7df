"""Haiku's transformed functions, with or without state and keys."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
from thinc.types import ArgsKwargs

from thinc_shims.backend.builtin import Mode
from thinc_shims.interrupts import interruptible
from thinc_shims.registry.recipes import inherit_recipe
from thinc_shims.rng import Seeds

from . import calling, masks
from .backend import JaxFunction, new_key
from .runner import Values
from .stateful import StatefulBackend, StatefulFunction
from .tensors import is_key, is_tensor
from .trees import LeafVariable

_TRANSFORMED = (hk.Transformed, hk.TransformedWithState)


class HaikuFunction(StatefulFunction):
    """A transformed function with its `params` and `state`, which are None until it is built."""

    init: Callable[..., Any] | None = None
    takes_state = False


class HaikuBackend(StatefulBackend):
    module: HaikuFunction

    def __init__(self, module: Any, stream: LeafVariable | None = None) -> None:
        super().__init__(module if isinstance(module, HaikuFunction) else _held(module), stream)

    @classmethod
    def accepts(cls, module: Any) -> bool:
        if type(module) is not JaxFunction:
            return isinstance(module, (HaikuFunction, *_TRANSFORMED))
        home = getattr(inspect.unwrap(module.apply), "__module__", None) or ""
        # Without its state among the params, the caller passes that and the key as inputs.
        takes_state = _first_parameters(module.apply)[1:2] == ["state"]
        return home.startswith("haiku.") and takes_state == _is_pair(module.params)

    def is_lazy(self) -> bool:
        module = self.module
        return not module.tree.leaves and module.params is None and module.init is not None

    def needs_example(self) -> bool:
        return self.module.init is not None

    def build_on(self, inputs: ArgsKwargs, mode: Mode) -> None:
        # Only in training mode does a model use all its layers. `init` gives the first state.
        module, key = self.module, new_key(Seeds.fresh())
        assert module.init is not None
        made = _call(functools.partial(module.init, key), inputs, Mode(True, mode.masked), key)
        module.params, module.state = made if module.takes_state else (made, None)

    def apply(self, values: Values, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, None, Values]:
        module = self.module
        given = list(module.tree.filled(values)[: 1 + module.takes_state])
        key, after = self.draw(values, mode.training)
        first, second = jax.random.split(key)
        wants_key = _first_parameters(module.apply)[len(given) :][:1] == ["rng"]
        if wants_key and not _gives_key(inputs):
            given.append(first)
        outputs = _call(functools.partial(module.apply, *given), inputs, mode, second)
        if module.takes_state:
            outputs, state = outputs
            after |= self.state_values(state) if mode.training else {}
        return outputs, None, after

    def packages(self) -> set[str]:
        return {*super().packages(), "haiku"}


def _held(model: Any) -> HaikuFunction:
    if isinstance(model, _TRANSFORMED):
        held = HaikuFunction(model.apply, None, None)
        held.init, held.takes_state = model.init, isinstance(model, hk.TransformedWithState)
        return held
    params, state = model.params if _is_pair(model.params) else (model.params, None)
    held = HaikuFunction(model.apply, params, state)
    held.frozen, held.takes_state = model.frozen, _is_pair(model.params)
    inherit_recipe(held, model)
    return held


def _is_pair(params: Any) -> bool:
    """Tell whether these are params and state, as `init` gives them for a model with state."""
    return isinstance(params, tuple) and len(params) == 2


def _first_parameters(apply: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(apply).parameters)[:3]


def _gives_key(inputs: ArgsKwargs) -> bool:
    """Tell whether the caller has filled `rng`, with None or with a key of either form."""
    if not inputs.args:
        return "rng" in inputs.kwargs
    first = inputs.args[0]
    if not is_tensor(first):
        return first is None
    return is_key(first) or (first.dtype == "uint32" and first.shape == (2,))


def _call(function: Callable[..., Any], inputs: ArgsKwargs, mode: Mode, key: jax.Array) -> Any:
    if mode.masked:
        inputs = masks.with_mask(function, inputs)
    inputs = calling.completed(function, inputs, calling.offers(mode.training, key))
    with interruptible():
        return function(*inputs.args, **inputs.kwargs)
