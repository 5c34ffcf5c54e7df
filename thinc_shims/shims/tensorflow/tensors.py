"""Arrays to TensorFlow tensors and back."""

from typing import Any

import numpy
import tensorflow as tf

from ...arrays import FLOAT32, Array, aligned_copy, is_adoptable, on


def to_tensor(array: Array) -> tf.Tensor:
    """May share the array's memory."""
    array = on(numpy, array)
    # TensorFlow aborts the process on an unaligned DLPack buffer.
    if array.dtype == FLOAT32 and array.size and is_adoptable(array):
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array)


def to_array(tensor: Any) -> numpy.ndarray:
    """A read-only view of a tensor on the CPU, and a copy of any other."""
    if not isinstance(tensor, tf.Tensor):
        tensor = tf.convert_to_tensor(tensor)  # A variable, or the sparse gradient of a lookup.
    # The public numpy() copies, and the buffer protocol lacks bfloat16.
    array = numpy.asarray(tensor._numpy()).view()
    array.flags.writeable = False
    return array


def xp2tensorflow(xp_tensor: Array, requires_grad: bool, as_variable: bool) -> Any:
    tensor = to_tensor(aligned_copy(xp_tensor))
    return tf.Variable(tensor, trainable=requires_grad) if as_variable else tensor


def tensorflow2xp(tf_tensor: Any, ops: Any) -> Array:
    array = to_array(tf_tensor)
    # Thinc's layers have no bfloat16.
    array = array.astype(FLOAT32 if tf_tensor.dtype == tf.bfloat16 else array.dtype)
    return array if ops is None else on(ops.xp, array)
