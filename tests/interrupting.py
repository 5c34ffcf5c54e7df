"""Sending a real SIGINT at a chosen line of an operation."""

import copyreg
import itertools
import linecache
import re
import signal
import sys
from pathlib import Path

import thinc_shims
from thinc_shims import interrupts

PACKAGE = Path(thinc_shims.__file__).parent
_BARE_LOCK = re.compile(r" *with [\w.]*lock\b")


def _traced(action, on_line):
    def trace(frame, event, _argument):
        # `copyreg` has a bare `except`, which loses a Ctrl-C in any program that pickles.
        if event == "line" and frame.f_globals is not vars(copyreg):
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)


def lines_of(action):
    """Run `action`, and list the lines of Python that it ran, in any library.

    None may take one of our locks where Ctrl-C can come out, which could leave the lock held.
    """
    lines, exposed = [], set()

    def on_line(line):
        lines.append(line)
        if interrupts._state.handler is None or interrupts._state.is_open:
            exposed.add(line)

    _traced(action, on_line)
    ours = [line for line in exposed if line[0].startswith(str(PACKAGE))]
    bare = [line for line in ours if _BARE_LOCK.match(linecache.getline(*line))]
    assert not bare, bare
    return lines


def first_runs(lines, folder=PACKAGE):
    """The positions at which each line of the code in `folder` runs for the first time."""
    firsts = {line: index for index, line in reversed(list(enumerate(lines)))}
    return sorted(index for (path, _), index in firsts.items() if path.startswith(str(folder)))


def interrupt(action, position):
    """Run `action` with Ctrl-C at a line. Give that line, or None if the action was shorter."""
    counter, reached = itertools.count(), []

    def on_line(line):
        if next(counter) == position:
            reached.append(line)
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    # Python itself drops an error in a finalizer, or in the callback of a weak reference.
    dropped = []
    hook, sys.unraisablehook = sys.unraisablehook, lambda each: dropped.append(each.exc_type)
    try:
        _traced(action, on_line)
    except KeyboardInterrupt:
        pass
    else:
        assert not reached or KeyboardInterrupt in dropped, f"Ctrl-C at {reached[0]} was lost"
    finally:
        sys.unraisablehook = hook
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler, reached
    return reached[0] if reached else None
