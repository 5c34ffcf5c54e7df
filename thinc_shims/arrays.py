"""NumPy and CuPy arrays in the forms that Thinc and the frameworks can safely take."""

import ctypes
import importlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from numpy.lib.array_utils import byte_bounds

from . import devices
from .devices import Device
from .errors import ShimError

Array = Any  # A NumPy or CuPy array.

FLOAT32 = numpy.dtype("float32")

# TensorFlow aborts the process on a DLPack buffer that is not aligned to this, and JAX copies it.
ALIGNMENT = 64
LINE = ALIGNMENT // FLOAT32.itemsize  # So many floats fill a cache line.


class Location(NamedTuple):
    """Where some C-contiguous float32 tensors lie. None is empty, and all are on one device."""

    addresses: list[int]
    shapes: Sequence[Sequence[int]]
    device: Device


def ml_dtypes() -> Any:
    """Import the package of the narrow types, which is slow to load and seldom needed."""
    return importlib.import_module("ml_dtypes")


def numpy_dtype(name: Any) -> numpy.dtype:
    """Return the type of this name, which may be one that `ml_dtypes` adds, such as "bfloat16"."""
    try:
        return numpy.dtype(name)
    except TypeError:
        ml_dtypes()
        return numpy.dtype(name)


def is_bfloat16(dtype: numpy.dtype) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


def module_of(array: Array) -> Any:
    if isinstance(array, numpy.ndarray):
        return numpy
    import cupy

    return cupy


def is_float(dtype: numpy.dtype) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def check_numeric(array: Array, name: str) -> None:
    """Refuse strings, objects, dates and records."""
    dtype = array.dtype
    if dtype.kind in "OSUTMm" or issubclass(dtype.type, numpy.void):
        raise ShimError(
            f"{name} has dtype {dtype}, where floats, integers or booleans are needed. "
            "Convert it to one of these first."
        )


def in_native_order(dtype: numpy.dtype) -> numpy.dtype:
    # `newbyteorder` always makes a new type, which `is FLOAT32` would miss.
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def on(xp: Any, array: Array) -> Array:
    """Return `array` on the device of the array module `xp`."""
    if isinstance(array, xp.ndarray):
        return array
    return array.get() if xp is numpy else xp.asarray(array)


def is_plain(array: Array) -> bool:
    """Tell whether an array is C-contiguous float32, which is what the kernels take."""
    return array.dtype == FLOAT32 and array.flags.c_contiguous


def address_of(array: Array) -> int:
    if not isinstance(array, numpy.ndarray):
        return array.data.ptr
    try:  # This is three times as quick, but needs a writable, contiguous array.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def aligned_empty(shape: tuple[int, ...], dtype: numpy.dtype, device: Device = None) -> Array:
    if device is not None:
        with devices.selected(device):
            return devices.cupy().empty(shape, dtype)
    if dtype.hasobject:  # Its items are pointers, which raw memory would leave dangling.
        return numpy.empty(shape, dtype)
    memory = numpy.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, numpy.uint8)
    return numpy.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def aligned_copy(array: Array, dtype: numpy.dtype | None = None) -> Array:
    """Make a copy that any framework can adopt: aligned, C-contiguous, writable, native order."""
    if dtype is None:
        dtype = in_native_order(array.dtype)
    elif dtype is not array.dtype and array.dtype.kind in "SUTMmV" and dtype.kind in "biufc":
        check_numeric(array, "An array")  # NumPy would parse text, and count a date's seconds.
    if not isinstance(array, numpy.ndarray):
        return array.astype(dtype, order="C")
    result = aligned_empty(array.shape, dtype)
    result[...] = array
    return result


def is_adoptable(array: Array) -> bool:
    """Tell whether any framework can take over the array's memory without a copy."""
    if not isinstance(array, numpy.ndarray):
        return array.flags.c_contiguous and array.data.ptr % ALIGNMENT == 0
    return array.flags.carray and address_of(array) % ALIGNMENT == 0


def for_thinc(array: Array, xp: Any) -> Array:
    """Make a copy that Thinc's layers can take: owned, writable, C-contiguous, 32-bit floats."""
    dtype = array.dtype
    copy = array.astype(dtype if dtype is FLOAT32 or not is_float(dtype) else FLOAT32, order="C")
    return copy if type(copy) is xp.ndarray else on(xp, copy)


def exact_range(dtype: numpy.dtype) -> tuple[int, int]:
    """Return the interval in which `dtype` holds every integer."""
    if is_float(dtype):
        limit = 2 ** (
            (numpy if dtype.type.__module__ == "numpy" else ml_dtypes()).finfo(dtype).nmant + 1
        )
        return -limit, limit
    return int(numpy.iinfo(dtype).min), int(numpy.iinfo(dtype).max)


def value_range(array: Array) -> list[int]:
    """Return the least and the greatest of some integers, with one wait for a GPU."""
    return list(map(int, on_host([array.min(), array.max()])))


def on_host(arrays: Sequence[Array]) -> list[numpy.ndarray]:
    """Bring small arrays to the host, with one wait for each GPU."""
    downloads = list(map(devices.Download, arrays))
    return [each.read() for each in reversed(downloads)][::-1]


def are_finite(arrays: Sequence[Array]) -> list[bool]:
    """Tell for each array whether it holds no NaN and no infinity."""
    answers = []
    for array in arrays:
        with devices.selected(devices.device_of(array)):
            answers.append(module_of(array).isfinite(array).all())
    return list(map(bool, on_host(answers)))


def all_finite(arrays: Sequence[Array]) -> Array:
    """Tell whether some small arrays are all finite, and leave the answer on their device."""
    floats = [x.ravel() for x in arrays if is_float(x.dtype) or x.dtype.kind == "c"]
    if len(places := set(map(devices.device_of, floats))) != 1:
        return numpy.bool_(all(are_finite(floats)))
    with devices.selected(*places):
        xp = module_of(floats[0])
        wide = [x.astype(FLOAT32) if x.itemsize < FLOAT32.itemsize else x for x in floats]
        return xp.isfinite(xp.concatenate(wide) if wide[1:] else wide[0]).all()


def check_integers(array: Array, dtype: numpy.dtype, name: str) -> None:
    """Refuse integers that would change if they were converted to `dtype`."""
    if array.dtype.kind not in "iu" or array.dtype == dtype or dtype.kind == "b" or not array.size:
        return
    (low, high), (least, most) = exact_range(dtype), exact_range(array.dtype)
    if least < low or most > high:
        least, most = value_range(array)
    if least < low or most > high:
        raise ShimError(
            f"{name} holds integers from {least} to {most}, but the model takes it as {dtype}, "
            f"which is exact only in the range {low} to {high}. Map the ids into that range, "
            "or give the model's input a wider integer type."
        )


def overlapping(arrays: Sequence[Array]) -> set[int]:
    """Return the positions of the arrays that share memory with another of them."""
    found: set[int] = set()
    reaching: list[tuple[int, int]] = []
    for start, end, index in sorted((*_bounds(x), i) for i, x in enumerate(arrays) if x.size):
        reaching = [(stop, other) for stop, other in reaching if stop > start]
        for _, other in reaching:
            if module_of(arrays[index]).shares_memory(arrays[index], arrays[other]):
                found |= {index, other}
        reaching.append((end, index))
    return found


def _bounds(array: Array) -> tuple[int, int]:
    if isinstance(array, numpy.ndarray):
        return byte_bounds(array)
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    return array.data.ptr, array.data.ptr + last + array.itemsize


def segments(sizes: Sequence[int], xp: Any = numpy) -> list[Array]:
    """Make one-dimensional views of a new buffer of zeros, each starting on its own cache line."""
    starts = [0, *itertools.accumulate(size + -size % LINE for size in sizes)]
    buffer = xp.zeros(starts[-1] + LINE, FLOAT32)
    if xp is numpy:
        buffer = buffer[-buffer.ctypes.data % ALIGNMENT // FLOAT32.itemsize :]
    return [buffer[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def is_same_memory(first: Array, second: Array) -> bool:
    return first is second or (
        address_of(first) == address_of(second)
        and first.shape == second.shape
        and first.strides == second.strides
        and first.dtype == second.dtype
    )


def is_equal(first: Array, second: Array) -> bool:
    """Tell whether two arrays hold the same bytes."""
    if is_same_memory(first, second):
        return True
    xp = module_of(first)
    if xp is not module_of(second) or first.shape != second.shape:
        return False
    if first.dtype.hasobject or second.dtype.hasobject:  # Their bytes are only pointers.
        return bool(numpy.array_equal(first, second))
    # Trained weights nearly always differ at the start, which saves reading them all.
    return all(
        xp.array_equal(a.view("uint8"), b.view("uint8"))
        for a, b in ((first.ravel()[:n], second.ravel()[:n]) for n in (64, None))
    )


class _Writable:
    def __init__(self, array: numpy.ndarray) -> None:
        self.array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (address_of(array), False)}


def writable_view(array: Array) -> Array:
    """Return a view without the read-only flag.

    DLPack and Thinc's kernels refuse even to read an array that has it.
    """
    if not isinstance(array, numpy.ndarray) or array.flags.writeable:
        return array
    if array.dtype.hasobject:  # Pointers must not be laid over raw memory.
        return array.copy()
    return numpy.asarray(_Writable(array)).view(array.dtype)
