"""All that a training run needs in order to go on, in one file."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from thinc_shims import rng
from thinc_shims.errors import UNCHANGED, LoadError, ShimError, listed
from thinc_shims.framework import passes_through
from thinc_shims.interrupts import guarded, interruptible
from thinc_shims.storage import container

from . import graph
from .plan import RestorePlan
from .records import KIND, Reader

PathLike = str | os.PathLike[str]
Write = Callable[[PathLike, Path | None], None]  # The second is a file whose permissions it gets.


@dataclasses.dataclass(frozen=True)
class Restored:
    """The paths that a restore dealt with."""

    path: str
    matched: tuple[str, ...] = dataclasses.field(repr=False)
    missing: tuple[str, ...]
    """The paths that are here, but not in the file."""
    unused: tuple[str, ...]
    """The paths that are in the file, but not here."""
    deferred: tuple[str, ...]
    """The paths that will be checked and applied when their model is built."""


class Checkpoint:
    """Models, optimizers and other state by name. Each is also an attribute.

    The random state of the process is saved and restored with them.
    """

    def __init__(self, **objects: Any) -> None:
        for name, obj in objects.items():
            setattr(self, name, obj)

    def __setattr__(self, name: str, obj: Any) -> None:
        if hasattr(type(self), name):
            raise ShimError(f"A Checkpoint has {name!r} itself. Give the object another name.")
        # The walk refuses now what couldn't be saved later, and starts to count schedules' steps.
        for _ in graph.parts({name: obj}):
            pass
        vars(self)[name] = obj

    def save(self, path: PathLike) -> None:
        """Write the file. If that fails, any file that was there stays as it was."""
        prepare(self, copy=False)(path, None)

    def restore(self, path: PathLike, *, strict: bool = True) -> Restored:
        """Restore everything, or raise `LoadError` and change nothing.

        With `strict=False`, what only the file or only this checkpoint has is left out.
        """
        path = _expanded(path)
        with guarded():
            state = rng.get_process_state()
            try:
                with interruptible():
                    plan = _plan(vars(self), path, strict)
                    plan.search()
                plan.apply()
            except BaseException:
                rng.set_process_state(state)  # Trying to build a model draws random numbers.
                raise
        for note in plan.notes:
            warnings.warn(note, stacklevel=2)
        found = (plan.matched, plan.missing, plan.unused, plan.deferred)
        return Restored(path, *map(tuple, found))


def prepare(checkpoint: Checkpoint, copy: bool) -> Write:
    """Gather the state, and return the function that writes it.

    With `copy`, training may go on before it is written.
    """
    with guarded():
        writer = graph.save(vars(checkpoint), copy)
    return lambda path, like: container.dump(
        _expanded(path), KIND, writer.meta(), writer.tensors, writer.aliases, like
    )


def _expanded(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ShimError(f"A checkpoint's path must be a string or a Path, not {path!r}.")
    return os.path.expanduser(path)


def _plan(objects: dict[str, Any], path: str, strict: bool) -> RestorePlan:
    with container.load(path, KIND) as opened:
        try:
            plan = graph.plan_restore(objects, Reader(opened), strict)
        except (ShimError, OSError):
            raise
        except Exception as error:
            if passes_through(error):
                raise
            raise LoadError(
                f"Can't restore {path!r}: {type(error).__name__}: {error}. {UNCHANGED}"
            ) from error
    if strict and (plan.missing or plan.unused):
        sides = [("Not in the file", plan.missing), ("Only in the file", plan.unused)]
        differences = " ".join(f"{where}: {listed(paths)}." for where, paths in sides if paths)
        raise LoadError(
            f"{path!r} doesn't fit these objects. {differences} To restore the rest, pass "
            f"strict=False. {UNCHANGED}"
        )
    return plan
