"""One optimizer step over a list of tensors, fused where the optimizer allows it."""

import contextlib
import functools
import importlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
from thinc.optimizers import Optimizer

from thinc_shims import devices
from thinc_shims.arrays import (
    FLOAT32,
    Array,
    Location,
    address_of,
    aligned_copy,
    are_finite,
    is_plain,
)
from thinc_shims.errors import UNCHANGED, ShimError
from thinc_shims.row_gradient import RowGradient

from . import threads
from .groups import DEFAULT_GROUP, ParamGroup, in_group
from .sparse import state_of_rows
from .stock import FusedOptimizer
from .table import Key, Tensors

_PLAIN = (FLOAT32, True)
_form_of, _shape_of = (
    operator.attrgetter("dtype", "flags.c_contiguous"),
    operator.attrgetter("shape"),
)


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


def plan_step(tensors: Tensors, groups: Sequence[ParamGroup] | None = None) -> Any:
    """Return the `FusedStep` for some tensors."""
    return _compiled("fused").FusedStep(tensors, groups)


def locate_arrays(arrays: Sequence[Any]) -> Location | None:
    """Return where some arrays lie, or None unless the kernels can take all of them together."""
    if not {_PLAIN}.issuperset(map(_form_of, arrays)):
        return None
    shapes = list(map(_shape_of, arrays))
    if not all(map(math.prod, shapes)):
        return None
    if {numpy.ndarray}.issuperset(map(type, arrays)):
        addresses = map(_compiled("kernels").address, map(numpy.ndarray.ravel, arrays))
        return Location(list(addresses), shapes, None)
    device, *others = set(map(devices.device_of, arrays))
    return None if others else Location(list(map(address_of, arrays)), shapes, device)


def squared_norm(arrays: Sequence[Array], pool: threads.Pool = threads.POOL) -> float:
    """Sum the squares of all values, in float64."""
    by_device: dict[devices.Device, list[Array]] = {}
    for array in arrays:
        if array.size:
            plain = array if is_plain(array) else aligned_copy(array, FLOAT32)
            by_device.setdefault(devices.device_of(array), []).append(plain)
    total = 0.0
    for found in filter(None, map(locate_arrays, by_device.values())):
        total += plan_step(Tensors((), *found[1:])).squared_norm(found.addresses, pool)
    return total


@functools.cache
def _compiled(name: str) -> Any:
    """Import a module that needs numba, which inference does without."""
    return importlib.import_module(f"{__package__}.{name}")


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
        keys, weights, gradients, results, groups, _ = zip(*updates, strict=True)
        found: Any = list(map(locate_arrays, (weights, gradients, results)))
        fused = plan_step(Tensors(keys, *found[0][1:]), groups)
        return fused.run(optimizer, [each.addresses for each in found], pool)
    finite = are_finite([update.gradient for update in updates])
    if not all(finite):
        return [update.key for update, good in zip(updates, finite, strict=True) if not good]
    for update in updates:
        with devices.selected(devices.device_of(update.weights)), in_group(optimizer, update.group):
            _call(optimizer, update.key, update.weights, update.gradient, update.result)
    return []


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
