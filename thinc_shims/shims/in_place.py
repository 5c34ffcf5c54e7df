"""The short way through a step, for float32 weights that may be overwritten where they lie."""

import math
from typing import TYPE_CHECKING

from ..optimizers.table import Tensors
from .slots import Slot

if TYPE_CHECKING:
    from .weights import Weights


def located(weights: "Weights") -> tuple[list[Slot], Tensors] | None:
    """The weights that have gradients, by address. None if one of them needs more care."""
    backend, slots, shapes, rows = weights.backend, [], [], []
    span, gradient_span, is_held = backend._span, backend._gradient_span, backend.keeps_gradients
    places = set()
    for slot in weights.trainable:
        gradient = backend._held_tensor(slot.handle) if is_held else slot.gradient
        if gradient is None:
            continue
        value, slope = span(slot.handle), gradient_span(gradient)
        if value is None or slope is None or value[1:] != slope[1:] or 0 in value[1]:
            return None
        slots.append(slot)
        shapes.append(value[1])
        rows.append((math.prod(value[1]), value[0], slope[0], value[0]))
        places.add(value[2])
    if len(places) != 1:
        return None
    return slots, Tensors([slot.key for slot in slots], shapes, rows, places.pop())
