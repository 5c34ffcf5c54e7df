"""Telling zeros from no gradient, in frameworks that fill in zeros for an unused output."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .call import Call


class Arrivals:
    """Each output passes through a step of its own, which is skipped if the output is unused."""

    def __init__(self, call: Call) -> None:
        self.wanted = not call.materialize and sum(call.differentiable) > 1
        self.seen: set[int] = set()

    def watch(self, values: Sequence, hook: Callable[[Any, Callable[[], None]], Any]) -> list:
        """`hook(tensor, notify)` gives the tensor, and calls `notify` as its gradient is made."""
        if not self.wanted:
            return list(values)
        return [hook(x, partial(self.seen.add, i)) for i, x in enumerate(values)]

    def real(self, gradients: Sequence) -> list:
        seen = set(self.seen)
        self.seen.clear()
        return [x if index in seen or not seen else None for index, x in enumerate(gradients)]
