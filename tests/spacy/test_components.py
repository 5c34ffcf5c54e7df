"""Each of spaCy's own components resumes exactly, and a restore replaces its state."""

import catalogue
import pytest
import spacy
from spacy.kb import InMemoryLookupKB
from spacy.lookups import Lookups
from spacy.tokens import DocBin, Span
from spacy.training import Example

import thinc_shims as ts

from . import corpus, runs

pytestmark = pytest.mark.filterwarnings("error::UserWarning:thinc_shims")

SIZES = {"width": 8, "depth": 1, "embed_size": 50, "window_size": 1, "maxout_pieces": 2}
ENCODER = {
    "@architectures": "spacy.HashEmbedCNN.v2",
    "subword_features": False,
    "pretrained_vectors": None,
    **SIZES,
}
LISTENER = {"tok2vec": {"@architectures": "spacy.Tok2VecListener.v1", "width": 8}}
WORDS = {"@architectures": "spacy.TextCatBOW.v3", "length": 64, "ngram_size": 1}
BEAM = {"model": LISTENER, "beam_width": 2}
TRAINED = {
    "tok2vec": {"model": ENCODER},
    **{
        name: {"model": LISTENER}
        for name in [
            "tagger",
            "morphologizer",
            "senter",
            "trainable_lemmatizer",
            "ner",
            "spancat",
            "spancat_singlelabel",
            "span_finder",
        ]
    },
    "parser": {"model": LISTENER, "min_action_freq": 1},
    "beam_parser": {**BEAM, "min_action_freq": 1},
    "beam_ner": BEAM,
    "textcat": {"model": {**WORDS, "exclusive_classes": True, "no_output_layer": False}},
    "textcat_multilabel": {
        "model": {**WORDS, "exclusive_classes": False, "no_output_layer": False}
    },
    "entity_linker": {"model": {"tok2vec": ENCODER}, "entity_vector_length": 2},
}
RULES = ["sentencizer", "attribute_ruler", "lemmatizer", "entity_ruler", "span_ruler"]


@spacy.registry.misc("tests.rules.v1")
def rules(name: str, word: str):
    if name == "entity_linker":

        def load(vocab):
            kb = InMemoryLookupKB(vocab, 2)
            for number, entity in enumerate([*corpus.NAMES, word]):
                kb.add_entity(f"Q{entity}", 1, [number, 1])
            for entity in corpus.NAMES:
                kb.add_alias(entity, [f"Q{entity}", f"Q{word}"], [0.5, 0.5])
            return kb

        return load
    if name == "lemmatizer":
        (lookups := Lookups()).add_table("lemma_lookup", {word: "thing"})
        return lookups
    if name == "attribute_ruler":
        return [{"patterns": [[{"ORTH": word}]], "attrs": {"NORM": "thing"}}]
    return [
        {"label": "THING", "pattern": word, "id": "phrase"},
        {"label": "AGE", "pattern": [{"ORTH": "old"}]},
    ]


def config(word):
    nlp = spacy.blank("xx", config={"nlp": {"tokenizer": {"@tokenizers": "tests.spaces.v1"}}})
    for name in RULES:
        nlp.add_pipe(name)
    for name, settings in TRAINED.items():
        nlp.add_pipe(name, config=settings)
    keys = {"entity_linker": "kb_loader", "lemmatizer": "lookups"}
    found = nlp.config
    found["initialize"]["components"] = {
        name: {keys.get(name, "patterns"): {"@misc": "tests.rules.v1", "name": name, "word": word}}
        for name in [*RULES[1:], "entity_linker"]
    }
    return found


def docs(vocab, rare="rare"):
    for number, doc in enumerate(list(corpus.docs(vocab))[::2]):
        for token in doc:
            token.lemma_, token.pos_ = token.text.rstrip("s"), "NOUN" if token.i else "PROPN"
            token.set_morph("Number=Sing")
        doc[-1].lemma_ = f"{rare}{number}"  # Too rare for a label, so training adds its tree.
        doc.ents = [Span(doc, 0, 1, "PERSON", kb_id=f"Q{doc[0]}")]
        doc.spans["sc"] = [Span(doc, 0, 1, "WHO"), Span(doc, 1, 3, "WHAT")]
        yield doc


@pytest.fixture(autouse=True)
def cached_entry_points(monkeypatch):
    monkeypatch.setattr(catalogue.Registry, "_get_entry_points", runs._entry_points)


def test_a_resumed_run_writes_the_bytes_of_the_unbroken_one(tmp_path):
    DocBin(docs=docs(spacy.blank("xx").vocab)).to_disk(data := tmp_path / "data.spacy")
    settings = config("tea")
    settings["paths"].update(train=str(data), dev=str(data))
    settings["training"].update(max_steps=4, eval_frequency=3)
    settings["training"]["batcher"]["size"] = 12
    settings.to_disk(path := tmp_path / "config.cfg")
    assert runs.train(path, "-o", tmp_path / "whole") == 0
    assert runs.train(path, "-o", tmp_path / "parts", "--training.max_steps", 2) == 0
    assert runs.train(path, "-o", tmp_path / "parts", "--resume") == 0
    whole, parts = (runs.pipelines(tmp_path / name) for name in ("whole", "parts"))
    last = [name for name in {*whole, *parts} if name.startswith("model-last")]
    assert [name for name in last if whole.get(name) != parts.get(name)] == []


def initialized(word):
    nlp = spacy.util.load_model_from_config(config(word), auto_fill=True)
    nlp.initialize(lambda: [Example(nlp.make_doc(x.text), x) for x in docs(nlp.vocab, word)])
    return nlp


def state(nlp):
    """The bytes of each component, and what the rules find."""
    with nlp.select_pipes(enable=RULES):
        doc = nlp("Ada likes old tea rain")
    found = [doc.to_json(), [x.norm_ for x in doc], [x.id_ for x in doc.ents]]
    return {name: each.to_bytes(exclude=["vocab"]) for name, each in nlp.pipeline}, found


def test_restoring_twice_or_in_vain_neither_grows_nor_changes_a_component(tmp_path, monkeypatch):
    saved, live = initialized("tea"), initialized("rain")
    before = state(live)
    ts.Checkpoint(nlp=saved).save(file := tmp_path / "run.h5")
    linker = live.get_pipe("entity_linker")
    with monkeypatch.context() as patch:
        errors = [None, OSError("not today")]

        def from_bytes(*_, **__):
            if error := errors.pop():
                raise error

        patch.setattr(linker, "from_bytes", from_bytes, raising=False)
        with pytest.raises(ts.LoadError, match="not today"):
            ts.Checkpoint(nlp=live).restore(file)
    assert state(live) == before != state(saved)
    for _ in range(2):
        ts.Checkpoint(nlp=live).restore(file)
        assert state(live) == state(saved)
