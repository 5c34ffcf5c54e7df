"""NumPy and CuPy arrays in the forms that Thinc and the frameworks can safely take."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy
from numpy.lib.array_utils import byte_bounds

from .errors import ShimError

Array = Any  # A NumPy or CuPy array.

FLOAT32 = numpy.dtype("float32")
BFLOAT16 = numpy.dtype(ml_dtypes.bfloat16)

# TensorFlow aborts the process on a DLPack buffer that is not aligned to this, and JAX copies it.
ALIGNMENT = 64


def module_of(array: Array) -> Any:
    if isinstance(array, numpy.ndarray):
        return numpy
    import cupy

    return cupy


def is_float(dtype: numpy.dtype) -> bool:
    return dtype.kind == "f" or "float" in dtype.name


def on(xp: Any, array: Array) -> Array:
    """`array` on the device of the array module `xp`."""
    if isinstance(array, xp.ndarray):
        return array
    return array.get() if xp is numpy else xp.asarray(array)


def aligned_empty(shape: tuple[int, ...], dtype: numpy.dtype, xp: Any = numpy) -> Array:
    if xp is not numpy:
        return xp.empty(shape, dtype)
    memory = numpy.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, numpy.uint8)
    return numpy.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def aligned_copy(array: Array, dtype: numpy.dtype | None = None) -> Array:
    """A copy that any framework can adopt: aligned, C-contiguous, writable, in native order."""
    dtype = array.dtype.newbyteorder("=") if dtype is None else dtype
    result = aligned_empty(array.shape, dtype, module_of(array))
    result[...] = array
    return result


def is_adoptable(array: Array) -> bool:
    if not isinstance(array, numpy.ndarray):
        return bool(array.flags.c_contiguous)
    return array.flags.carray and array.ctypes.data % ALIGNMENT == 0


def for_thinc(array: Array, xp: Any) -> Array:
    """A copy that Thinc's layers can take: owned, writable, C-contiguous, floats in 32 bits."""
    return on(xp, array.astype(FLOAT32 if is_float(array.dtype) else array.dtype, order="C"))


def exact_range(dtype: numpy.dtype) -> tuple[int, int]:
    """The interval in which `dtype` holds every integer."""
    if is_float(dtype):
        limit = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
        return -limit, limit
    return int(numpy.iinfo(dtype).min), int(numpy.iinfo(dtype).max)


def check_integers(array: Array, dtype: numpy.dtype, name: str) -> None:
    """Refuse integers that would change if they were converted to `dtype`."""
    if array.dtype.kind not in "iu" or array.dtype == dtype or dtype.kind == "b" or not array.size:
        return
    low, high = exact_range(dtype)
    least, most = int(array.min()), int(array.max())
    if least < low or most > high:
        raise ShimError(
            f"{name} holds integers from {least} to {most}, but the model takes it as {dtype}, "
            f"which is exact only in the range {low} to {high}. Map the ids into that range, "
            "or give the model's input a wider integer type."
        )


def overlapping(arrays: Sequence[Array]) -> set[int]:
    """The positions of the NumPy arrays that share memory with another of them."""
    spans = [(*byte_bounds(x), i) for i, x in enumerate(arrays) if isinstance(x, numpy.ndarray)]
    found: set[int] = set()
    reaching: list[tuple[int, int]] = []
    for start, end, index in sorted(spans):
        reaching = [(stop, other) for stop, other in reaching if stop > start]
        for _, other in reaching:
            if numpy.shares_memory(arrays[index], arrays[other]):
                found |= {index, other}
        reaching.append((end, index))
    return found
