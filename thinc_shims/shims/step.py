"""One optimizer step of a wrapped model.

The fused kernel changes float32 weights where they lie if it may. Every other result goes
through `Weights.store`.
"""

import math
from collections.abc import Callable
from typing import Any

from thinc.optimizers import Optimizer

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, aligned_empty, is_plain
from thinc_shims.devices import device_of, moved
from thinc_shims.errors import ShimError
from thinc_shims.optimizers.step import Update, is_fused, step, step_tensors
from thinc_shims.optimizers.table import Key, Tensors

from .slots import Slot, Tape
from .weights import Weights


def step_weights(weights: Weights, optimizer: Callable[..., Any]) -> list[str]:
    """Apply and clear the gradients. If any aren't finite, only clear them, and name those."""
    for slot in weights.slots:
        if slot.host is not None:
            slot.host.refuse_step()
    for slot in weights.frozen:
        weights.set_gradient(slot, None)
    with weights.internals.updating():
        if not devices.HAS_CUPY:
            return _step(weights, optimizer)
        weights.backend.fence()
        with devices.selected(weights.backend.gpu_id):
            return _step(weights, optimizer)


def _step(weights: Weights, optimizer: Callable[..., Any]) -> list[str]:
    backend = weights.backend
    is_free = backend.in_place and not weights.overlapping() and not Tape.reading(weights.slots)
    if is_free and is_fused(optimizer) and (found := _by_address(weights)):
        slots, tensors = found
        weights.deferred.cancel()
        refused = step_tensors(optimizer, tensors, weights.runtime.pool)
    elif gradients := _gradients(weights):
        slots = list(gradients)
        refused = _step_arrays(weights, optimizer, gradients)
    else:
        return []
    backend.fence()
    for slot in slots:
        weights.set_gradient(slot, None)
    if refused:
        return [weights.slots[slot] for slot in slots if slot.key in refused]
    backend.changed([slot.handle for slot in slots])
    return []


def _by_address(weights: Weights) -> tuple[list[Slot], Tensors] | None:
    """Locate the weights that have gradients. The result is None if one of them needs more care."""
    internals, slots, shapes, rows = weights.internals, [], [], []
    span, gradient_span = internals.span, internals.gradient_span
    is_held, places = weights.backend.keeps_gradients, set()
    for slot in weights.trainable:
        tensor = internals.held_tensor(slot.handle) if is_held else slot.gradient
        if tensor is None:
            continue
        value, gradient = span(slot.handle), gradient_span(tensor)
        if value is None or gradient is None or value[1:] != gradient[1:] or 0 in value[1]:
            return None
        slots.append(slot)
        shapes.append(value[1])
        rows.append((math.prod(value[1]), value[0], gradient[0], value[0]))
        places.add(value[2])
    if len(places) != 1:
        return None
    return slots, Tensors([slot.key for slot in slots], shapes, rows, places.pop())


def _gradients(weights: Weights) -> dict[Slot, Array]:
    """Collect the gradients to step on, and clear those that have no elements."""
    found = {}
    for slot in weights.trainable:
        if (gradient := weights.gradient(slot)) is not None and gradient.size:
            found[slot] = gradient
        elif gradient is not None:
            weights.set_gradient(slot, None)
    return found


def _step_arrays(
    weights: Weights, optimizer: Callable[..., Any], gradients: dict[Slot, Array]
) -> list[Key]:
    values = weights.internals.read_all([slot.handle for slot in gradients])
    pairs = list(zip(gradients, values, strict=True))
    updates = [_update(weights, optimizer, slot, value, gradients[slot]) for slot, value in pairs]
    weights.deferred.cancel()
    if not isinstance(optimizer, Optimizer):
        optimizer = weights.deferred.through(optimizer)
    refused = step(optimizer, updates, weights.runtime.pool)
    if not refused:
        weights.store(
            [(*pair, each.weights, each.result) for pair, each in zip(pairs, updates, strict=True)]
        )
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
