"""Holding back Ctrl-C while state is half changed.

An operation that changes a model, even for a moment, runs inside `guarded`. Ctrl-C then waits for
the end of the operation, or for an `interruptible` part of it, such as the model's own forward
pass. From there it unwinds like any other error, through cleanup that is guarded again.

Python runs signal handlers only in the main thread, so in any other these blocks do nothing.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from .private_api import PrivateName

PATIENCE = 5.0
"""The seconds after which another Ctrl-C ends even a guarded block, which may be hanging."""

# The public functions convert to enums, which takes nine tenths of their time.
_SIGNAL = PrivateName("_signal", "signal", "each training step takes some microseconds longer")
_GETSIGNAL = PrivateName("_signal", "getsignal", _SIGNAL.cost)
_set_handler = _SIGNAL.get() or signal.signal
_get_handler = _GETSIGNAL.get() or signal.getsignal


class _State:
    def __init__(self) -> None:
        self.main_thread = threading.main_thread().ident
        self.handler: Any = None  # The program's own, while ours stands in for it.
        self.is_open = False  # Whether Ctrl-C may come out now.
        self.is_strict = False  # Whether `interruptible` is ignored.
        self.held_since: float | None = None


_state = _State()


def _on_interrupt(_number: int, frame: Any) -> None:
    now = time.monotonic()
    if _state.held_since is None:
        _state.held_since = now
    if _state.handler is not None and (_state.is_open or now - _state.held_since > PATIENCE):
        _deliver(frame)


def _deliver(frame: Any = None) -> None:
    # If the handler raises, the cleanup on the way out is guarded.
    was_open, _state.is_open, _state.held_since = _state.is_open, False, None
    _state.handler(signal.SIGINT, frame)
    _state.is_open = was_open


class _Block:
    """A class and not a generator, because each training step enters several."""

    __slots__ = ("_outer",)

    _opens: ClassVar[bool] = False
    _is_strict: ClassVar[bool] = False

    def __enter__(self) -> None:
        state = _state
        # The state to go back to, which is empty for the outermost block.
        self._outer: tuple[bool, ...] | None = None
        if threading.get_ident() != state.main_thread:
            return
        if state.handler is not None:
            self._outer = state.is_open, state.is_strict
            state.is_open = self._opens and not state.is_strict
            state.is_strict = state.is_strict or self._is_strict
            if state.is_open and state.held_since is not None:
                _deliver()
        elif not self._opens and callable(_get_handler(signal.SIGINT)):
            state.held_since = None
            try:
                state.handler = _set_handler(signal.SIGINT, _on_interrupt)
            except ValueError:  # This is a subinterpreter, which gets no signals.
                return
            self._outer, state.is_strict = (), self._is_strict

    def __exit__(self, _kind: Any, _error: Any, _traceback: Any) -> None:
        state = _state
        if self._outer:
            state.is_strict = self._outer[1]
            state.is_open = self._outer[0]
            if state.is_open and state.held_since is not None:
                _deliver()
        elif self._outer is not None:
            handler, state.handler, state.is_strict = state.handler, None, False
            if (found := _set_handler(signal.SIGINT, handler)) is not _on_interrupt:
                _set_handler(signal.SIGINT, found)  # The block has installed one of its own.
            if state.held_since is not None:
                handler(signal.SIGINT, None)


class guarded(_Block):
    """Holds back Ctrl-C until the block ends, except in its `interruptible` parts."""

    __slots__ = ()


class uninterrupted(_Block):
    """Holds back Ctrl-C until the block ends. It is for changes that can't be undone."""

    __slots__ = ()
    _is_strict = True


class interruptible(_Block):
    """Lets Ctrl-C out of a part of a `guarded` block that may take long, and may fail."""

    __slots__ = ()
    _opens = True


def _after_fork() -> None:
    """Forget the blocks of a main thread that the child doesn't have."""
    if threading.get_ident() != _state.main_thread:
        handler = _state.handler
        vars(_state).update(vars(_State()), main_thread=threading.get_ident())
        if handler is not None:
            _set_handler(signal.SIGINT, handler)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, for the caller to act on.

    A second Ctrl-C interrupts at once.
    """
    caught: list[int] = []

    def note(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler that C code installed, as Paddle does.
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield caught
