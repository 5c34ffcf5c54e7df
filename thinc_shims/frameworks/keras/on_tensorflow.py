"""Keras models on Keras's TensorFlow backend."""

import contextlib
import functools
import warnings
from typing import Any

import keras
import tensorflow as tf
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.hooks import Undo
from thinc_shims.frameworks.tensorflow import pickling, runner
from thinc_shims.frameworks.tensorflow.runner import OnTensorFlow

from . import _compat, calling, members
from .backend import KerasModel
from .pickling import KerasRules


class _Rules(KerasRules):
    """Keras's rules, with those for the TensorFlow objects inside a layer."""

    def reduce(self, obj: Any) -> Any:
        return pickling.reduce_object(obj) or super().reduce(obj)


class KerasOnTensorFlow(KerasModel, OnTensorFlow):
    rules = _Rules()
    variable_of = staticmethod(_compat.stored_value)

    def trainable(self) -> list[tuple[Any, tf.Variable]]:
        for layer in self.layers():
            for name, value in vars(layer).items():
                if isinstance(value, tf.Variable) and value.trainable:  # Keras 2 tracked these.
                    warnings.warn(
                        f"{type(layer).__name__}.{name} is a tf.Variable, which Keras 3 neither "
                        "trains nor saves. Make it with add_weight.",
                        stacklevel=1,
                    )
        return super().trainable()

    def has_own_code(self) -> bool:
        return any(
            isinstance(layer, keras.layers.Lambda) or not members.is_stock(layer)
            for layer in self.layers()
        )

    def fixed_axes(self, inputs: ArgsKwargs, mode: Mode) -> dict[int, Any]:
        # A graph with open axes would pass shapes that the model refuses.
        if (check := _compat.input_checker(self.module)) is None:
            return {id(x): (None, *x.shape[1:]) for x in pytree.leaves(inputs, self.is_tensor)}
        args, _ = calling.arguments(self.module, inputs, mode)
        if args:
            check(args[0])
        pairs = calling.declared_for(self.module, inputs, mode)
        return {id(tensor): slot.shape for tensor, slot in pairs if slot.shape[:1] == (None,)}

    def loading(self) -> contextlib.AbstractContextManager[Any]:
        self.forget_graphs()
        return contextlib.nullcontext()

    def keep_tensor(self, obj: Any) -> Undo | None:
        is_variable = isinstance(obj, tf.Variable)
        return functools.partial(obj.assign, obj.read_value()) if is_variable else None

    def to_device(self, gpu_id: int | None) -> None:
        device = self.chosen_device = runner.device_name(gpu_id)
        for _, variable, _ in self.variables():
            value = self.variable_of(variable)
            if not value.device.endswith(device):
                with tf.device(device):
                    _compat.reallocate(variable, tf.identity(value))
                self.forget_graphs()


BACKEND = KerasOnTensorFlow
