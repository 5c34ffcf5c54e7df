"""Putting off SIGTERM and Ctrl-C until the step is over."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives the list of the signals that have come. A second Ctrl-C interrupts at once."""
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
