"""One optimizer step of a wrapped model.

Dense float32 weights under a stock optimizer follow a `StepPlan`. Anything that must first be
converted or copied is prepared here array by array, and goes back through `Weights.store`.
"""

import operator
from collections.abc import Callable
from typing import Any

from thinc.optimizers import Optimizer

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, aligned_empty, is_plain
from thinc_shims.devices import device_of, moved
from thinc_shims.errors import UNCHANGED, ShimError
from thinc_shims.optimizers.groups import ParamGroup, drop_state
from thinc_shims.optimizers.sparse import RowAverages
from thinc_shims.optimizers.step import (
    Update,
    check_group,
    is_fused,
    step,
)
from thinc_shims.optimizers.table import Key
from thinc_shims.row_gradient import RowGradient

from .slots import Slot
from .sparse_step import make_averages_dense, row_update, store_rows
from .step_plan import planned_step
from .weights import Weights

Groups = dict[Slot, ParamGroup]

_key_of, _host_of = operator.attrgetter("key"), operator.attrgetter("host")


def step_weights(weights: Weights, optimizer: Callable[..., Any]) -> list[str]:
    """Apply and clear the gradients. If any aren't finite, only clear them, and name those."""
    for host in filter(None, map(_host_of, weights.slots)):
        host.refuse_step()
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
        weights.internals.hand_over()
        with devices.selected(weights.backend.gpu_id):
            return _step(weights, optimizer, groups)


def _step(weights: Weights, optimizer: Callable[..., Any], groups: Groups) -> list[str]:
    backend = weights.backend
    sparse = {slot for slot, group in groups.items() if group.sparse} if groups else set()
    averages = getattr(optimizer, "averages", None)
    if averages and RowAverages in map(type, map(averages.get, map(_key_of, weights.trainable))):
        make_averages_dense(weights, optimizer, [x for x in weights.trainable if x not in sparse])
    if not sparse and is_fused(optimizer) and (done := planned_step(weights, optimizer, groups)):
        slots, handles, refused = done[0].slots, done[0].handles, done[1]
    elif gradients := _gradients(weights, sparse):
        slots, handles = list(gradients), [slot.handle for slot in gradients]
        refused = _step_arrays(weights, optimizer, gradients, groups)
    else:
        return []
    if weights.needs_fence:
        backend.fence()
    if backend.keeps_gradients:
        weights.internals.drop_held_gradients(handles)
    else:
        for slot in slots:
            slot.gradient = None
    if refused:
        return [weights.slots[slot] for slot in slots if slot.key in refused]
    if weights.stepped is not weights.trainable:
        weights.mark_stepped()
    backend.changed(handles)
    return []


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
    if optimizer is None:
        raise ShimError(f"finish_update has gradients to apply, and no optimizer. {UNCHANGED}")
    weights.deferred.clear()
    if not isinstance(optimizer, Optimizer):
        optimizer = weights.deferred.through(optimizer)
    refused = step(optimizer, [*updates, *tables.values()], weights.runtime.pool)
    if not refused:
        weights.store(
            [(*pair, each.weights, each.result) for pair, each in zip(pairs, updates, strict=True)]
        )
        for slot, update in tables.items():
            store_rows(weights, optimizer, slot, update)
        weights.compact()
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
