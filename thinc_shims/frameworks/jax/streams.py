"""Keeping alive the memory that JAX and CuPy share on a GPU, so that the host seldom waits.

DLPack orders the making of an array before its use on the other stream. But each library hands
memory out again as soon as it is freed, while the other may still be reading it.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

from thinc_shims import devices


class _Hold:
    """Some arrays, which are let go with this object, once the GPU has finished its work."""

    def __init__(self, gpu_id: int) -> None:
        self.arrays: list[Any] = []
        self.is_complete = False
        self.release = weakref.finalize(self, _release, gpu_id, self.arrays)
        self.release.atexit = False


def _release(gpu_id: int, arrays: list[Any]) -> None:
    devices.synchronize(gpu_id)
    arrays.clear()


class SharedMemory(threading.local):
    """The arrays that one model has used in one thread, since the host last waited."""

    _hold: _Hold | None = None

    def begin_pass(self, gpu_id: int, arrays: Iterable[Any], is_last: bool) -> None:
        """Hold a pass's arguments. `is_last` is false if a backward pass is to follow."""
        if self._hold and self._hold.is_complete:
            self.release()
        self.hold(gpu_id, arrays).is_complete = is_last

    def hold(self, gpu_id: int, arrays: Iterable[Any]) -> _Hold:
        if self._hold is None or not self._hold.release.alive:
            self._hold = _Hold(gpu_id)
        self._hold.arrays += arrays
        return self._hold

    def release_with(self, pullback: Any) -> None:
        """Let go of a forward pass's arrays if its pullback is dropped without being called."""
        if (hold := self._hold) is not None:
            weakref.finalize(pullback, lambda: hold.is_complete or hold.release()).atexit = False

    def release(self) -> bool:
        """Wait for the GPU and let go of the arrays. Return False if there were none."""
        hold, self._hold = self._hold, None
        if hold is None or not hold.release.alive:
            return False
        hold.release()
        return True
