"""What spaCy's training loop is given in place of the pipeline.

The loop keeps its count of steps, its scores and its schedules in local variables. So a run is
resumed by taking it through the steps that were done, with a pipeline that doesn't train.
"""

from collections.abc import Callable
from typing import Any

from spacy.pipeline import EntityRecognizer
from thinc.model import Model

from thinc_shims import rng
from thinc_shims.checkpoint.optimizers import STATE_TABLES
from thinc_shims.distributed.replicas import Replicas
from thinc_shims.errors import ShimError
from thinc_shims.shims import resuming
from thinc_shims.tree import WrappedModel, wrapped_models


class Trainee:
    is_trainable = True

    def __init__(self, nlp: Any, optimizer: Any, frozen: list[str], group: Any) -> None:
        self.nlp, self.optimizer, self.group = nlp, optimizer, group
        self.components = {
            name: component
            for name, component in nlp.pipeline
            if name not in frozen
            and getattr(component, "is_trainable", False)
            and component.model not in (True, False, None)
        }
        self.models = {
            f"{name}/": component.model
            for name, component in self.components.items()
            if isinstance(component.model, Model)
        }
        self.use_params = nlp.use_params
        # To the loop this is the pipeline, its one component, and the optimizer.
        self.pipeline, self.model = [(None, self)], self
        self.is_live = False
        self.added_labels: list[list[str]] = []
        self._labels = {name: set(each.labels) for name, each in self._recognizers().items()}
        self._layers = self._recognizer_layers()
        self._losses: dict[str, float] = {}
        self._replicas: Replicas | None = None

    def go_live(self) -> None:
        self.is_live = True
        if self.group is not None:
            for name in (x for x in self.components if f"{x}/" not in self.models):
                raise ShimError(f"Component {name!r} has no Thinc model. Train it in one process.")
            # Gradients are summed, because that is how spaCy joins a batch's parts in one process.
            self._replicas = Replicas(self.group, self.models, scale=1.0)
            self._replicas.start()

    def update(self, examples: list[Any], *, losses: dict[str, float], **options: Any) -> None:
        if not self.is_live:
            return
        self._add_new_labels(examples)
        if self.group is not None:
            # They come sorted by length, so the ranks get about equally many words.
            examples, losses = examples[self.group.rank :: self.group.size], self._losses
        self.nlp.update(examples, losses=losses, **options)

    def finish_update(self, _optimizer: Any) -> None:
        if self._replicas is not None:
            self._replicas.step()
            self._share_seen_classes()
        for component in self.components.values() if self.is_live else ():
            component.finish_update(self.optimizer)

    @property
    def averages(self) -> Any:
        return self.optimizer.averages

    def step_schedules(self) -> None:
        if self.is_live:
            self.optimizer.step_schedules()

    def before_update(self, callback: Callable | None) -> Callable | None:
        return None if callback is None else lambda _, position: callback(self.nlp, position)

    def take_losses(self) -> dict[str, float]:
        """Return this rank's losses since the last call."""
        losses, self._losses = self._losses, {}
        return {name: float(loss) for name, loss in losses.items()}

    def _wrapped(self) -> list[WrappedModel]:
        return [each for model in self.models.values() for each in wrapped_models(model)]

    def get_rng_state(self) -> rng.State:
        """Return this rank's random state: that of the process, and of each wrapped model."""
        return {
            "process": rng.get_process_state(),
            "shims": [resuming.get_rng_state(each.shim) for each in self._wrapped()],
        }

    def set_rng_state(self, state: rng.State) -> None:
        pairs = list(zip(self._wrapped(), state["shims"], strict=True))
        for (_, node, shim), own in pairs:
            rng.set_model_state(shim.weights.internals, own, node.attrs.get("dropout_rate"))
        rng.set_process_state(state["process"])
        for (_, _, shim), own in pairs:
            resuming.mark_seeded(shim, own)

    def _recognizers(self) -> dict[str, Any]:
        return {name: x for name, x in self.nlp.pipeline if isinstance(x, EntityRecognizer)}

    def _recognizer_layers(self) -> set[int]:
        return {node.id for each in self._recognizers().values() for node in each.model.walk()}

    def add_label(self, name: str, label: str) -> None:
        self.nlp.get_pipe(name).add_label(label)
        self.note_added_labels()

    def note_added_labels(self) -> None:
        """List the labels that entity recognizers have gained, which a resumed run must add.

        One also gains those that earlier components set while it predicts.
        """
        for name, component in self._recognizers().items():
            added = sorted(set(component.labels) - self._labels[name])
            self.added_labels += [[name, label] for label in added]
            self._labels[name].update(added)
        # A new output layer takes the old one's place, whose state no checkpoint could hold.
        before, self._layers = self._layers, self._recognizer_layers()
        gone = before - self._layers
        for table in STATE_TABLES if gone else ():
            entries = getattr(self.optimizer, table, None) or {}
            for key in [key for key in entries if key[0] in gone]:
                del entries[key]

    def _add_new_labels(self, examples: list[Any]) -> None:
        # An entity recognizer grows when it meets a new label. Left to itself, it would do so on
        # one rank only, and in the order of a set, which differs between processes.
        docs = [doc for example in examples for doc in (example.predicted, example.reference)]
        for name, component in self.components.items():
            if isinstance(component, EntityRecognizer):
                labels = set().union(*map(component.moves.get_doc_labels, docs))
                for label in sorted(labels.difference(component.labels)):
                    self.add_label(name, label)

    def _share_seen_classes(self) -> None:
        """Tell each rank's parser of the classes that any rank has seen.

        A parser rules a new class out until it has had an example of it.
        """
        for model in self.models.values():
            if (unseen := model.attrs.get("unseen_classes")) is not None:
                unseen.intersection_update(*self.group.gather_json(sorted(unseen)))
