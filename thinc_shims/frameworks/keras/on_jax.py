"""Keras models on Keras's JAX backend."""

from typing import Any

import jax
import keras
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.backend.builtin import Mode
from thinc_shims.frameworks.jax.runner import OnJax, Values

from .backend import KerasModel


class KerasOnJax(KerasModel, OnJax):
    def value_of(self, handle: keras.Variable) -> jax.Array:
        return handle._value

    def set_value(self, handle: keras.Variable, value: jax.Array) -> None:
        handle._direct_assign(value)

    def apply(self, values: Values, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, Any, Values]:
        with keras.StatelessScope(collect_losses=True) as scope:
            # Past the constructor, whose casts would make each value look updated.
            scope.state_mapping.update(values)
            outputs, loss = self.call(inputs, mode)
            # Outside the scope, a variable among the outputs would be a constant.
            outputs = pytree.map_leaves(_value, outputs)
        return outputs, loss, scope.state_mapping


def _value(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, keras.Variable) else leaf


BACKEND = KerasOnJax
