"""What a checkpoint holds of a training run, besides the pipeline and the optimizer."""

import dataclasses
import fnmatch
import json
import re
from pathlib import Path
from typing import Any

from spacy.util import walk_dict

from thinc_shims.checkpoint.checkpoint import Checkpoint
from thinc_shims.errors import UNCHANGED, LoadError, check_version

from .batches import Marks

VERSION = 1

# These settings don't alter the steps that were taken. A change in the data is found by its words.
_FREE = (
    *("paths.*", "corpora.*.path", "system.gpu_allocator", "training.gpu_allocator"),
    *("training.max_steps", "training.max_epochs", "training.patience", "training.logger.*"),
)


@dataclasses.dataclass
class Progress:
    settings: dict[str, str]
    step: int  # The last that was taken.
    scores: list[float]
    losses: dict[str, float]  # Since the last evaluation.
    seconds: int
    performance: str  # That of the pipeline's meta, as JSON.
    added_labels: list[list[str]]
    marks: Marks
    digest: str
    streams: list[Any]  # The random state of each rank after the first.

    def stored(self) -> dict[str, Any]:
        return {"version": VERSION, **vars(self)}

    @classmethod
    def read(cls, path: Path) -> "Progress":
        stored: dict[str, Any] = {}
        Checkpoint(progress=stored).restore(path, strict=False)
        if "version" not in stored:
            raise LoadError(f"{str(path)!r} was not written by thinc-shims train. Move it away.")
        check_version(f"The run in {str(path)!r}", stored.pop("version"), VERSION)
        return cls(**stored)

    def eval_frequency(self) -> int | None:
        """Return the run's `eval_frequency`, or None if it refers to a setting that isn't kept."""
        text = self.settings.get("training.eval_frequency", "")
        if (variable := re.fullmatch(r'"\$\{(.+)\}"', text)) is not None:
            text = self.settings.get(variable[1].replace(":", "."), "")
        return int(text) if text.isdecimal() else None

    def check(self, path: Path, eval_frequency: int) -> None:
        """Refuse a step that no run has reached, before the batches up to it are read."""
        step, evaluations = self.step, len(self.scores)
        if type(step) is not int or step < 0 or step // eval_frequency + 1 != evaluations:
            raise LoadError(
                f"{str(path)!r} claims step {step!r}, but holds the scores of {evaluations} "
                f"evaluations. Move it away. {UNCHANGED}"
            )


def settings(config: Any) -> dict[str, str]:
    """Return the settings on which the run depends, by their dotted names."""
    flat = {".".join(path): json.dumps(value) for path, value in walk_dict(config)}
    return {x: flat[x] for x in flat if not any(fnmatch.fnmatchcase(x, free) for free in _FREE)}
