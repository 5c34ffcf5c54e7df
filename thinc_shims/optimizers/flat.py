"""Many tensors in one float32 buffer."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy

from ..arrays import ALIGNMENT, FLOAT32, Array

_STRIDE = ALIGNMENT // FLOAT32.itemsize


def segments(sizes: Sequence[int], xp: Any = numpy) -> list[Array]:
    """One-dimensional views of a new buffer of zeros, each starting on its own cache line."""
    starts = [0, *itertools.accumulate(size + -size % _STRIDE for size in sizes)]
    buffer = xp.zeros(starts[-1] + _STRIDE, FLOAT32)
    if xp is numpy:
        buffer = buffer[-buffer.ctypes.data % ALIGNMENT // FLOAT32.itemsize :]
    return [buffer[start : start + size] for start, size in zip(starts, sizes, strict=False)]
