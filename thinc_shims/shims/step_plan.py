"""The fused step of a model's float32 weights, worked out once and then replayed."""

import operator
from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from typing import TYPE_CHECKING, Any

from thinc_shims.optimizers.groups import DEFAULT_GROUP, ParamGroup
from thinc_shims.optimizers.step import plan_step
from thinc_shims.optimizers.table import Key, Tensors

from .slots import Slot, Tape

if TYPE_CHECKING:
    from .weights import Weights

_key_of, _gradient_of = operator.attrgetter("key"), operator.attrgetter("gradient")


class StepPlan:
    """The step of those trainable weights that have a gradient.

    Only addresses are looked up anew each time, since any code may give a weight other memory.
    """

    def __init__(
        self, weights: "Weights", present: list[bool], groups: Mapping[Slot, ParamGroup]
    ) -> None:
        self._holds_for = (weights.trainable, weights.moves, present, groups)
        self.slots = list(compress(weights.trainable, present))
        self.handles = [slot.handle for slot in self.slots]
        self._groups = [groups.get(slot, DEFAULT_GROUP) for slot in self.slots] if groups else None
        self._exchange = weights.internals.exchange(self.handles)
        self._fused: Any = None

    def holds(self, weights: "Weights", present: list[bool], groups: Mapping[Slot, Any]) -> bool:
        return self._holds_for == (weights.trainable, weights.moves, present, groups)

    def run(self, weights: "Weights", optimizer: Any, gradients: Sequence[Any]) -> list[Key] | None:
        """Take the step, and return the keys of any gradients that refuse it by not being finite.

        Return None, with nothing changed, if a weight or a gradient needs more care.
        """
        tapes = Tape.reading(weights.slots)
        if weights.backend.in_place and (tapes or weights.overlapping()):
            return None
        exchange, is_stepped = self._exchange, False
        try:
            slopes = weights.internals.locate_gradients(gradients)
            if slopes is None or (values := exchange.locate()) is None or values[1:] != slopes[1:]:
                return None
            tensors = Tensors(list(map(_key_of, self.slots)), values.shapes, values.device)
            if self._fused is None or self._fused.tensors != tensors:
                self._fused = plan_step(tensors, self._groups)
                for slot in self.slots:
                    slot.master = None
            weights.deferred.clear()
            if tapes:
                weights.keep_for_tapes(self.slots)
            columns = values.addresses, slopes.addresses, exchange.allocate(values)
            refused = self._fused.run(optimizer, columns, weights.runtime.pool)
            is_stepped = not refused
            return refused
        finally:
            exchange.finish(is_stepped)


def planned_step(
    weights: "Weights", optimizer: Any, groups: Mapping[Slot, ParamGroup]
) -> tuple[StepPlan, list[Key]] | None:
    """Step by the model's plan, which is made anew if it no longer holds. See `StepPlan.run`."""
    if weights.backend.keeps_gradients:
        gradients = weights.internals.held_tensors(weights.trainable_handles)
    else:
        gradients = list(map(_gradient_of, weights.trainable))
    if not any(present := list(map(operator.is_not, gradients, repeat(None)))):
        return None
    plan = weights.step_plan
    if plan is None or not plan.holds(weights, present, groups):
        plan = weights.step_plan = StepPlan(weights, present, groups)
    refused = plan.run(weights, optimizer, list(compress(gradients, present)))
    return None if refused is None else (plan, refused)
