"""Flax Linen modules, whose variables a `JaxFunction` of their `apply` holds."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen
from thinc.types import ArgsKwargs

from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.modes import dropout_attributes
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import interruptible
from thinc_shims.registry.recipes import inherit_recipe
from thinc_shims.rng import Seeds

from . import calling, masks
from .backend import FunctionBackend, JaxFunction, new_key
from .runner import Values
from .trees import LeafVariable, by_path

_DROPOUT_RATES = ((linen.Dropout, "rate"), (linen.MultiHeadDotProductAttention, "dropout_rate"))


class LinenBackend(FunctionBackend):
    def __init__(self, module: Any, stream: LeafVariable | None = None) -> None:
        if isinstance(module, linen.Module):
            unbound, variables = (module, None) if module.scope is None else module.unbind()
            module, given = JaxFunction(unbound.apply, variables), module
            inherit_recipe(module, given)
        super().__init__(module, stream)
        inherit_recipe(module, self.definition)

    @classmethod
    def accepts(cls, module: Any) -> bool:
        if isinstance(module, JaxFunction):
            return getattr(module.apply, "__func__", None) is linen.Module.apply
        return isinstance(module, linen.Module)

    @property
    def definition(self) -> linen.Module:
        return self.module.apply.__self__

    def is_weight(self, path: str) -> bool:
        return path.startswith("params.")

    def is_lazy(self) -> bool:
        return not self.module.tree.leaves and self.module.params is None

    def needs_example(self) -> bool:
        return True

    def build_on(self, inputs: ArgsKwargs, mode: Mode) -> None:
        # Only in training mode does a model use all its layers. `init` leaves statistics alone.
        training = Mode(True, mode.masked)
        self.module.params = self._call("init", None, new_key(Seeds.fresh()), inputs, training)

    def apply(self, values: Values, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, None, Values]:
        training = mode.training
        variables, leaves = self.module.tree.filled(values), self.module.tree.leaves
        if not isinstance(variables, Mapping) or (leaves and _lacks_collections(variables)):
            raise ShimError(
                "A Linen module takes its variables by collection, as `init` returns them. "
                'Pass {"params": params}.'
            )
        key, after = self.draw(values, training)
        outputs, state = self._call("apply", variables, key, inputs, mode)
        if training:
            after |= {id(leaves[path]): x for path, x in by_path(state).items() if path in leaves}
        return outputs, None, after

    def _call(
        self, method: str, variables: Any, key: jax.Array, inputs: ArgsKwargs, mode: Mode
    ) -> Any:
        training = mode.training
        module = _in_mode(self.definition, training)
        first, second, third = jax.random.split(key, 3)
        offers = calling.offers(training, third)
        if mode.masked:
            inputs = masks.with_mask(module.__call__, inputs, module)
        inputs = calling.completed(module.__call__, inputs, offers, module)
        # Linen takes any stream that it isn't given from "params".
        rngs = {"params": first, "dropout": second}
        interceptor = functools.partial(self._intercept, training, [None])
        with linen.intercept_methods(interceptor), interruptible():
            if method == "init":
                return module.init(rngs, *inputs.args, **inputs.kwargs)
            mutable = [name for name in variables if name != "params"]
            return module.apply(
                variables, *inputs.args, rngs=rngs, mutable=mutable, **inputs.kwargs
            )

    def _intercept(
        self,
        training: bool,
        callers: list[Any],
        call: Callable[..., Any],
        args: tuple,
        kwargs: dict,
        context: Any,
    ) -> Any:
        """Give inner layers, which exist only while the model runs, a mode if they have none."""
        layer = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        if self.dropout_rate is not None:
            for _, attribute in dropout_attributes([layer], _DROPOUT_RATES):
                object.__setattr__(layer, attribute, self.dropout_rate)
        given = ArgsKwargs(args, {name: x for name, x in kwargs.items() if x is not None})
        flags = calling.flags(training)
        for parameter in calling.unfilled(layer.__call__, given):
            name = parameter.name
            is_open = parameter.default is None or parameter.default is inspect.Parameter.empty
            # A Sequential has no way to pass a mode on, so there a default was not a choice.
            is_open = is_open or isinstance(callers[-1], linen.Sequential)
            if name in flags and is_open and vars(layer).get(name) is None:
                kwargs = {**kwargs, name: flags[name]}
        callers.append(layer)
        try:
            return call(*args, **kwargs)
        finally:
            callers.pop()

    def set_dropout(self, rate: float) -> None:
        self.dropout_rate = rate

    def summary(self) -> str:
        return str(self.definition)


def _lacks_collections(variables: Mapping[str, Any]) -> bool:
    return not all(isinstance(each, Mapping) for each in variables.values())


def _in_mode(module: linen.Module, training: bool) -> linen.Module:
    fields = {field.name for field in dataclasses.fields(module) if field.init}
    flags = {name: value for name, value in calling.flags(training).items() if name in fields}
    if getattr(module, "use_running_average", None):  # Statistics that the user has stopped.
        flags.pop("use_running_average", None)
    return module.clone(**flags)
