"""One optimizer step over a list of tensors, fused where the optimizer allows it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
from thinc.optimizers import Optimizer

from thinc_shims import devices
from thinc_shims.arrays import Array, module_of
from thinc_shims.errors import ShimError

from . import threads
from .stock import FusedOptimizer
from .table import Key, Tensors


class Update(NamedTuple):
    """C-contiguous float32 arrays of one shape. Only `result` is written; it may be `weights`."""

    key: Key
    weights: Array
    gradient: Array
    result: Array


def is_fused(optimizer: Any) -> bool:
    # Another subclass may have changed any part of the rule.
    return type(optimizer) in (Optimizer, FusedOptimizer)


def step_tensors(optimizer: Any, tensors: Tensors, pool: threads.Pool) -> list[Key]:
    """Take the fused step on tensors that are known by their addresses."""
    return _fused().fused_step(optimizer, tensors, pool)


@functools.cache
def _fused() -> Any:
    from . import fused  # This imports numba, which inference does without.

    return fused


def step(
    optimizer: Callable[..., Any],
    updates: Sequence[Update],
    pool: threads.Pool = threads.POOL,
) -> list[Key]:
    """Fill each `result`. If some gradients aren't finite, change nothing and return their keys."""
    places = {devices.device_of(update.weights) for update in updates}
    if is_fused(optimizer) and len(places) == 1:
        return step_tensors(optimizer, _fused().tensors_of(updates, places.pop()), pool)
    finite = _are_finite([update.gradient for update in updates])
    if not all(finite):
        return [update.key for update, good in zip(updates, finite, strict=True) if not good]
    for update in updates:
        with devices.selected(devices.device_of(update.weights)):
            _call(optimizer, *update)
    return []


def _are_finite(arrays: Sequence[Array]) -> list[bool]:
    """Check each array, launching all checks before waiting for the first answer."""
    answers = []
    for array in arrays:
        with devices.selected(devices.device_of(array)):
            answers.append(module_of(array).isfinite(array).all())
    return list(map(bool, answers))


def _call(optimizer: Any, key: Key, weights: Array, gradient: Array, result: Array) -> None:
    if isinstance(optimizer, Optimizer):  # The state follows a tensor that has moved.
        for state in (optimizer.mom1, optimizer.mom2, optimizer.averages or {}):
            if key in state:
                state[key] = devices.moved(state[key], devices.device_of(weights))
    result[...] = weights
    # Thinc's optimizer rejects 0-d arrays, and changes the gradient that it is given.
    given = result if result.ndim else result.reshape(1)
    returned = optimizer(key, given, gradient.reshape(given.shape).copy())
    if not isinstance(returned, tuple | list) or numpy.shape(returned[0]) != given.shape:
        raise ShimError(
            f"The optimizer must return (weights, gradient), with weights of shape "
            f"{given.shape} for {key[1]!r}."
        )
    given[...] = returned[0]
