"""Keras models on Keras's JAX backend."""

import contextlib
from collections.abc import Hashable
from typing import Any

import keras
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.backend.builtin import Mode
from thinc_shims.frameworks.jax.runner import OnJax, Values

from . import _compat
from .backend import KerasModel


class KerasOnJax(KerasModel, OnJax):
    value_of = staticmethod(_compat.stored_value)
    set_value = staticmethod(_compat.assign)

    _loads = 0

    def loading(self) -> contextlib.AbstractContextManager[Any]:
        self._loads += 1
        return contextlib.nullcontext()

    def settings(self) -> Hashable:
        return super().settings(), self._loads

    def apply(self, values: Values, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, Any, Values]:
        scope = keras.StatelessScope(collect_losses=True)
        if (held := _compat.scope_values(scope)) is None:
            return self._apply_with_casts(values, inputs, mode)
        # This bypasses the constructor, whose casts would make each value look updated.
        held.update(values)
        return *self._call_in(scope, inputs, mode), held

    def _apply_with_casts(
        self, values: Values, inputs: ArgsKwargs, mode: Mode
    ) -> tuple[Any, Any, Values]:
        """Run the model as `apply` does, but only through the scope's public API."""
        handles = {id(handle): handle for _, handle, _ in self.variables()}
        pairs = [(handles[key], value) for key, value in values.items()]
        scope = keras.StatelessScope(pairs, collect_losses=True)
        before = {key: scope.get_current_value(handles[key]) for key in values}
        outputs, loss = self._call_in(scope, inputs, mode)
        after = {key: scope.get_current_value(handles[key]) for key in values}
        return outputs, loss, {key: x for key, x in after.items() if x is not before[key]}

    def _call_in(
        self, scope: keras.StatelessScope, inputs: ArgsKwargs, mode: Mode
    ) -> tuple[Any, Any]:
        with scope:
            outputs, loss = self.call(inputs, mode)
            # Outside the scope, a variable among the outputs would be a constant.
            return pytree.map_leaves(_value, outputs), loss


def _value(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, keras.Variable) else leaf


BACKEND = KerasOnJax
