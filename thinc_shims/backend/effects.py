"""Running a model, and undoing what the run did to its variables."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from thinc_shims.arrays import Array, aligned_copy, is_float, module_of, on

from .contract import Backend, Kind, Variable

# A snapshot is keyed by path, because a model may put a new tensor in a buffer's place.
Snapshot = dict[str, Array]

# A selector says whether to keep a variable, from its backend, its handle and its kind.
Selector = Callable[[Backend, Any, Kind], bool]

# Statistics are small. Larger buffers are tables and masks, too costly to copy for every batch.
_MAX_STATISTIC = 65536


def is_statistic(backend: Backend, handle: Any, kind: Kind) -> bool:
    """Select the small buffers, which a training pass may update."""
    return kind == "buffer" and backend.read(handle).size <= _MAX_STATISTIC


def is_state(_backend: Backend, _handle: Any, kind: Kind) -> bool:
    """Select the buffers and the random state."""
    return kind in ("buffer", "rng")


def snapshot(backend: Backend, select: Selector) -> Snapshot:
    """Copy the selected variables, each under its first path."""
    first: dict[int, Variable] = {}
    for variable in backend.variables():
        first.setdefault(id(variable[1]), variable)
    return {
        path: backend.read(handle).copy()
        for path, handle, kind in first.values()
        if select(backend, handle, kind)
    }


def restore(backend: Backend, saved: Snapshot) -> list[str]:
    """Put back the variables that changed, and name them."""
    handles = {path: handle for path, handle, _ in backend.variables()} if saved else {}
    restored = []
    for path in filter(handles.__contains__, saved):
        now, before = backend.read(handles[path]), saved[path]
        xp, has_floats = module_of(now), is_float(now.dtype)
        if not xp.array_equal(now, on(xp, before), equal_nan=has_floats):
            backend.write(handles[path], aligned_copy(before))
            restored.append(path)
    return restored


def restore_if_spoiled(backend: Backend, saved: Snapshot) -> list[str]:
    """Put back all the variables if any has become non-finite, and name those that had.

    A running mean belongs with its count of batches, which stays finite.
    """
    spoiled = [
        path
        for path, handle, _ in backend.variables()
        if path in saved
        and is_float(saved[path].dtype)
        and _became_non_finite(backend.read(handle), saved[path])
    ]
    if spoiled:
        restore(backend, saved)
    return spoiled


@contextlib.contextmanager
def undone(backend: Backend, select: Selector = is_statistic) -> Iterator[list[str]]:
    """Undo what the block does to the selected variables.

    When the block has ended, the list that this yields has the paths of those that had changed.
    """
    saved = snapshot(backend, select)
    changed: list[str] = []
    try:
        yield changed
    finally:
        changed += restore(backend, saved)


def _became_non_finite(now: Array, before: Array) -> bool:
    # Some buffers start at infinity, such as an observed minimum.
    return not module_of(now).isfinite(now).all() and module_of(before).isfinite(before).all()
