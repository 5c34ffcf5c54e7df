"""A spaCy pipeline in a checkpoint."""

from unittest import mock

import numpy
import pytest
import spacy
from spacy.training import Example

import thinc_shims as ts

SIZES = {"width": 8, "depth": 1, "embed_size": 50, "window_size": 1, "maxout_pieces": 2}
ENCODER = {"@architectures": "spacy.HashEmbedCNN.v2", "subword_features": False, **SIZES}
LISTENER = {"tok2vec": {"@architectures": "spacy.Tok2VecListener.v1", "width": 8}}
TRAINED = ("tagger", "parser", "trainable_lemmatizer")
LABELS = {"tags": ["A", "B", "C"], "heads": [1, 1, 1], "deps": ["s", "ROOT", "o"]}


def pipeline(seed, is_initialized):
    ts.fix_random_seed(seed)
    nlp = spacy.blank("xx")
    nlp.add_pipe("tok2vec", config={"model": {**ENCODER, "pretrained_vectors": None}})
    for name in TRAINED:
        nlp.add_pipe(name, config={"model": LISTENER})
    ruler = nlp.add_pipe("entity_ruler")
    examples = [
        Example.from_dict(nlp.make_doc(text), {**LABELS, "lemmas": ["he", "see", "it"]})
        for text in ["Al saw Rome", "Bo likes Oslo"] * 20
    ]
    optimizer = nlp.initialize(lambda: examples) if is_initialized else nlp.create_optimizer()
    if is_initialized:
        ruler.add_patterns([{"label": f"CITY{seed}", "pattern": "Rome"}])
        nlp.vocab.set_vector("Rome", numpy.full(3, seed + 1, "f"))
    return ts.Checkpoint(nlp=nlp, optimizer=optimizer), examples[:4]


def losses(run, examples):
    return [run.nlp.update(examples, sgd=run.optimizer, drop=0.2) for _ in range(3)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    file = tmp_path_factory.mktemp("nlp") / "run.h5"
    run, examples = pipeline(0, True)
    losses(run, examples)
    run.nlp.vocab.strings.add("seen later")
    run.save(file)
    return file, losses(run, examples)


@pytest.mark.parametrize("is_initialized", [True, False])
def test_a_pipeline_resumes_with_its_labels_rules_and_vocabulary(saved, is_initialized):
    run, examples = pipeline(1, is_initialized)
    run.restore(saved[0])
    assert losses(run, examples) == saved[1]
    assert run.nlp.get_pipe("tagger").labels == ("A", "B", "C")
    assert [x["label"] for x in run.nlp.get_pipe("entity_ruler").patterns] == ["CITY0"]
    assert run.nlp.vocab.get_vector("Rome").tolist() == [1, 1, 1]
    assert "seen later" in run.nlp.vocab.strings


def test_a_component_too_many_leaves_the_others_as_they_were(saved):
    run, _ = pipeline(1, False)
    run.nlp.add_pipe("sentencizer")
    with pytest.raises(ts.LoadError, match="Not in the file: 'nlp/components/sentencizer'"):
        run.restore(saved[0])
    assert not run.nlp.get_pipe("tagger").labels


def test_components_are_put_back_if_a_later_object_refuses(saved):
    run, _ = pipeline(1, False)
    before = run.nlp.to_bytes(exclude=["strings"])
    run.nlp.get_pipe("trainable_lemmatizer").from_bytes = mock.Mock(
        side_effect=[OSError("not today"), None]
    )
    with pytest.raises(ts.LoadError, match=r"trainable_lemmatizer.*not today"):
        run.restore(saved[0])
    assert run.nlp.to_bytes(exclude=["strings"]) == before
