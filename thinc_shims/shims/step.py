"""One optimizer step of a wrapped model.

The fused kernel changes float32 weights where they lie if it may. Every other result goes
through `Weights.store`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
from thinc.optimizers import Optimizer

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, aligned_empty, is_plain
from thinc_shims.devices import device_of, moved
from thinc_shims.errors import ShimError
from thinc_shims.optimizers.groups import DEFAULT_GROUP, ParamGroup, drop_state
from thinc_shims.optimizers.sparse import RowAverages
from thinc_shims.optimizers.step import (
    Update,
    addresses_of,
    check_group,
    is_fused,
    step,
    step_tensors,
)
from thinc_shims.optimizers.table import Key, Tensors
from thinc_shims.row_gradient import RowGradient

from .slots import Slot, Tape
from .sparse_step import make_averages_dense, row_update, store_rows
from .weights import Weights

Groups = dict[Slot, ParamGroup]

_key_of = operator.attrgetter("key")


def step_weights(weights: Weights, optimizer: Callable[..., Any]) -> list[str]:
    """Apply and clear the gradients. If any aren't finite, only clear them, and name those."""
    for slot in weights.slots:
        if slot.host is not None:
            slot.host.refuse_step()
    groups = weights.groups()
    if groups and not is_fused(optimizer):
        for slot, group in groups.items():
            check_group(optimizer, group, weights.slots[slot])
    weights.is_in_step = False
    for slot in weights.frozen:
        weights.set_gradient(slot, None)
        if weights.slots[slot] in weights.settings.frozen:
            drop_state(optimizer, slot.key)
    with weights.internals.updating():
        if not devices.HAS_CUPY:
            return _step(weights, optimizer, groups)
        weights.backend.fence()
        with devices.selected(weights.backend.gpu_id):
            return _step(weights, optimizer, groups)


def _step(weights: Weights, optimizer: Callable[..., Any], groups: Groups) -> list[str]:
    backend = weights.backend
    sparse = {slot for slot, group in groups.items() if group.sparse}
    averages = getattr(optimizer, "averages", None)
    if averages and RowAverages in map(type, map(averages.get, map(_key_of, weights.trainable))):
        make_averages_dense(weights, optimizer, [x for x in weights.trainable if x not in sparse])
    locate = _in_place if backend.in_place else _into_new_arrays
    if not sparse and is_fused(optimizer) and (found := locate(weights)):
        slots, tensors, _values, results = found
        weights.deferred.cancel()
        each = [groups.get(slot, DEFAULT_GROUP) for slot in slots] if groups else None
        refused = step_tensors(optimizer, tensors, weights.runtime.pool, each)
        if results and not refused:
            weights.replace(results)
    elif gradients := _gradients(weights, sparse):
        slots = list(gradients)
        refused = _step_arrays(weights, optimizer, gradients, groups)
    else:
        return []
    backend.fence()
    weights.drop_gradients(slots)
    if refused:
        return [weights.slots[slot] for slot in slots if slot.key in refused]
    if weights.stepped is not weights.trainable:
        weights.mark_stepped()
    backend.changed([slot.handle for slot in slots])
    return []


class _Located(NamedTuple):
    slots: list[Slot]
    tensors: Tensors
    values: Sequence[Array] = ()
    """The arrays whose addresses are in use, which must stay alive."""

    results: dict[Slot, Array] | None = None


def _into_new_arrays(weights: Weights) -> _Located | None:
    """Do as `_in_place`, on the CPU, for a framework whose memory must not be written."""
    slots = [slot for slot in weights.trainable if slot.gradient is not None]
    if not slots:
        return None
    values = weights.internals.read_all([slot.handle for slot in slots])
    gradients: list[Any] = [slot.gradient for slot in slots]
    shapes = [value.shape for value in values]
    for array, shape in zip(values + gradients, 2 * shapes, strict=True):
        is_dense = type(array) is numpy.ndarray and array.shape == shape and array.size
        if not (is_dense and array.dtype == FLOAT32 and array.flags.c_contiguous):
            return None
    results = [aligned_empty(shape, FLOAT32) for shape in shapes]
    for slot in slots:
        slot.master = None
    rows = addresses_of(values, gradients, results)
    tensors = Tensors(list(map(_key_of, slots)), shapes, rows, None)
    return _Located(slots, tensors, values, dict(zip(slots, results, strict=True)))


def _in_place(weights: Weights) -> _Located | None:
    """Locate the weights that have gradients. The result is None if one of them needs more care."""
    if weights.overlapping() or Tape.reading(weights.slots):
        return None
    internals, slots, shapes, rows = weights.internals, [], [], []
    span, gradient_span = internals.span, internals.gradient_span
    is_held, places = weights.backend.keeps_gradients, set()
    for slot in weights.trainable:
        tensor = internals.held_tensor(slot.handle) if is_held else slot.gradient
        if tensor is None:
            continue
        if type(tensor) is RowGradient:
            return None
        value, gradient = span(slot.handle), gradient_span(tensor)
        if value is None or gradient is None or value[1:] != gradient[1:] or 0 in value[1]:
            return None
        slots.append(slot)
        shapes.append(value[1])
        rows.append((math.prod(value[1]), value[0], gradient[0], value[0]))
        places.add(value[2])
    if len(places) != 1:
        return None
    return _Located(slots, Tensors(list(map(_key_of, slots)), shapes, rows, places.pop()))


def _gradients(weights: Weights, sparse: set[Slot]) -> dict[Slot, Any]:
    """Collect the gradients to step on, and clear those that have no elements."""
    found = {}
    for slot in weights.trainable:
        gradient = weights.stored_gradient(slot) if slot in sparse else weights.gradient(slot)
        if gradient is None:
            continue
        if slot in sparse and not isinstance(gradient, RowGradient) and gradient.size:
            gradient = RowGradient.of_dense(gradient)
        if (gradient.values if isinstance(gradient, RowGradient) else gradient).size:
            found[slot] = gradient
        else:
            weights.set_gradient(slot, None)
    return found


def _step_arrays(
    weights: Weights, optimizer: Callable[..., Any], gradients: dict[Slot, Any], groups: Groups
) -> list[Key]:
    tables = {
        slot: row_update(weights, slot, gradients[slot], group)
        for slot, group in groups.items()
        if group.sparse and slot in gradients
    }
    dense = [slot for slot in gradients if slot not in tables] if tables else list(gradients)
    pairs = list(zip(dense, weights.internals.read_all([x.handle for x in dense]), strict=True))
    updates = [_update(weights, optimizer, slot, value, gradients[slot]) for slot, value in pairs]
    if groups:
        grouped = zip(dense, updates, strict=True)
        updates = [x._replace(group=groups[slot]) if slot in groups else x for slot, x in grouped]
    weights.deferred.cancel()
    if not isinstance(optimizer, Optimizer):
        optimizer = weights.deferred.through(optimizer)
    refused = step(optimizer, [*updates, *tables.values()], weights.runtime.pool)
    if not refused:
        weights.store(
            [(*pair, each.weights, each.result) for pair, each in zip(pairs, updates, strict=True)]
        )
        for slot, update in tables.items():
            store_rows(weights, optimizer, slot, update)
    return refused


def _update(weights: Weights, optimizer: Any, slot: Slot, value: Array, gradient: Array) -> Update:
    """Put one weight and its gradient in the optimizer's form, with a place for the result."""
    if gradient.shape != value.shape:
        raise ShimError(
            f"{weights.slots[slot]!r} has shape {value.shape}, but its gradient has shape "
            f"{gradient.shape}. Resize weights between steps, not within one."
        )
    gradient = moved(gradient, device_of(value))
    if not is_plain(gradient):
        if gradient.dtype.kind == "c":
            raise ShimError(
                f"{weights.slots[slot]!r} is complex, and Thinc's optimizers take real weights. "
                "Store it as pairs of floats."
            )
        gradient = weights.gather(slot, gradient)
    if weights.backend.in_place and slot in weights.overlapping():
        if not weights.can_overwrite(slot):
            raise ShimError(
                f"{weights.slots[slot]!r} shares its memory with another weight, and a pending "
                "backprop still needs that memory. Tie them by using one parameter for both."
            )
        value = aligned_copy(value, FLOAT32)
        return Update(slot.key, value, gradient, value.copy())
    if not is_plain(value):
        value = slot.float32(value)
        return Update(slot.key, value, gradient, value)
    # Only the fused step is sure not to fail between one tensor and the next.
    if weights.can_overwrite(slot) and is_fused(optimizer):
        return Update(slot.key, value, gradient, value)
    return Update(slot.key, value, gradient, aligned_empty(value.shape, FLOAT32, device_of(value)))
