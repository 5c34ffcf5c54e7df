"""Arrays to Paddle tensors and back, without copies."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy
import paddle

from thinc_shims import devices
from thinc_shims.arrays import (
    Array,
    Location,
    aligned_copy,
    aligned_empty,
    is_bfloat16,
    numpy_dtype,
)
from thinc_shims.errors import ShimError
from thinc_shims.packing import MAX_PACKED
from thinc_shims.row_gradient import RowGradient

from . import _compat

HAS_CUDA = paddle.is_compiled_with_cuda()

_WRITABLE_DLPACK = numpy.lib.NumpyVersion(numpy.__version__) >= "2.2.0"

_dtype_of, _shape_of = operator.attrgetter("dtype"), operator.attrgetter("shape")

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
    return numpy_dtype(str(tensor.dtype).removeprefix("paddle."))


def is_differentiable(tensor: paddle.Tensor) -> bool:
    return tensor.dtype == paddle.float32 or tensor.is_floating_point() or tensor.is_complex()


def gpu_count() -> int:
    return paddle.device.cuda.device_count() if HAS_CUDA else 0


def gpu_id_of(tensor: paddle.Tensor) -> devices.Device:
    return tensor.place.gpu_device_id() if HAS_CUDA and tensor.place.is_gpu_place() else None


def place(gpu_id: devices.Device) -> str:
    return "cpu" if gpu_id is None else f"gpu:{gpu_id}"


def locate(tensors: Sequence[paddle.Tensor]) -> Location | None:
    """Locate contiguous float32 tensors that lie on one device. Any others give None."""
    tests = (paddle.Tensor.is_dense, _compat.IS_INITIALIZED.value, paddle.Tensor.is_contiguous)
    if {paddle.float32} != set(map(_dtype_of, tensors)) or not all(
        all(map(test, tensors)) for test in tests
    ):
        return None
    shapes = list(map(tuple, map(_shape_of, tensors)))
    device, *others = set(map(gpu_id_of, tensors)) if HAS_CUDA else [None]
    is_known = device is not None or all(each.place.is_cpu_place() for each in tensors)
    if others or not is_known or not all(map(math.prod, shapes)):
        return None
    return Location(list(map(paddle.Tensor.data_ptr, tensors)), shapes, device)


def is_small(tensor: paddle.Tensor) -> bool:
    """Tell whether `numpy()` copies a tensor of float32 faster than a view of it is made."""
    is_plain = not HAS_CUDA and tensor.is_dense() and tensor.dtype == paddle.float32
    return is_plain and 0 < math.prod(tensor.shape) <= MAX_PACKED


def _is_plain(tensor: paddle.Tensor) -> bool:
    is_float32 = tensor.is_dense() and tensor.dtype == paddle.float32
    return is_float32 and _compat.IS_INITIALIZED.value(tensor)


def to_array(tensor: paddle.Tensor) -> Array:
    """Convert a tensor faster than `value_of`. The result may not be assigned to a variable."""
    if _WRITABLE_DLPACK and _is_plain(tensor) and tensor.place.is_cpu_place():
        return numpy.from_dlpack(_compat.Capsule(tensor))
    return value_of(tensor)


def rows_of(tensor: paddle.Tensor) -> RowGradient:
    """Copy the gradient of a sparse embedding to the CPU."""
    values = tensor.numpy()
    values = values.view(dtype_of(tensor)) if tensor.dtype == paddle.bfloat16 else values
    shape = (tensor.get_selected_rows().height(), *values.shape[1:])
    return RowGradient(numpy.array(tensor.rows(), "int64"), values, shape)


def value_of(tensor: paddle.Tensor) -> Array:
    """Return a view of a dense tensor on the CPU or a GPU, and a copy of any other."""
    if tensor.is_selected_rows():  # A sparse embedding has such a gradient.
        return rows_of(tensor).dense()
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
    if is_bfloat16(array.dtype):
        array = array.view("uint16")  # Paddle takes this to mean bfloat16.
    return _compat.adopt(array)


def assign(tensor: paddle.Tensor, array: Array) -> None:
    """Give the tensor a new value. Unlike `set_value`, this leaves pending graphs valid."""
    point(tensor, devices.moved(array, gpu_id_of(tensor)))


def point(tensor: paddle.Tensor, array: Array) -> None:
    """Give the tensor the array's memory, on whichever device that is."""
    _compat.GIVE_MEMORY.value(to_tensor(array), tensor)
