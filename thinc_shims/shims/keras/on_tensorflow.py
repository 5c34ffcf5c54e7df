"""Keras models on Keras's TensorFlow backend."""

from typing import Any

import keras
import tensorflow as tf
from thinc.types import ArgsKwargs

from ..tensorflow.runner import OnTensorFlow, device_name
from . import calling
from .copying import KerasRules
from .model import KerasModel


class _Rules(KerasRules):
    """For what `compile`, `fit` and `predict` leave on a model."""

    def reduce(self, obj: Any) -> Any:
        if isinstance(obj, tf.distribute.Strategy):
            return tf.distribute.get_strategy, ()
        if isinstance(obj, tf.types.experimental.PolymorphicFunction):
            return tf.function, (obj.python_function, obj.input_signature)
        if isinstance(obj, tf.lookup.StaticHashTable | tf.lookup.experimental.MutableHashTable):
            return _new_table, (type(obj), *obj.export(), obj._default_value)
        return super().reduce(obj)


def _new_table(kind: type, keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    if issubclass(kind, tf.lookup.StaticHashTable):
        return kind(tf.lookup.KeyValueTensorInitializer(keys, values), default)
    table = kind(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


class KerasOnTensorFlow(KerasModel, OnTensorFlow):
    rules = _Rules()

    def variable_of(self, handle: keras.Variable) -> tf.Variable:
        return handle._value

    def has_own_code(self) -> bool:
        return any(
            isinstance(layer, keras.layers.Lambda)
            or not type(layer).__module__.startswith("keras.")
            for layer in self.layers()
        )

    def fixed_axes(self, inputs: ArgsKwargs) -> dict[int, Any]:
        # A graph with open axes would pass shapes that the model refuses.
        args, _ = calling.arguments(self.module, inputs)
        if args:
            self.module._assert_input_compatibility(args[0])
        pairs = calling.declared_for(self.module, inputs)
        return {id(tensor): slot.shape for tensor, slot in pairs if slot.shape[:1] == (None,)}

    def to_device(self, gpu_id: int | None) -> None:
        device = device_name(gpu_id)
        for _, variable, _ in self.variables():
            if not variable._value.device.endswith(device):
                with tf.device(device):
                    variable._initialize(tf.identity(variable._value))
                self.forget_graphs()


BACKEND = KerasOnTensorFlow
