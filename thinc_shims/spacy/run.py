"""spaCy's training loop, with checkpoints and ranks around it."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import thinc.api
from spacy.schemas import ConfigSchemaTraining
from spacy.training import loop
from spacy.util import registry, resolve_dot_names

from thinc_shims.checkpoint.checkpoint import Checkpoint
from thinc_shims.checkpoint.frozen import UNTRAINED
from thinc_shims.checkpoint.manager import CheckpointManager
from thinc_shims.checkpoint.pipelines import models_of
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import deferred_signals
from thinc_shims.rng import fix_random_seed

from .batches import Batches, Marks, first_marks
from .changes import changes
from .checks import check_dev_corpus, check_settings
from .log_files import LogFile, take_log_files
from .output import Output
from .progress import Progress, settings
from .ranks import Ranks
from .resuming import Info, Resumer, Steps
from .trainee import Trainee


class Run:
    """One run of `thinc-shims train` on this rank, from its start or a checkpoint to its end."""

    def __init__(
        self,
        nlp: Any,
        ranks: Ranks,
        output: Output,
        say: Any,
        args: argparse.Namespace,
        sourced: list[str],
    ) -> None:
        self.nlp, self.ranks, self.output, self.say = nlp, ranks, output, say
        self.args, self.settings = args, settings(nlp.config)
        everyone = ranks.gather(self.settings)
        for rank, other in enumerate(everyone):
            for found in changes(everyone[0], other):
                raise ShimError(
                    "{} is {} on rank 0, but {} on rank {}. Give every rank the same config and "
                    "overrides.".format(*found, rank)
                )
        config = nlp.config.interpolate()
        check_dev_corpus(nlp, config)  # This precedes the seed, since a reader may shuffle.
        if config["training"]["seed"] is not None:
            thinc.api.fix_random_seed(config["training"]["seed"])
        paths = list(take_log_files(config["training"]["logger"], args.resume))
        self._log_files = [LogFile(path) for path in paths if ranks.rank == 0]
        self.T = T = registry.resolve(config["training"], schema=ConfigSchemaTraining)
        check_settings(T)
        self.corpus, dev_corpus = resolve_dot_names(config, [T["train_corpus"], T["dev_corpus"]])
        self.optimizer = T["optimizer"]
        self.trainee = Trainee(nlp, self.optimizer, T["frozen_components"], ranks.group)
        self.checkpoint = Checkpoint(nlp=nlp, optimizer=self.optimizer)
        self.manager, self._frozen = None, not args.no_frozen
        if output.checkpoints is not None:
            self.manager = CheckpointManager(
                self.checkpoint, output.checkpoints, keep=args.keep_checkpoints, frozen=self._frozen
            )
        if args.no_frozen:
            self._leave_out_components(sourced)
        self._evaluate = loop.create_evaluation_callback(nlp, dev_corpus, T["score_weights"])
        self._earlier_seconds = 0
        self._has_output = False  # An earlier run stays until this one has taken a step.

    def _leave_out_components(self, sourced: list[str]) -> None:
        """Have the frozen components that resuming loads again count as frozen weights."""
        frozen = self.T["frozen_components"]
        models = {name: model for name, model in models_of(self.nlp).items() if name in frozen}
        UNTRAINED[self.checkpoint] = [x for name, x in models.items() if name in sourced]
        if others := [name for name in models if name not in sourced]:
            self.say.info(f"Checkpoints hold {others}, which have no source to be loaded from")
        if self.T["seed"] is None:
            self.say.warn(
                "training.seed is null. With --no-frozen, the run can be resumed only if no frozen "
                "weight is drawn at random"
            )

    def train(self) -> int:
        """Train from the start or from the latest checkpoint, and return the exit code."""
        every = self.args.checkpoint_every or self.T["eval_frequency"]
        with self.ranks.shared_file(self._latest() if self.args.resume else None) as path:
            steps = self._start() if path is None else self._resume(path)
        self.batches.share = self.ranks.size == 1
        self.trainee.go_live()
        self._announce()
        log, close_log = self._logger()
        with deferred_signals() as caught:
            try:
                signal = self._train_until_stopped(steps, log, caught, every)
            except Exception as error:
                if self.output.path and self._has_output:
                    self.say.warn(f"Stopped by {error!r}. Saving to {self.output.last}")
                raise
            finally:
                close_log()
                self._write_pipeline(is_best=False)
            if not self._has_output:
                raise ShimError("The training corpus gave no batch. Check its path and its limits.")
            self.output.set_finished(not signal)
            self.ranks.gather(None)  # A launcher kills the other ranks when one ends with a signal.
        if self.output.path and signal:
            self.say.warn("Stopped, and saved a checkpoint. To go on, add --resume to the command")
        elif self.output.path:
            self.say.good("Saved pipeline to output directory", self.output.last)
        return signal and 128 + signal

    # Starting

    def _steps(self, marks: Marks, scores: list[float]) -> Steps:
        """Start spaCy's loop, whose first evaluations give `scores`."""
        T, trainee, known = self.T, self.trainee, iter(scores)

        def evaluate() -> tuple[float, dict[str, Any]]:
            if not trainee.is_live:
                return next(known), {}
            # All ranks evaluate, so none waits into its timeout. They stop by one rank's scores.
            score, details = self._evaluate()
            trainee.note_added_labels()
            return self.ranks.gather(float(score))[0], details

        batches = loop.create_train_batches(self.nlp, self.corpus, T["batcher"], T["max_epochs"])
        self.batches = Batches(batches, marks)
        return loop.train_while_improving(
            trainee,
            trainee,
            self.batches,
            evaluate,
            # The loop takes anything but a float for a schedule.
            dropout=float(T["dropout"]) if isinstance(T["dropout"], int) else T["dropout"],
            accumulate_gradient=T["accumulate_gradient"],
            patience=T["patience"],
            max_steps=T["max_steps"],
            eval_frequency=T["eval_frequency"],
            exclude=T["frozen_components"],
            annotating_components=T["annotating_components"],
            before_update=trainee.before_update(T["before_update"]),
        )

    def _start(self) -> Steps:
        steps = self._steps(self.ranks.gather(first_marks())[0], [])
        self._seed_rank()
        self._rewind_logs(-1, [])
        return steps

    def _rewind_logs(self, step: int, scores: list[float]) -> None:
        for file in list(self._log_files):
            if file.rewind(step, scores):
                self.say.info(f"Saving results to {file.path}")
            else:
                self.say.warn(f"Saving logs is disabled because {file.path} is another run's log")
                self._log_files.remove(file)

    def _seed_rank(self) -> None:
        """Give this rank its own random state.

        Otherwise all ranks would drop the same units.
        """
        if rank := self.ranks.rank:
            mixed = numpy.random.SeedSequence([numpy.random.randint(2**31), rank])
            fix_random_seed(int(mixed.generate_state(1)[0]))

    def _latest(self) -> Path | None:
        if self.manager is None:
            return None
        self.manager.checkpoint = Checkpoint()
        found = self.manager.restore(strict=False, fallback=True)
        self.manager.checkpoint = self.checkpoint
        if found is None:
            self.say.info("There is no checkpoint yet, so training starts from the beginning")
        return None if found is None else Path(found.path)

    def _resume(self, path: Path) -> Steps:
        progress = Progress.read(path)
        scores = progress.scores
        resumer = Resumer(path, self.nlp, self.say, self.args.allow_changes)
        progress = resumer.fit_to_config(progress, self.settings, self.T["eval_frequency"])
        self.say.info(f"Resuming after step {progress.step}")
        steps = self._steps(progress.marks, progress.scores)
        info = resumer.replay(steps, self.batches, progress, quiet=self.ranks.rank > 0)
        for name, label in progress.added_labels:
            self.trainee.add_label(name, label)
        resumer.restore(self.checkpoint, self.optimizer, progress.step)
        self._rewind_logs(progress.step, scores)
        if 0 < self.ranks.rank <= len(progress.streams):
            self.trainee.set_rng_state(progress.streams[self.ranks.rank - 1])
        else:
            self._seed_rank()
        if (size := len(progress.streams) + 1) != self.ranks.size:
            self.say.warn(f"The run had {size} ranks, so from here its dropout and rounding differ")
        info["losses"].update(progress.losses)  # The loop goes on adding to this dict.
        self.nlp.meta["performance"] = json.loads(progress.performance)
        self._earlier_seconds = progress.seconds - info["seconds"]
        self._claim_output()
        # They are an earlier run's, whose replacement a kill has cut short.
        if progress.step == 0 and (earlier := self.output.checkpoints_before(path)):
            self._write_pipeline(is_best=True)
            for each in earlier:
                each.unlink()
        return steps

    def _claim_output(self) -> None:
        self.output.set_finished(False)
        self._has_output = True

    def _announce(self) -> None:
        self.say.info(f"Pipeline: {self.nlp.pipe_names}")
        if names := self.T["frozen_components"]:
            self.say.info(f"Frozen components: {names}")
        if names := self.T["annotating_components"]:
            self.say.info(f"Set annotations on update for: {names}")
        if self.ranks.size > 1:
            self.say.info(f"Each batch is split between {self.ranks.size} ranks")
        self.say.info(f"Initial learn rate: {self.optimizer.learn_rate}")

    def _logger(self) -> tuple[Any, Any]:
        if self.ranks.rank != 0:
            return lambda _: None, lambda: None
        with self.nlp.select_pipes(disable=self.T["frozen_components"]):
            log, close = self.T["logger"](self.nlp, sys.stdout, sys.stderr)

        def log_to_files_too(info: Info | None) -> None:
            log(info)
            if info is None:
                return
            for file in self._log_files:
                with self.nlp.select_pipes(disable=self.T["frozen_components"]):
                    file.add(self.nlp, info)

        return log_to_files_too, close

    # Training

    def _train_until_stopped(self, steps: Steps, log: Any, caught: list[int], every: int) -> int:
        """Train to the end, or until some rank gets a signal, whose number is the result."""
        unsaved = None
        for _, info, is_best in steps:
            signal = self._gather_step(info, max(caught, default=0))
            info["seconds"] += self._earlier_seconds
            is_first = not self._has_output
            if is_best is not None:
                with self.nlp.select_pipes(disable=self.T["frozen_components"]):
                    loop.update_meta(self.T, self.nlp, info)
                if is_first:
                    self._replace_output(info)
                else:
                    self._write_pipeline(is_best)
                if self.output.path:
                    info["output_path"] = str(self.output.last)
            log(None if is_best is None else info)
            unsaved = None if is_first else info
            if unsaved is not None and (signal or info["step"] % every == 0):
                self._save(info, self.manager)
                unsaved = None
            if signal:
                return signal
        if unsaved is not None:
            self._save(unsaved, self.manager)
        return 0

    def _gather_step(self, info: Info, signal: int) -> int:
        """Add up the ranks' losses, and return the signal that any of them has had."""
        reports = self.ranks.gather([signal, self.batches.digest(), self.trainee.take_losses()])
        for rank, (_, digest, losses) in enumerate(reports):
            if digest != reports[0][1]:
                raise ShimError(
                    f"Rank {rank} has read another batch than rank 0. Give every rank all of the "
                    "training data, in one order: each takes its share of every batch."
                )
            for name, loss in losses.items():
                info["losses"][name] = info["losses"].get(name, 0.0) + loss
        return max(report[0] for report in reports)

    def _replace_output(self, info: Info) -> None:
        """Write the pipelines and the checkpoint of the first step, and then drop the old ones."""
        if self.output.checkpoints is None:
            self._save(info, None)
        else:
            keeping_all = CheckpointManager(
                self.checkpoint, self.output.checkpoints, keep=None, frozen=self._frozen
            )
            with self.output.replacing(is_best=True) as write:
                self._write_averaged(write)
                self._save(info, keeping_all)
            for each in keeping_all.paths[:-1]:
                each.unlink()
        self._claim_output()

    def _write_pipeline(self, is_best: bool) -> None:
        if self.output.path and self._has_output:
            with self.output.replacing(is_best) as write:
                self._write_averaged(write)

    def _write_averaged(self, write: Callable[[Any], None]) -> None:
        before_to_disk = loop.create_before_to_disk_callback(self.T["before_to_disk"])
        with self.nlp.use_params(self.optimizer.averages):
            write(before_to_disk(self.nlp))

    def _save(self, info: Info, manager: CheckpointManager | None) -> None:
        self.trainee.note_added_labels()
        rng_states = self.ranks.gather(self.trainee.get_rng_state() if self.ranks.rank else None)
        if manager is not None:
            self.checkpoint.progress = Progress(
                settings=self.settings,
                step=info["step"],
                scores=[score for score, _ in info["checkpoints"]],
                losses={name: float(loss) for name, loss in info["losses"].items()},
                seconds=info["seconds"],
                performance=json.dumps(self.nlp.meta["performance"], default=float),
                added_labels=self.trainee.added_labels,
                marks=self.batches.marks(),
                digest=self.batches.digest(),
                streams=rng_states[1:],
            ).stored()
            manager.save(info["step"])
