"""TensorFlow's tensors, variables and modules in a checkpoint."""

from typing import Any

import numpy
import tensorflow as tf

from thinc_shims.checkpoint.framework_objects import FrameworkModel
from thinc_shims.checkpoint.plan import Child, Part
from thinc_shims.checkpoint.records import Record
from thinc_shims.checkpoint.tensors import FrameworkSavers

from .tensors import to_array


class TensorFlowSavers(FrameworkSavers):
    def part(self, child: Child, path: str) -> Part | None:
        return FrameworkModel(child.obj, path, ()) if isinstance(child.obj, tf.Module) else None

    def is_tensor(self, obj: Any) -> bool:
        if not isinstance(obj, tf.Tensor | tf.Variable) or tf.is_symbolic_tensor(obj):
            return False
        return obj.dtype.is_numeric or obj.dtype.is_bool

    def is_variable(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Variable)

    to_array = staticmethod(to_array)

    def traits(self, tensor: Any) -> Record:
        return {"trainable": tensor.trainable} if self.is_variable(tensor) else {}

    def to_tensor(self, array: numpy.ndarray, traits: Record, like: Any) -> Any:
        if "trainable" in traits:
            return tf.Variable(array, trainable=traits["trainable"])
        return tf.constant(array)

    def assign(self, variable: tf.Variable, array: numpy.ndarray) -> None:
        variable.assign(array)


SAVERS = TensorFlowSavers()
