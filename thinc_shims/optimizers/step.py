"""One optimizer step over a list of tensors, fused where the optimizer allows it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
from thinc.optimizers import Optimizer

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, is_plain, module_of
from thinc_shims.errors import UNCHANGED, ShimError
from thinc_shims.row_gradient import RowGradient

from . import threads
from .groups import DEFAULT_GROUP, ParamGroup, in_group
from .sparse import state_of_rows
from .stock import FusedOptimizer
from .table import Key, Tensors


class Update(NamedTuple):
    """C-contiguous float32 arrays of one shape. Only `result` is written; it may be `weights`."""

    key: Key
    weights: Array
    gradient: Array
    result: Array
    group: ParamGroup = DEFAULT_GROUP
    sparse: RowGradient | None = None
    """The gradient of a table, of which the arrays are the touched rows. It gets no averages."""


def is_fused(optimizer: Any) -> bool:
    # Another subclass may have changed any part of the rule.
    return type(optimizer) in (Optimizer, FusedOptimizer)


def refuse_optimizer(optimizer: Any) -> None:
    """Refuse what `finish_update` can't call, such as the optimizer of any other framework."""
    if optimizer is not None:  # That passes where there is no gradient to step on.
        cls = type(optimizer)
        raise ShimError(
            f"finish_update can't use {cls.__module__.partition('.')[0]}'s {cls.__name__}. Pass a "
            "Thinc optimizer, such as thinc_shims.Adam. To train with another framework's "
            "optimizer, host the model with as_torch, as_keras, as_jax or as_paddle, and take "
            f"that optimizer's own step in place of finish_update. {UNCHANGED}"
        )


def check_group(optimizer: Any, group: ParamGroup, path: str) -> None:
    """Refuse an optimizer that can't obey a weight's group."""
    if group != DEFAULT_GROUP and not isinstance(optimizer, Optimizer):
        raise ShimError(
            f"{path!r} has settings from param_group or lr_scale, which a plain function can't "
            "obey. Pass a Thinc Optimizer to finish_update."
        )
    if group.sparse and not is_fused(optimizer):
        raise ShimError(
            f"{path!r} is sparse, but a {type(optimizer).__name__} may keep state for the whole "
            "table. Use Adam, RAdam or SGD, of Thinc or of thinc_shims."
        )


def step_tensors(
    optimizer: Any, tensors: Tensors, pool: threads.Pool, groups: Sequence[ParamGroup] | None
) -> list[Key]:
    """Take the fused step on tensors that are known by their addresses."""
    return _fused().fused_step(optimizer, tensors, pool, groups)


def addresses_of(*columns: Sequence[Array]) -> list[Any]:
    """Make the rows of `Tensors` from the weights, the gradients and the results, on the CPU."""
    address = _fused().kernels.address
    places = [map(address, map(numpy.ndarray.ravel, arrays)) for arrays in columns]
    return list(zip([array.size for array in columns[0]], *places, strict=True))


def squared_norm(arrays: Sequence[Array], pool: threads.Pool = threads.POOL) -> float:
    """Sum the squares of all values, in float64."""
    by_device: dict[devices.Device, list[Array]] = {}
    for array in arrays:
        if array.size:
            plain = array if is_plain(array) else aligned_copy(array, FLOAT32)
            by_device.setdefault(devices.device_of(array), []).append(plain)
    return sum(_fused().squared_norm(x, device, pool) for device, x in by_device.items())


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
    if not (sparse := [(x.key, x.sparse) for x in updates if x.sparse is not None]):
        return _step(optimizer, updates, pool)
    with contextlib.ExitStack() as stack:
        for key, gradient in sparse:
            stack.enter_context(state_of_rows(optimizer, key, gradient))  # type: ignore[arg-type]
        return _step(optimizer, updates, pool)


def _step(optimizer: Any, updates: Sequence[Update], pool: threads.Pool) -> list[Key]:
    places = {devices.device_of(update.weights) for update in updates}
    if is_fused(optimizer) and len(places) == 1:
        tensors = _fused().tensors_of(updates, places.pop())
        return step_tensors(optimizer, tensors, pool, [update.group for update in updates])
    finite = _are_finite([update.gradient for update in updates])
    if not all(finite):
        return [update.key for update, good in zip(updates, finite, strict=True) if not good]
    for update in updates:
        with devices.selected(devices.device_of(update.weights)), in_group(optimizer, update.group):
            _call(optimizer, update.key, update.weights, update.gradient, update.result)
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
