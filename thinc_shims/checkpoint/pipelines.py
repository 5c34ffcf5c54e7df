"""A spaCy `Language`, which is known here only by its methods."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from thinc.model import Model

from thinc_shims.arrays import module_of, on

from .plan import Child, Part, RestorePlan, refusal
from .records import Record, Writer, label

# The model and the vocabulary are stored by themselves.
_APART = ["model", "vocab"]


def is_language(obj: Any) -> bool:
    module = sys.modules.get("spacy.language")
    return module is not None and isinstance(obj, module.Language)


class Pipeline(Part):
    type = "pipeline"

    def children(self) -> Iterator[Child]:
        nlp = self.obj
        yield Child("vocab", Vocab(nlp.vocab, f"{self.path}/vocab"))
        # Other tokenizers hold nothing, or a segmenter that is stored as a pickle.
        if type(nlp.tokenizer).__module__ == "spacy.tokenizer":
            yield Child("tokenizer", Component(nlp.tokenizer, f"{self.path}/tokenizer"))
        for name, component in nlp.components:
            name = f"components/{label(name)}"
            if hasattr(component, "to_bytes") or _model(component) is not None:
                yield Child(name, Component(component, f"{self.path}/{name}"))

    def own_names(self) -> list[str]:
        return []


def _model(component: Any) -> Model | None:
    model = getattr(component, "model", None)
    return model if isinstance(model, Model) else None


def models_of(nlp: Any) -> dict[str, Model]:
    """Return the Thinc model of each component that has one."""
    return {name: x for name, component in nlp.components if (x := _model(component)) is not None}


def _is_stock(component: Any, name: str) -> bool:
    return isinstance(component, getattr(sys.modules.get("spacy.pipeline"), name, ()))


class Component(Part):
    """A component's labels, settings and rules, as it writes them itself."""

    type = "component"

    def children(self) -> Iterator[Child]:
        if (model := _model(self.obj)) is not None:
            yield Child("model", model)

    def _excluded(self) -> list[str]:
        return _APART if _model(self.obj) is not None else ["vocab"]

    def _state(self) -> bytes | None:
        component = self.obj
        return (
            component.to_bytes(exclude=self._excluded()) if hasattr(component, "to_bytes") else None
        )

    def _load(self, state: bytes) -> None:
        """Replace the component's state, to which its own `from_bytes` may only add."""
        component = self.obj
        if _is_stock(component, "EditTreeLemmatizer"):
            component.trees = type(component.trees)(component.vocab.strings)
        elif _is_stock(component, "AttributeRuler"):
            component.clear()
        elif _is_stock(component, "Lemmatizer"):
            component.cache.clear()
        separator = getattr(component, "ent_id_sep", None)
        component.from_bytes(state, exclude=self._excluded())
        if _is_stock(component, "EntityRuler"):
            # It adds the patterns before it reads its settings, and then drops the phrases.
            if component.ent_id_sep != separator:
                component.from_bytes(state, exclude=self._excluded())
            patterns = component.patterns
            component.clear()
            component.add_patterns(patterns)

    def save(self, writer: Writer) -> Record:
        return {"class": type(self.obj).__name__, "state": writer.value(self.path, self._state())}

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        component, cfg = self.obj, getattr(self.obj, "cfg", None)
        new, old, old_cfg = plan.saved.value(record["state"]), self._state(), copy.copy(cfg)

        def assign(state: bytes) -> None:
            self._load(state)
            if state is old and isinstance(cfg, dict):  # Loading only adds to it.
                cfg.clear()
                cfg.update(old_cfg or {})
            if hasattr(component, "tree2label"):  # The lemmatizer fills it only in `initialize`.
                component.tree2label = {tree: i for i, tree in enumerate(component.labels)}

        if record["class"] != type(component).__name__:
            raise refusal(
                self.path,
                f"it was saved from a {record['class']}, but here is a {type(component).__name__}",
            )
        if new != old and is_language(getattr(component, "nlp", None)):
            plan.change(assign, new)  # A ruler runs the components before it on its patterns.
        elif new != old:
            plan.attempt(self.path, assign, new, old)
        plan.matched.append(self.path)


class Vocab(Part):
    type = "vocab"

    def _tables(self) -> bytes:
        return self.obj.to_bytes(exclude=["strings", "vectors"])

    def _index(self) -> bytes:
        vectors = self.obj.vectors
        is_apart = hasattr(vectors, "key2row")
        return vectors.to_bytes(exclude=["strings", "vectors"] if is_apart else ["strings"])

    def save(self, writer: Writer) -> Record:
        vocab = self.obj
        has_table = hasattr(vocab.vectors, "key2row")
        state = {
            "strings": vocab.strings.to_bytes(),
            "lookups": self._tables(),
            "index": self._index(),
            "vectors": vocab.vectors.data if has_table else None,
        }
        return {"state": writer.value(self.path, state)}

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        vocab, state = self.obj, plan.saved.value(record["state"])
        vectors = vocab.vectors

        def set_lookups(data: bytes) -> None:
            vocab.from_bytes(data, exclude=["strings", "vectors"])

        def set_vectors(pair: tuple[Any, bytes]) -> None:
            table, index = pair
            if table is not None:
                vectors.data = on(module_of(vectors.data), table)
                vectors.key2row.clear()
            vectors.from_bytes(index, exclude=["strings"])

        if state["lookups"] != (old := self._tables()):
            plan.attempt(self.path, set_lookups, state["lookups"], old)
        own = vectors.data if hasattr(vectors, "key2row") else None
        plan.attempt(
            self.path, set_vectors, (state["vectors"], state["index"]), (own, self._index())
        )
        strings = type(vocab.strings)().from_bytes(state["strings"])
        plan.change(lambda: [vocab.strings.add(each) for each in strings])
        plan.matched.append(self.path)
