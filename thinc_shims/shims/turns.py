"""Threads take turns with a wrapped model: any number predict together, and all else runs alone.

A framework keeps the mode on the model itself, so a prediction beside a training pass would get
its dropout. Turns are given in the order of arrival, so that steady predictions can't starve a
training thread.
"""

import operator
import os
import threading
from typing import Any

from thinc_shims.interrupts import interruptible

from .weights import Weights

# How often a waiting thread lets Ctrl-C out.
_INTERRUPT_SECONDS = 0.1


class _Queue:
    def __init__(self) -> None:
        # Those that are running or waiting, in the order of arrival.
        self.turns: dict[Turn, None] = {}
        self.changed = threading.Condition()


_queue = _Queue()
_thread_of = operator.attrgetter("_thread")


class Turn:
    """One thread's use of a model, as a context manager. A thread never waits for itself."""

    __slots__ = ("_host_lock", "_is_shared", "_thread", "_weights")

    def __init__(self, weights: Weights, is_shared: bool = False) -> None:
        self._weights, self._is_shared, self._thread = weights, is_shared, threading.get_ident()

    def __enter__(self) -> None:
        # A host takes its lock before its passes take their turns, so all must keep that order.
        if (lock := self._weights.host_lock) is not None:
            lock.acquire()
        self._host_lock = lock
        _queue.turns[self] = None
        if len(_queue.turns) > 1 and not self._is_due():
            try:
                self._wait()
            except BaseException:
                self.__exit__(None, None, None)
                raise

    def __exit__(self, _kind: Any, _error: Any, _traceback: Any) -> None:
        self._weights.internals.is_checked = False
        _queue.turns.pop(self, None)
        if self._host_lock is not None:
            self._host_lock.release()
        if _queue.turns:
            with _queue.changed:
                _queue.changed.notify_all()

    def _wait(self) -> None:
        self._weights.internals.is_checked = False
        while True:
            with _queue.changed:
                if _queue.changed.wait_for(self._is_due, _INTERRUPT_SECONDS):
                    return
            with interruptible():
                pass

    def _is_due(self) -> bool:
        turns = list(_queue.turns)
        if {self._thread}.issuperset(map(_thread_of, turns)):  # It may hold thousands.
            return True
        earlier = [each for each in turns[: turns.index(self)] if self._overlaps(each)]
        # A turn inside another must not wait for a thread that is waiting for the outer one.
        if any(each._thread == self._thread for each in earlier):
            return True
        return all(self._is_shared and each._is_shared for each in earlier)

    def _overlaps(self, other: "Turn") -> bool:
        ours, theirs = self._weights, other._weights
        is_same = ours.backend.module is theirs.backend.module
        return is_same or not ours.slots.keys().isdisjoint(theirs.slots.keys())


def _after_fork() -> None:
    """Forget the turns of the threads that the child doesn't have."""
    vars(_queue).update(vars(_Queue()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
