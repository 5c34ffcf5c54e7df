"""Passes that wait for their backward pass while a host's graph carries a number for them."""

import itertools
import threading
import weakref

import numpy

from ..arrays import aligned_copy
from ..errors import ShimError
from .passes import Pass

# For hosts that don't say when they drop a ticket: how many passes may wait at once, and through
# how many later rounds of forward and backward passes.
MAX_WAITING = 4096
MAX_ROUNDS = 8


class Tickets:
    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Pass, int]] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._round, self._is_backward = 0, False

    def __len__(self) -> int:
        return len(self._waiting)

    def __reduce__(self) -> tuple[type, tuple]:
        return Tickets, ()

    def tied(self, done: Pass) -> numpy.ndarray:
        """A ticket whose pass is kept for as long as the ticket's memory is."""
        number = next(self._numbers)
        self._waiting[number] = (done, 0)
        ticket = aligned_copy(numpy.array([number], "int64"))
        weakref.finalize(ticket.base, self._waiting.pop, number, None)
        return ticket

    def issue(self, done: Pass) -> int:
        """A ticket whose pass is kept until it is redeemed, or has clearly been abandoned."""
        with self._lock:
            self._round += self._is_backward
            self._is_backward = False
            while self._waiting:
                oldest = next(iter(self._waiting))
                age = self._round - self._waiting[oldest][1]
                if age < MAX_ROUNDS and len(self._waiting) < MAX_WAITING:
                    break
                del self._waiting[oldest]
            number = next(self._numbers) % 2**31
            self._waiting[number] = (done, self._round)
            return number

    def redeem(self, number: int, keep: bool) -> Pass:
        with self._lock:
            self._is_backward = True
            found = self._waiting.get(number) if keep else self._waiting.pop(number, None)
        if found is None:
            raise ShimError(
                "The forward pass of this backward pass is gone. A compiled host keeps it for one "
                "backward pass, unless wrap was given retain_graph=True, and for at most "
                f"{MAX_ROUNDS} later steps or {MAX_WAITING} later calls. Run it again."
            )
        return found[0]
