"""Arrays to Paddle tensors and back, without copies."""

from typing import Any

import numpy
import paddle

from thinc_shims import devices
from thinc_shims.arrays import BFLOAT16, Array, Span, aligned_copy, aligned_empty
from thinc_shims.errors import ShimError

from . import _compat

HAS_CUDA = paddle.is_compiled_with_cuda()

_ADDED = 2  # The `isbuiltin` of bfloat16 and the 8-bit floats, which the array interface lacks.


class _Memory(_compat.PinnedMemory):
    """The owner of what an array shows. `numpy()` copies, and DLPack can't carry bfloat16."""

    def __init__(self, tensor: paddle.Tensor, dtype: numpy.dtype) -> None:
        super().__init__(tensor)
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * dtype.itemsize for stride in tensor.strides),
            "typestr": f"u{dtype.itemsize}" if dtype.isbuiltin == _ADDED else dtype.str,
        }
        self.layout = (dtype, *map(self.__array_interface__.get, ("data", "shape", "strides")))


def dtype_of(tensor: paddle.Tensor) -> numpy.dtype:
    return numpy.dtype(str(tensor.dtype).removeprefix("paddle."))


def is_differentiable(tensor: paddle.Tensor) -> bool:
    return tensor.dtype == paddle.float32 or tensor.is_floating_point() or tensor.is_complex()


def gpu_count() -> int:
    return paddle.device.cuda.device_count() if HAS_CUDA else 0


def gpu_id_of(tensor: paddle.Tensor) -> devices.Device:
    return tensor.place.gpu_device_id() if HAS_CUDA and tensor.place.is_gpu_place() else None


def place(gpu_id: devices.Device) -> str:
    return "cpu" if gpu_id is None else f"gpu:{gpu_id}"


def span(tensor: paddle.Tensor) -> Span | None:
    """Locate the memory of a contiguous float32 tensor. Any other gives None."""
    if not (_is_plain(tensor) and tensor.is_contiguous()):
        return None
    gpu_id = gpu_id_of(tensor)
    is_known = gpu_id is not None or tensor.place.is_cpu_place()
    return (tensor.data_ptr(), tuple(tensor.shape), gpu_id) if is_known else None


def _is_plain(tensor: paddle.Tensor) -> bool:
    is_float32 = tensor.is_dense() and tensor.dtype == paddle.float32
    return is_float32 and _compat.IS_INITIALIZED.value(tensor)


def to_array(tensor: paddle.Tensor) -> Array:
    """Do as `value_of`, but faster, for an array that won't be assigned to a variable."""
    if _is_plain(tensor) and tensor.place.is_cpu_place():
        return numpy.from_dlpack(_compat.Capsule(tensor))
    return value_of(tensor)


def value_of(tensor: paddle.Tensor) -> Array:
    """Return a view of a dense tensor on the CPU or a GPU, and a copy of any other."""
    if tensor.is_selected_rows():  # A sparse embedding has such a gradient.
        rows = tensor.numpy()
        array = numpy.zeros((tensor.get_selected_rows().height(), *rows.shape[1:]), rows.dtype)
        numpy.add.at(array, tensor.rows(), rows)
        return array
    if tensor.is_sparse():
        tensor = tensor.to_dense()
    dtype = dtype_of(tensor)
    gpu_id = gpu_id_of(tensor)
    if 0 in tensor.shape:
        return aligned_empty(tuple(tensor.shape), dtype, gpu_id)
    if not _compat.IS_INITIALIZED.value(tensor):
        raise ShimError(f"The tensor {tensor.name!r} has no value. Assign one to it first.")
    if gpu_id is not None:
        with devices.selected(gpu_id):
            return devices.cupy().from_dlpack(tensor.detach())
    array = numpy.asarray(_Memory(tensor if tensor.place.is_cpu_place() else tensor.cpu(), dtype))
    return array.view(dtype) if dtype.isbuiltin == _ADDED else array


def to_tensor(array: Array) -> paddle.Tensor:
    """Make a tensor, on the memory of an array that is C-contiguous or came from `value_of`."""
    if not isinstance(array, numpy.ndarray):
        with devices.selected(array.device.id):
            return paddle.from_dlpack(array)
    owner: Any = array
    while isinstance(owner, numpy.ndarray):
        owner = owner.base
    if isinstance(owner, _Memory):
        layout = (array.dtype, array.__array_interface__["data"], array.shape, array.strides)
        # Adopting the array would add a link to a chain of owners in each round trip, and that
        # chain is freed recursively.
        if owner.tensor is None:
            array = aligned_copy(array)
        elif layout == owner.layout:
            return _compat.PinnedMemory(owner.tensor).tensor
    if not array.flags.c_contiguous:
        array = array.copy()
    if array.dtype == BFLOAT16:
        array = array.view("uint16")  # Paddle takes this to mean bfloat16.
    return _compat.adopt(array)


def assign(tensor: paddle.Tensor, array: Array) -> None:
    """Give the tensor a new value. Unlike `set_value`, this leaves pending graphs valid."""
    point(tensor, devices.moved(array, gpu_id_of(tensor)))


def point(tensor: paddle.Tensor, array: Array) -> None:
    """Give the tensor the array's memory, on whichever device that is."""
    _compat.GIVE_MEMORY.value(to_tensor(array), tensor)
