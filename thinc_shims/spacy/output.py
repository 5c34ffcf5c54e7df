"""The output folder of a training run."""

import shutil
from pathlib import Path
from typing import Any

from spacy.training.loop import DIR_MODEL_BEST, DIR_MODEL_LAST, clean_output_dir

from thinc_shims.checkpoint.checkpoint import Checkpoint
from thinc_shims.checkpoint.manager import CheckpointManager
from thinc_shims.errors import ShimError
from thinc_shims.storage.io import atomic_folder, leftovers


class Output:
    """The output folder. With no path, as on every rank but the first, nothing is written."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.checkpoints = path and path / "checkpoints"
        self.last = path and path / DIR_MODEL_LAST
        self._finished = path and path / "checkpoints" / "finished"

    def open(self, resume: bool, say: Any) -> None:
        """Make the folder. Refuse to start over a run that the user may still want."""
        if self.path is None:
            say.info("No output directory provided")
            return
        assert self.checkpoints and self.last and self._finished
        if not resume and self._saved() and not self._finished.exists():
            raise ShimError(
                f"{str(self.path)!r} holds a run that hasn't finished. Pass --resume to go on with "
                f"it, or remove {str(self.checkpoints)!r} to start again."
            )
        if resume and self.last.exists() and not self.checkpoints.exists():
            raise ShimError(
                f"{str(self.path)!r} holds a pipeline, but no checkpoints to resume from. "
                "Leave out --resume to replace it, or name another folder."
            )
        if not self.path.exists():
            self.path.mkdir(parents=True)
            say.good(f"Created output directory: {self.path}")
        say.info(f"Saving to output directory: {self.path}")

    def _saved(self) -> list[Path]:
        return CheckpointManager(Checkpoint(), self.checkpoints).paths if self.checkpoints else []

    def clear(self) -> None:
        for path in self._saved():
            path.unlink()
        clean_output_dir(self.path)

    def set_finished(self, is_finished: bool) -> None:
        if self._finished is not None:
            self._finished.parent.mkdir(exist_ok=True)
            if is_finished:
                self._finished.touch()
            else:
                self._finished.unlink(missing_ok=True)

    def write(self, nlp: Any, is_best: bool) -> None:
        assert self.path and self.last
        with atomic_folder(self.last) as folder:
            nlp.to_disk(folder)
        if is_best:
            with atomic_folder(self.path / DIR_MODEL_BEST) as folder:
                shutil.copytree(self.last, folder, dirs_exist_ok=True)
        for leftover in leftovers(self.path, DIR_MODEL_LAST):
            shutil.rmtree(leftover)
        for leftover in leftovers(self.path, DIR_MODEL_BEST) if is_best else ():
            shutil.rmtree(leftover)
