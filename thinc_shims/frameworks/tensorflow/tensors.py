"""Arrays to TensorFlow tensors and back."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import tensorflow as tf

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, is_adoptable, on
from thinc_shims.packing import read_together
from thinc_shims.strings import STRING

from . import _compat


@functools.cache
def gpu_count() -> int:
    return len(tf.config.list_logical_devices("GPU"))


def gpu_id_of(device: str) -> devices.Device:
    _, is_gpu, number = device.rpartition("GPU:")
    return int(number) if is_gpu else None


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Keep a GPU from rounding the operands of float32 products inside the block."""
    config = tf.config.experimental
    before = config.tensor_float_32_execution_enabled()
    config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        config.enable_tensor_float_32_execution(before)


def to_tensors(arrays: Sequence[Array]) -> list[tf.Tensor]:
    """Convert arrays to tensors, with one wait for each GPU."""
    capsules, gpus = {}, set()
    for index, array in enumerate(arrays):
        gpu_id = devices.device_of(array)
        # TensorFlow keeps int32 tensors on the host, also those of a GPU.
        if gpu_id is not None and gpu_id < gpu_count() and array.size and array.dtype != "int32":
            with devices.selected(gpu_id):
                capsules[index] = (array if is_adoptable(array) else array.copy()).__dlpack__()
            gpus.add(gpu_id)
    for gpu_id in gpus:
        devices.stream(gpu_id).synchronize()  # TensorFlow's DLPack takes no stream.
    adopt = tf.experimental.dlpack.from_dlpack
    return [
        adopt(capsules[index]) if index in capsules else to_tensor(on(numpy, array))
        for index, array in enumerate(arrays)
    ]


def to_tensor(array: Array) -> tf.Tensor:
    """Convert an array to a tensor, which may share its memory."""
    if not isinstance(array, numpy.ndarray):
        return to_tensors([array])[0]
    # TensorFlow aborts the process on an unaligned DLPack buffer.
    if array.dtype == FLOAT32 and array.size and is_adoptable(array):
        return adopted(array)
    return tf.constant(array, tf.string if array.dtype == STRING else None)


def adopted(array: numpy.ndarray) -> tf.Tensor:
    """Make a tensor on the memory of an array that is known to be adoptable, and not empty."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def to_array(tensor: Any) -> Array:
    """Return a view that must not be written. Without CuPy, a tensor on a GPU is copied."""
    if not isinstance(tensor, tf.Tensor):
        tensor = tf.convert_to_tensor(tensor)  # It is a variable, or a lookup's sparse gradient.
    if devices.HAS_CUPY and (gpu_id := gpu_id_of(tensor.backing_device)) is not None:
        with devices.selected(gpu_id):
            if 0 in tensor.shape:
                return devices.cupy().empty(tuple(tensor.shape), tensor.dtype.as_numpy_dtype)
            # This waits for the GPU. The tensor's own __dlpack__ refuses CuPy's stream.
            return devices.cupy().from_dlpack(tf.experimental.dlpack.to_dlpack(tensor))
    # The public numpy() copies, and the buffer protocol lacks bfloat16.
    to_numpy = _compat.NUMPY_VIEW.value or _compat.numpy_copy
    value = to_numpy(tensor)
    # One string comes as bytes, whose own type in NumPy has a fixed length and drops final zeros.
    array = numpy.asarray(value, object if type(value) is bytes else None).view()
    array.flags.writeable = False
    return array


def copied_arrays(found: Sequence[tf.Tensor]) -> list[Array]:
    """Copy tensors to arrays. TensorFlow waits for a GPU in each hand-over, so they are joined."""

    def read(alike: list[tf.Tensor]) -> Array:
        with tf.device(alike[0].backing_device):
            return to_array(tf.concat([tf.reshape(each, [-1]) for each in alike], 0))

    return read_together(found, lambda each: (each.dtype, each.backing_device), read)


def xp2tensorflow(xp_tensor: Array, requires_grad: bool, as_variable: bool) -> Any:
    tensor = to_tensor(aligned_copy(xp_tensor))
    return tf.Variable(tensor, trainable=requires_grad) if as_variable else tensor


def tensorflow2xp(tf_tensor: Any, ops: Any) -> Array:
    array = to_array(tf_tensor)
    # Thinc's layers have no bfloat16.
    array = array.astype(FLOAT32 if tf_tensor.dtype == tf.bfloat16 else array.dtype)
    return array if ops is None else on(ops.xp, array)
