"""The compiled loops of the fused step.

They find their arrays through a table of addresses, one row for each tensor, because the weights
lie wherever their framework put them. The caller keeps the arrays alive.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy
from numba import types
from numba.extending import intrinsic

COLUMNS = 7
SIZE, WEIGHTS, GRADIENT, RESULT, MOM1, MOM2, AVERAGE = range(COLUMNS)
PLAIN, MOMENTUM, ADAPTIVE = range(3)

# Small enough that the averages find a block's new weights still in the cache.
BLOCK = 16384

_f32 = types.float32
_table = types.Array(types.int64, 2, "C")
_source = types.Array(_f32, 1, "C", readonly=True)
_target = types.Array(_f32, 1, "C")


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


@numba.njit(inline="always")
def _block(row: Any, column: int, start: int) -> Any:
    return numba.carray(_pointer(row[column] + 4 * start), min(BLOCK, row[SIZE] - start))


@_compiled(_table, types.int64, _source, _source, _target, nogil=False)
def bind_tensor(table: Any, row: int, weights: Any, gradient: Any, result: Any) -> None:
    if gradient.size != weights.size or result.size != weights.size:
        raise ValueError("A gradient differs in size from its weights.")
    table[row, SIZE] = weights.size
    table[row, WEIGHTS] = weights.ctypes.data
    table[row, GRADIENT] = gradient.ctypes.data
    table[row, RESULT] = result.ctypes.data


@_compiled(_table, types.int64, _target, _target, _target, nogil=False)
def bind_state(table: Any, row: int, mom1: Any, mom2: Any, average: Any) -> None:
    table[row, MOM1] = mom1.ctypes.data
    table[row, MOM2] = mom2.ctypes.data
    table[row, AVERAGE] = average.ctypes.data if average.size else 0


# Reassociation lets the sum be vectorised. The other fastmath flags would hide a NaN.
@_compiled(_table, _f32, fastmath={"reassoc"})
def norms(table: Any, penalty: float) -> Any:
    """In float64, where the result is finite exactly if all of the gradient is."""
    result = numpy.zeros(len(table))
    for index, row in enumerate(table):
        for start in range(0, row[SIZE], BLOCK):
            weights, gradient = _block(row, WEIGHTS, start), _block(row, GRADIENT, start)
            total = 0.0
            if penalty:
                for i in range(gradient.size):
                    total += numpy.float64(gradient[i] + penalty * weights[i]) ** 2
            else:
                for i in range(gradient.size):
                    total += numpy.float64(gradient[i]) ** 2
            result[index] += total
    return numpy.sqrt(result)


@numba.njit(inline="always")
def _descend(row: Any, start: int, weights: Any, result: Any, setting: Any, shared: Any) -> None:
    rule, rate, scale = setting[0], setting[1], setting[3]
    beta1, beta2, eps, penalty, decay = shared
    gradient = _block(row, GRADIENT, start)
    if rule == PLAIN:
        for i in range(weights.size):
            moved = weights[i] - rate * (scale * (gradient[i] + penalty * weights[i]))
            result[i] = moved - decay * moved
        return
    mom1, mom2 = _block(row, MOM1, start), _block(row, MOM2, start)
    one = numpy.float32(1)
    adaptive = rule == ADAPTIVE
    for i in range(weights.size):
        weight = weights[i]
        slope = scale * (gradient[i] + penalty * weight)
        first = beta1 * mom1[i] + (one - beta1) * slope
        second = beta2 * mom2[i] + (one - beta2) * slope * slope
        moved = weight - rate * (first / (numpy.sqrt(second) + eps if adaptive else one))
        mom1[i], mom2[i], result[i] = first, second, moved - decay * moved


@_compiled(_table, types.Array(_f32, 2, "C"), _f32, _f32, _f32, _f32, _f32)
def update(
    table: Any, settings: Any, beta1: float, beta2: float, eps: float, penalty: float, decay: float
) -> None:
    """Each row of `settings` holds a rule, a step size, an averaging weight and a clip factor."""
    shared = (beta1, beta2, eps, penalty, decay)
    for index, row in enumerate(table):
        setting = settings[index]
        for start in range(0, row[SIZE], BLOCK):
            result = _block(row, RESULT, start)
            # Two overlapping arrays would send the loop down its scalar path; one array doesn't.
            if row[RESULT] == row[WEIGHTS]:
                _descend(row, start, result, result, setting, shared)
            else:
                _descend(row, start, _block(row, WEIGHTS, start), result, setting, shared)
            if row[AVERAGE]:
                average, share = _block(row, AVERAGE, start), setting[2]
                for i in range(average.size):
                    average[i] -= share * (average[i] - result[i])
