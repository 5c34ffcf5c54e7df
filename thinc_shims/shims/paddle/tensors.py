"""Arrays to Paddle tensors and back, without copies."""

import numpy
import paddle
from paddle.base import core

from ...arrays import BFLOAT16, Array, on
from ...errors import ShimError


class _Memory:
    """Owns what an array shows. `numpy()` copies, and DLPack can't carry bfloat16 to NumPy."""

    def __init__(self, tensor: paddle.Tensor, dtype: numpy.dtype) -> None:
        # Not detach(), whose result follows the tensor when that is cleared or given new memory.
        self.tensor = paddle.Tensor()
        self.tensor.get_tensor()._share_data_with(tensor.get_tensor())
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * dtype.itemsize for stride in tensor.strides),
            "typestr": "u2" if dtype == BFLOAT16 else dtype.str,
        }
        self.layout = (dtype, *map(self.__array_interface__.get, ("data", "shape", "strides")))


def dtype_of(tensor: paddle.Tensor) -> numpy.dtype:
    return numpy.dtype(str(tensor.dtype).removeprefix("paddle."))


def to_array(tensor: paddle.Tensor) -> Array:
    """A view of a dense tensor on the CPU, and a copy of any other."""
    if tensor.is_selected_rows():  # The gradient of a sparse embedding.
        rows = tensor.numpy()
        array = numpy.zeros((tensor.get_selected_rows().height(), *rows.shape[1:]), rows.dtype)
        numpy.add.at(array, tensor.rows(), rows)
        return array
    if tensor.is_sparse():
        tensor = tensor.to_dense()
    dtype = dtype_of(tensor)
    if 0 in tensor.shape:
        return numpy.empty(tuple(tensor.shape), dtype)
    if not tensor._is_initialized():
        raise ShimError(f"The tensor {tensor.name!r} has no value. Assign one to it first.")
    array = numpy.asarray(_Memory(tensor if tensor.place.is_cpu_place() else tensor.cpu(), dtype))
    return array.view(BFLOAT16) if dtype == BFLOAT16 else array


def to_tensor(array: Array) -> paddle.Tensor:
    """Shares the memory of a C-contiguous NumPy array, or of one that `to_array` gave."""
    array = owner = on(numpy, array)
    while isinstance(owner, numpy.ndarray):
        owner = owner.base
    if isinstance(owner, _Memory):
        layout = (array.dtype, array.__array_interface__["data"], array.shape, array.strides)
        if layout == owner.layout:
            # Or each round trip would add a link to a chain of owners, which is freed recursively.
            return _Memory(owner.tensor, array.dtype).tensor
    if not array.flags.c_contiguous:
        array = array.copy()
    if array.dtype == BFLOAT16:
        array = array.view("uint16")  # Which Paddle takes to mean bfloat16.
    return core.eager.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)


def assign(tensor: paddle.Tensor, array: Array) -> None:
    """Point the tensor at other memory. Unlike `set_value`, this leaves pending graphs valid."""
    to_tensor(array)._share_underline_tensor_to(tensor)
