"""Putting off Ctrl-C and SIGTERM until a piece of work is over."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def _handling(handler: Callable[[int, Any], None], *numbers: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                # None is a handler that C code installed, as Paddle does.
                before = signal.signal(number, handler) or signal.SIG_DFL
                stack.callback(signal.signal, number, before)
        yield


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends, and raise it then."""
    caught = []
    try:
        with _handling(lambda number, _frame: caught.append(number), signal.SIGINT):
            yield
    finally:
        if caught:
            signal.raise_signal(signal.SIGINT)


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

    with _handling(note, signal.SIGINT, signal.SIGTERM):
        yield caught
