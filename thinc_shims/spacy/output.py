"""The output folder of a training run."""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
from spacy.training.loop import DIR_MODEL_BEST, DIR_MODEL_LAST

from thinc_shims.checkpoint.checkpoint import Checkpoint
from thinc_shims.checkpoint.manager import CheckpointManager
from thinc_shims.errors import UNCHANGED, ShimError
from thinc_shims.interrupts import guarded, interruptible
from thinc_shims.storage.io import atomic_folder
from thinc_shims.storage.staging import clear_leftovers, remove

_LOCK = ".thinc-shims.lock"


class Output:
    """The output folder. With no path, as on every rank but the first, nothing is written."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.checkpoints = path and path / "checkpoints"
        self.last = path and path / DIR_MODEL_LAST
        self._finished = path and path / "checkpoints" / "finished"

    @contextlib.contextmanager
    def opened(self, resume: bool, say: Any) -> Iterator[None]:
        """Make the folder, and keep other runs out of it."""
        if self.path is None:
            say.info("No output directory provided")
            yield
            return
        if not self.path.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            say.good(f"Created output directory: {self.path}")
        with _locked(self.path):
            for name in (DIR_MODEL_LAST, DIR_MODEL_BEST):
                clear_leftovers(self.path / name)
            self._check(resume)
            say.info(f"Saving to output directory: {self.path}")
            yield

    def _check(self, resume: bool) -> None:
        """Refuse to start over a run that the user may still want."""
        assert self.checkpoints and self.last and self._finished
        if not resume and self._saved() and not self._finished.exists():
            raise ShimError(
                f"{str(self.path)!r} holds a run that hasn't finished. Pass --resume to go on with "
                f"it, or remove {str(self.checkpoints)!r} to start again."
            )
        if resume and self.last.exists() and not self._saved():
            raise ShimError(
                f"{str(self.path)!r} holds a pipeline, but no checkpoints to resume from. "
                "Leave out --resume to replace it, or name another folder."
            )

    def _saved(self) -> list[Path]:
        return CheckpointManager(Checkpoint(), self.checkpoints).paths if self.checkpoints else []

    def checkpoints_before(self, path: Path) -> list[Path]:
        return list(itertools.takewhile(lambda each: each.name != path.name, self._saved()))

    def set_finished(self, is_finished: bool) -> None:
        if self._finished is not None:
            self._finished.parent.mkdir(exist_ok=True)
            if is_finished:
                self._finished.touch()
            else:
                self._finished.unlink(missing_ok=True)

    @contextlib.contextmanager
    def replacing(self, is_best: bool) -> Iterator[Callable[[Any], None]]:
        """Yield a function that writes the pipeline. The old ones stay until the block ends."""
        assert self.path
        with guarded(), contextlib.ExitStack() as stack:
            names = [DIR_MODEL_LAST, DIR_MODEL_BEST] if is_best else [DIR_MODEL_LAST]
            folders = [stack.enter_context(atomic_folder(self.path / name)) for name in names]

            def write(nlp: Any) -> None:
                with interruptible():
                    nlp.to_disk(folders[0])
                    for path in folders[0].iterdir() if is_best else ():
                        copy: Any = shutil.copytree if path.is_dir() else shutil.copy
                        copy(path, folders[1] / path.name)

            yield write


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock that the system drops if the process is killed."""
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ShimError(
            f"{str(folder)!r} is in use by another thinc-shims train. Wait for that run to end, "
            f"stop it, or name another folder. {UNCHANGED}"
        ) from None
    try:
        yield
    finally:
        remove(folder / _LOCK)  # After the release, it might be that of another run.
        lock.release()
