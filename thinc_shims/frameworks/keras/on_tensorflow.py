"""Keras models on Keras's TensorFlow backend."""

import warnings
from typing import Any

import keras
import tensorflow as tf
from thinc.types import ArgsKwargs

from thinc_shims.backend.builtin import Mode
from thinc_shims.frameworks.tensorflow import pickling, runner
from thinc_shims.frameworks.tensorflow.runner import OnTensorFlow

from . import calling
from .backend import KerasModel
from .pickling import KerasRules


class _Rules(KerasRules):
    def reduce(self, obj: Any) -> Any:
        return pickling.reduce_object(obj) or super().reduce(obj)


class KerasOnTensorFlow(KerasModel, OnTensorFlow):
    rules = _Rules()

    def variable_of(self, handle: keras.Variable) -> tf.Variable:
        return handle._value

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
            isinstance(layer, keras.layers.Lambda)
            or not type(layer).__module__.startswith("keras.")
            for layer in self.layers()
        )

    def fixed_axes(self, inputs: ArgsKwargs, mode: Mode) -> dict[int, Any]:
        # A graph with open axes would pass shapes that the model refuses.
        args, _ = calling.arguments(self.module, inputs, mode)
        if args:
            self.module._assert_input_compatibility(args[0])
        pairs = calling.declared_for(self.module, inputs, mode)
        return {id(tensor): slot.shape for tensor, slot in pairs if slot.shape[:1] == (None,)}

    def to_device(self, gpu_id: int | None) -> None:
        device = self.chosen_device = runner.device_name(gpu_id)
        for _, variable, _ in self.variables():
            if not variable._value.device.endswith(device):
                with tf.device(device):
                    variable._initialize(tf.identity(variable._value))
                self.forget_graphs()


BACKEND = KerasOnTensorFlow
