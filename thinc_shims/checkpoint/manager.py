"""A folder of checkpoints that keeps the last few and the best."""

import atexit
import math
import numbers
import os
import re
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

import numpy

from thinc_shims.errors import UNCHANGED, LoadError, ShimError
from thinc_shims.interrupts import guarded
from thinc_shims.storage import container
from thinc_shims.storage.header import DamageError
from thinc_shims.storage.staging import clear_leftovers

from .checkpoint import Checkpoint, PathLike, Restored, Write, checked_frozen, prepare
from .records import KIND

# All that the manager knows is in the names, so that one rename commits it, with no index to lag.
_PREFIX = "checkpoint-"
_NAME = re.compile(
    rf"{_PREFIX}(\d+)(?:-step\d+)?(?:-score(-?(?:inf|\d+(?:\.\d+)?(?:e[+-]\d+)?)))?\.h5"
)


class _File(NamedTuple):
    number: int
    score: float | None
    path: Path


class CheckpointManager:
    """A folder of saves of one `Checkpoint`. Only one manager may write to a folder at a time.

    keep: How many of the last files stay, besides the best. None keeps all.
    mode: Whether the best score is the "max" or the "min".
    background: Whether `save` only copies the state, and a thread writes it.
    frozen: Whether to save the frozen weights that are unchanged, as in `Checkpoint.save`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        directory: PathLike,
        *,
        keep: int | None = 3,
        mode: Literal["max", "min"] = "max",
        background: bool = False,
        frozen: bool = True,
    ) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise ShimError(f"The first argument must be a Checkpoint, not {checkpoint!r}.")
        if keep is not None and not _is_count(keep, 1):
            raise ShimError(f"keep must be a positive integer or None, not {keep!r}.")
        if mode not in ("max", "min"):
            raise ShimError(f"mode must be 'max' or 'min', not {mode!r}.")
        self._frozen = checked_frozen(frozen)
        self.checkpoint = checkpoint
        self.directory = Path(directory).expanduser().absolute()
        self._keep, self._sign = keep, 1 if mode == "max" else -1
        self._thread = ThreadPoolExecutor(1, "thinc-shims-checkpoint") if background else None
        self._damaged: set[Path] = set()
        self._writing: list[Future[None]] = []
        if background:
            atexit.register(_finish, self._writing)  # This shows an error that nobody waited for.

    @property
    def paths(self) -> list[Path]:
        """The files, from the oldest to the latest."""
        self.wait()
        return [file.path for file in self._files()]

    @property
    def latest(self) -> Path | None:
        return next(reversed(self.paths), None)

    @property
    def best(self) -> Path | None:
        """The file with the best score, and the earliest of equals. It is None without scores."""
        self.wait()
        return self._best(self._files())

    def save(self, step: int | None = None, *, score: float | None = None) -> Path:
        """Write a new file, and then remove those that are no longer kept."""
        if step is not None and not _is_count(step, 0):
            raise ShimError(f"step must be an integer from 0 up, not {step!r}.")
        if score is not None and not (hasattr(score, "__float__") and numpy.ndim(score) == 0):
            raise ShimError(f"score must be a number, not {score!r}.")
        self.wait()
        name = f"{_PREFIX}{max((file.number for file in self._all()), default=0) + 1:06d}"
        name += "" if step is None else f"-step{int(step)}"
        name += "" if score is None or math.isnan(score) else f"-score{float(score)!r}"
        path = self.directory / f"{name}.h5"
        write = prepare(self.checkpoint, copy=self._thread is not None, frozen=self._frozen)
        if self._thread is None:
            self._write(write, path)
        else:
            with guarded():  # Nobody would wait for a write that isn't in the list.
                self._writing.append(self._thread.submit(self._write, write, path))
        return path

    def wait(self) -> None:
        """Wait for the write in the background, and raise its error if it had one."""
        _finish(self._writing)

    def restore(self, *, strict: bool = True, fallback: bool = False) -> Restored | None:
        """Restore the latest file, or return None if there is none yet.

        If it is damaged, the error names the last good one. `fallback=True` warns and takes that.
        """
        paths = self.paths
        if not paths:
            return None
        try:
            return self.checkpoint.restore(paths[-1], strict=strict)
        except DamageError as error:
            problem = f"The latest checkpoint, {str(paths[-1])!r}, is damaged"
            good = next(filter(_is_intact, reversed(paths[:-1])), None)
            if good is None:
                raise LoadError(f"{problem}, and no earlier one is intact. {error}") from error
            if not fallback:
                raise LoadError(
                    f"{problem}. The last good one is {str(good)!r}. To go on from that one, pass "
                    f"fallback=True, or remove the files after it. {UNCHANGED}"
                ) from error
        warnings.warn(f"{problem}. Restoring {str(good)!r} instead.", stacklevel=2)
        restored = self.checkpoint.restore(good, strict=strict)
        self._damaged.update(paths[paths.index(good) + 1 :])
        return restored

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, *_error: object) -> None:
        self.wait()

    def _all(self) -> list[_File]:
        names = os.listdir(self.directory) if self.directory.exists() else []
        return sorted(
            (
                _File(
                    int(found[1]), float(found[2]) if found[2] else None, self.directory / found[0]
                )
                for found in filter(None, map(_NAME.fullmatch, names))
            ),
            key=lambda file: (file.number, file.path),
        )

    def _files(self) -> list[_File]:
        return [file for file in self._all() if file.path not in self._damaged]

    def _best(self, files: list[_File]) -> Path | None:
        scores = {file.path: self._sign * file.score for file in files if file.score is not None}
        return max(scores, key=scores.__getitem__, default=None)

    def _write(self, write: Write, path: Path) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        clear_leftovers(path, family=_PREFIX)
        write(path, next((file.path for file in reversed(self._all())), None))
        files = self._files()
        kept = {self._best(files), *(file.path for file in files[-(self._keep or 0) :])}
        for file in self._all():
            if file.path not in kept:
                file.path.unlink(missing_ok=True)


def _finish(writing: list[Future[None]]) -> None:
    if writing:
        writing[0].exception()  # It stays in the list if Ctrl-C ends the wait.
        writing.pop().result()


def _is_count(value: object, least: int) -> bool:
    return (
        isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
    )


def _is_intact(path: Path) -> bool:
    try:
        with container.load(path, KIND):
            return True
    except DamageError:
        return False
