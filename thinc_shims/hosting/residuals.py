"""The residual store: passes that wait for their backward pass while a graph carries their key."""

import itertools
import threading
import weakref

import numpy

from thinc_shims.arrays import aligned_copy
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import guarded

from .guest import GuestPass

# For hosts that don't say when they drop a key, these limit how many passes may wait at once,
# and through how many later rounds of forward and backward passes.
MAX_WAITING = 4096
MAX_ROUNDS = 8


class ResidualStore:
    def __init__(self) -> None:
        self._waiting: dict[int, tuple[GuestPass, int]] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._round, self._is_backward = 0, False

    def __len__(self) -> int:
        return len(self._waiting)

    def __reduce__(self) -> tuple[type, tuple]:
        return ResidualStore, ()

    def put_tied(self, done: GuestPass) -> numpy.ndarray:
        """Keep a pass for as long as the memory of the returned key lives."""
        number = next(self._numbers)
        self._waiting[number] = (done, 0)
        key = aligned_copy(numpy.array([number], "int64"))
        weakref.finalize(key.base, self._waiting.pop, number, None)
        return key

    def put(self, done: GuestPass) -> int:
        """Keep a pass until it is taken or has clearly been abandoned, and return its key."""
        with guarded(), self._lock:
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

    def get(self, number: int, keep: bool) -> GuestPass:
        with guarded(), self._lock:
            self._is_backward = True
            found = self._waiting.get(number) if keep else self._waiting.pop(number, None)
        if found is None:
            raise ShimError(
                "The forward pass of this backward pass is gone. A compiled host keeps it for one "
                "backward pass, unless wrap was given retain_graph=True, and for at most "
                f"{MAX_ROUNDS} later steps or {MAX_WAITING} later calls. Run it again."
            )
        return found[0]
