"""Arrays to torch tensors and back."""

import functools
import warnings
import weakref
from typing import Any

import numpy
import torch
from thinc.util import get_torch_default_device

from thinc_shims import devices
from thinc_shims.arrays import Array, aligned_copy, is_bfloat16, module_of, numpy_dtype, on

_CPU = torch.device("cpu")

# By the id of each CuPy array that `to_array` has made: its tensor, and a reference that removes
# the entry with the array. A NumPy array has its tensor as its base.
_sources: dict[int, tuple[torch.Tensor, Any]] = {}


def default_device() -> torch.device:
    """Return the device that Thinc has chosen for torch, unless that is Apple's GPU."""
    if (device := get_torch_default_device()).type != "mps":
        return device
    _warn_of_mps()
    return _CPU


@functools.cache
def _warn_of_mps() -> None:
    warnings.warn(
        "Wrapped torch models run on the CPU, because Thinc's arrays and optimizers can't reach "
        "the memory of Apple's GPU. Leave out prefer_gpu() to avoid this warning.",
        stacklevel=1,
    )


def to_tensor(array: Array, device: torch.device) -> torch.Tensor:
    """Make a tensor on `device`, which shares the array's memory if that is there already."""
    if array.dtype.kind == "V" and is_bfloat16(array.dtype):
        return to_tensor(array.view("int16"), device).view(torch.bfloat16)
    # from_numpy refuses negative strides, on which DLPack would abort the process.
    is_numpy = isinstance(array, numpy.ndarray)
    tensor = torch.from_numpy(array) if is_numpy else torch.from_dlpack(array)
    return tensor if is_numpy and device == _CPU else tensor.to(device)


def to_array(tensor: torch.Tensor) -> Array:
    """Return a view of a dense tensor on the CPU or a CUDA device, and a copy of any other."""
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    if tensor.is_cuda:
        return _to_cupy(tensor.detach().resolve_conj())
    if tensor.dtype is torch.bfloat16:
        return to_array(tensor.detach().view(torch.int16)).view(numpy_dtype("bfloat16"))
    return tensor.numpy(force=True)


def _to_cupy(tensor: torch.Tensor) -> Array:
    with devices.selected(tensor.get_device()):
        if tensor.dtype is torch.bfloat16:
            bits = devices.cupy().from_dlpack(tensor.view(torch.int16))
            array = bits.view(numpy_dtype("bfloat16"))
        else:
            array = devices.cupy().from_dlpack(tensor)
    # The callback is C code, in which Ctrl-C can't land and leave the entry behind.
    _sources[id(array)] = (tensor, weakref.ref(array, functools.partial(_sources.pop, id(array))))
    return array


def source_of(array: Array) -> torch.Tensor | None:
    """Return the tensor that `to_array` made this very array of, if there is one.

    A new one would own the array, and each round trip would add a link to a chain of owners. It
    would also have a storage of its own, where cuDNN wants all weights of an RNN in one.
    """
    if not isinstance(array, numpy.ndarray):
        return _sources.get(id(array), (None,))[0]
    if is_bfloat16(array.dtype) and isinstance(array.base, numpy.ndarray):
        found = source_of(array.base) if array.strides == array.base.strides else None
        if found is None or array.shape != found.shape or found.dtype is not torch.int16:
            return None
        return found.view(torch.bfloat16)
    return array.base if isinstance(array.base, torch.Tensor) else None


def xp2torch(xp_tensor: Array, requires_grad: bool = False, device: Any = None) -> torch.Tensor:
    device = default_device() if device is None else torch.device(device)
    tensor = to_tensor(aligned_copy(xp_tensor), device)
    return tensor.requires_grad_(requires_grad and tensor.is_floating_point())


def torch2xp(torch_tensor: torch.Tensor, ops: Any = None) -> Array:
    if torch_tensor.dtype is torch.bfloat16:  # Thinc's layers have no such type.
        torch_tensor = torch_tensor.float()
    array = to_array(torch_tensor).copy()
    return on(module_of(array) if ops is None else ops.xp, array)
