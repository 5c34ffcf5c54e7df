"""Bringing a run back to where its checkpoint was saved."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from thinc_shims.checkpoint.checkpoint import Checkpoint
from thinc_shims.checkpoint.optimizers import OptimizerTables
from thinc_shims.errors import UNCHANGED, LoadError

from .batches import Batches
from .changes import changes, keep_component_settings, with_frequency
from .progress import Progress

Info = dict[str, Any]
Steps = Iterator[tuple[Any, Info, bool | None]]


class Resumer(NamedTuple):
    """The steps of resuming that refuse a changed config or corpus, unless `allow_changes`."""

    path: Path
    nlp: Any
    say: Any
    allow_changes: bool

    def fit_to_config(self, progress: Progress, now: dict[str, str], frequency: int) -> Progress:
        """Refuse a changed config, or say what has changed and fit the progress to it."""
        found = changes(progress.settings, now, self.nlp.config)
        if found and not self.allow_changes:
            raise LoadError(
                "{} was {} when the checkpoint was saved, but now is {}. Resume with the config "
                "and the overrides that the run had, or add --allow-changes. Nothing was "
                "changed.".format(*found[0])
            )
        progress.check(self.path, old := progress.eval_frequency() or frequency)
        for change in found:
            self.say.warn("{} was {}, and now is {}".format(*change))
        return progress if old == frequency else with_frequency(progress, old, frequency)

    def restore(self, checkpoint: Checkpoint, optimizer: Any, step: int) -> None:
        """Restore `checkpoint`, which holds the pipeline and `optimizer`."""
        if not self.allow_changes:
            checkpoint.progress = {}
            checkpoint.restore(self.path)
            return
        # The checkpoint gives what was learned, and the config gives the settings.
        put_back = keep_component_settings(self.nlp)
        given = self.nlp.config["training"]["optimizer"]
        tables = OptimizerTables(optimizer, "optimizer", given)
        Checkpoint(nlp=self.nlp, optimizer=tables, progress={}).restore(self.path)
        put_back()
        for _ in range(step + 1):
            optimizer.step_schedules()

    def replay(self, steps: Steps, batches: Batches, progress: Progress, quiet: bool) -> Info:
        """Draw the batches of the steps that were taken, without training on them."""
        is_hidden = quiet or not sys.stderr.isatty()
        skipped = itertools.islice(steps, progress.step)
        for _ in tqdm(skipped, "Skipping batches", progress.step, leave=False, disable=is_hidden):
            pass
        info = next(steps, (None, None))[1]
        if info is None:
            raise LoadError(
                f"The run now ends before step {progress.step}, at which the checkpoint was saved. "
                f"Check the training data, max_steps, max_epochs and patience. {UNCHANGED}"
            )
        if batches.digest() != progress.digest:
            change = "The training data, or its order, has changed since the checkpoint was saved"
            if not self.allow_changes:
                raise LoadError(
                    f"{change}. Resume with the same files, and a reader that shuffles only with "
                    "Python's or NumPy's global random state, or add --allow-changes. Nothing was "
                    "changed."
                )
            self.say.warn(change)
        return info
