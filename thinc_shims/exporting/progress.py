"""Telling the user what a long export is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from thinc_shims.errors import printable

INTERVAL = 15.0
"""The seconds between two reports. A shorter export prints nothing."""

_stages: ContextVar[list[str] | None] = ContextVar("export_stages", default=None)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Print the current `stage` to standard error at intervals, until the block ends.

    A thread does it, because one call of a framework's tracer may take minutes.
    """
    stages, done, start = ["trying other sizes of input"], threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(INTERVAL):
            taken = time.monotonic() - start
            print(f"Exporting for {taken:.0f} s: {printable(stages[-1])}", file=sys.stderr)

    token = _stages.set(stages)
    try:
        threading.Thread(target=report, daemon=True).start()
        yield
    finally:
        done.set()
        _stages.reset(token)


def stage(text: str) -> None:
    """Say what the export does from now on."""
    if (stages := _stages.get()) is not None:
        stages.append(text)
