"""Telling which call of a hosted model `tf.recompute_grad` is repeating.

It restores no random state that could tell, so the calls of each segment are numbered in order.
"""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from thinc_shims.interrupts import guarded

from . import _compat

_numbers = itertools.count()
_lock = threading.Lock()


class _Segment:
    """One call of a function that `tf.recompute_grad` has wrapped."""

    def __init__(self, mark: Any) -> None:
        self._mark = mark
        self.calls: list[Callable[[], Any]] = []  # Each gives the number of a hosted call.
        self.repeats = itertools.count()

    def is_alive(self) -> bool:
        # The mark can't be weakly referenced. The two are our attribute and this argument.
        return sys.getrefcount(self._mark) > 2


_segments: WeakKeyDictionary[Any, dict[int, _Segment]] = WeakKeyDictionary()


def call_number(guest: Any) -> Any:
    """Return an integer or a tensor that a call shares with its repeats, or None if it has none."""
    found = _compat.recomputed_segments()
    if not found:
        return None
    with guarded(), _lock:
        known = _segments[guest] = {
            key: segment for key, segment in _segments.get(guest, {}).items() if segment.is_alive()
        }
        segments = [known.setdefault(id(mark), _Segment(mark)) for mark, _ in found]
    if found[-1][1]:
        repeated = segments.pop()
        if not repeated.calls:
            return None
        number = repeated.calls[next(repeated.repeats) % len(repeated.calls)]()
    elif tf.executing_eagerly():
        number = next(_numbers)
    else:
        number = tf.py_function(lambda: next(_numbers), [], tf.int64)
    for segment in segments:
        # A tensor would keep its graph alive, and that the guest.
        segment.calls.append(weakref.ref(number) if tf.is_tensor(number) else lambda: number)
    return number
