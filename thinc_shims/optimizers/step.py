"""One optimizer step over a list of tensors, fused where the optimizer allows it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
from thinc.optimizers import Optimizer

from ..arrays import Array, module_of, on
from ..errors import ShimError

Key = tuple[int, str]


class Update(NamedTuple):
    """C-contiguous float32 arrays of one shape. Only `result` is written; it may be `weights`."""

    key: Key
    weights: Array
    gradient: Array
    result: Array


def is_fused(optimizer: Any, array: Array) -> bool:
    # A subclass may have changed any part of the rule.
    return type(optimizer) is Optimizer and isinstance(array, numpy.ndarray)


def step(optimizer: Callable[..., Any], updates: Sequence[Update]) -> list[Key]:
    """Fill each `result`. If some gradients aren't finite, change nothing and give their keys."""
    if is_fused(optimizer, updates[0].weights):
        from .fused import fused_step  # Imports numba, which inference does without.

        return fused_step(optimizer, updates)  # type: ignore[arg-type]
    xp = module_of(updates[0].weights)
    finite = xp.stack([xp.isfinite(update.gradient).all() for update in updates]).tolist()
    if not all(finite):
        return [update.key for update, good in zip(updates, finite, strict=True) if not good]
    for key, weights, gradient, result in updates:
        if isinstance(optimizer, Optimizer):
            _move_state(optimizer, key, xp)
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
    return []


def _move_state(optimizer: Optimizer, key: Key, xp: Any) -> None:
    """Bring the state of a tensor to the device that the tensor has moved to."""
    for state in (optimizer.mom1, optimizer.mom2, optimizer.averages or {}):
        if key in state:
            state[key] = on(xp, state[key])
