"""The compiled loops of the fused step on the CPU.

Tensors are cut into blocks, which threads claim from a shared counter. A block is computed in the
same way whichever thread takes it, so the bits of the result don't depend on their number.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy
from numba import types
from numba.extending import intrinsic

from .table import (
    ADAPTIVE,
    AVERAGE,
    DECAY,
    GRADIENT,
    MOM1,
    MOM2,
    PENALTY,
    PLAIN,
    RATE,
    RESULT,
    RULE,
    SCALE,
    SHARE,
    SIZE,
    WEIGHTS,
)

# A block is small enough that the averages find its new weights still in the cache.
BLOCK = 32768

# The moments of a weight without gradients decay into denormals and stay there, where a CPU is ten
# times as slow. They are made zero.
_TINY = numpy.finfo(numpy.float32).tiny

_f32 = types.float32
_table = types.Array(types.int64, 2, "C")
_integers = types.Array(types.int64, 1, "C")
_sums = types.Array(types.float64, 1, "C")


def _compiled(*arguments: Any, **options: Any) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        settings = {"nogil": True, "error_model": "numpy", **options}
        try:
            return numba.njit(arguments, cache=True, **settings)(function)
        except RuntimeError:  # Numba found no writable folder for its cache.
            return numba.njit(arguments, **settings)(function)

    return decorate


@intrinsic
def _pointer(_context: Any, address: Any) -> Any:
    pointer = types.CPointer(_f32)

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), emit


@intrinsic
def _claim(_context: Any, counter: Any) -> Any:
    """Add one to `counter[0]` atomically, and return what it was."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        place = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", place, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), emit


@numba.njit(inline="always")
def _block(address: int, start: int, size: int) -> Any:
    return numba.carray(_pointer(address + 4 * start), min(BLOCK, size - start))


@_compiled(types.Array(_f32, 1, "C", readonly=True), nogil=False)
def address(array: Any) -> int:
    """Return an array's address, which NumPy takes five times as long to tell."""
    return array.ctypes.data


@_compiled(_table, types.int64, nogil=False)
def first_blocks(table: Any, block: int) -> Any:
    """Return the number of each tensor's first block, and then the count of all."""
    firsts = numpy.zeros(len(table) + 1, numpy.int64)
    for index in range(len(table)):
        firsts[index + 1] = firsts[index] + (table[index, SIZE] + block - 1) // block
    return firsts


# Reassociation lets the sum be vectorised. The other fastmath flags would hide a NaN.
@_compiled(_integers, _table, _integers, types.Array(_f32, 1, "C"), _sums, fastmath={"reassoc"})
def squares(counter: Any, table: Any, firsts: Any, penalties: Any, sums: Any) -> None:
    """Sum the squares of the gradient in each block.

    The sum is in float64, where it is finite exactly if all of the gradient is.
    """
    index = 0
    while True:
        number = _claim(counter)
        if number >= firsts[-1]:
            return
        while number >= firsts[index + 1]:
            index += 1
        row, start = table[index], (number - firsts[index]) * BLOCK
        weights = _block(row[WEIGHTS], start, row[SIZE])
        gradient = _block(row[GRADIENT], start, row[SIZE])
        total, penalty = 0.0, penalties[index]
        if penalty:
            for i in range(gradient.size):
                total += numpy.float64(gradient[i] + penalty * weights[i]) ** 2
        else:
            for i in range(gradient.size):
                total += numpy.float64(gradient[i]) ** 2
        sums[number] = total


@numba.njit(inline="always")
def _descend(
    weights: Any, gradient: Any, result: Any, state: Any, start: int, setting: Any, shared: Any
) -> None:
    rule, rate, scale = setting[RULE], setting[RATE], setting[SCALE]
    penalty, decay = setting[PENALTY], setting[DECAY]
    beta1, beta2, eps = shared
    if rule == PLAIN:
        for i in range(weights.size):
            moved = weights[i] - rate * (scale * (gradient[i] + penalty * weights[i]))
            result[i] = moved - decay * moved
        return
    end = start + weights.size
    mom1, mom2 = _block(state[MOM1], start, end), _block(state[MOM2], start, end)
    zero, one = numpy.float32(0), numpy.float32(1)
    adaptive = rule == ADAPTIVE
    for i in range(weights.size):
        weight = weights[i]
        grad = scale * (gradient[i] + penalty * weight)
        first = beta1 * mom1[i] + (one - beta1) * grad
        second = beta2 * mom2[i] + (one - beta2) * grad * grad
        first = zero if abs(first) < _TINY else first
        second = zero if second < _TINY else second
        moved = weight - rate * (first / (numpy.sqrt(second) + eps if adaptive else one))
        mom1[i], mom2[i], result[i] = first, second, moved - decay * moved


@_compiled(_integers, _table, _integers, _table, types.Array(_f32, 2, "C"), *[_f32] * 3)
def update(
    counter: Any,
    table: Any,
    firsts: Any,
    states: Any,
    settings: Any,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    shared = (beta1, beta2, eps)
    index = 0
    while True:
        number = _claim(counter)
        if number >= firsts[-1]:
            return
        while number >= firsts[index + 1]:
            index += 1
        row, state, setting = table[index], states[index], settings[index]
        start, size = (number - firsts[index]) * BLOCK, row[SIZE]
        gradient, result = _block(row[GRADIENT], start, size), _block(row[RESULT], start, size)
        # Two overlapping arrays would send the loop down its scalar path; one array doesn't.
        if row[RESULT] == row[WEIGHTS]:
            _descend(result, gradient, result, state, start, setting, shared)
        else:
            weights = _block(row[WEIGHTS], start, size)
            _descend(weights, gradient, result, state, start, setting, shared)
        if state[AVERAGE]:
            average, share = _block(state[AVERAGE], start, size), setting[SHARE]
            for i in range(average.size):
                average[i] -= share * (average[i] - result[i])
