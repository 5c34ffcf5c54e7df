"""Our reading of documents beside each package's own, around the same torch module."""

import json

import numpy
import pytest
from spacy.tokens import Doc
from spacy.vocab import Vocab

from tests.manual import ROOT
from tests.reference import close, random
from tests.spacy.tiny_models import FAMILIES, WIDTH, write_model
from thinc_shims import LoadError, ShimError
from thinc_shims.serving import architecture, foreign
from thinc_shims.shims.shim import fill
from thinc_shims.spacy.word_pieces import load_tokenizer

from .pipelines import ENCODERS, STRIDED, TEXTS, curated, hugging_face, initialized


def assert_reads_alike(nlp, texts=TEXTS):
    docs = list(initialized(nlp).pipe(texts))
    (use,) = foreign.uses_in(nlp.get_pipe("tagger").model)
    found = foreign.describe(nlp.get_pipe("transformer").model, use.view)
    model = architecture.OnnxTransformer(found.width)
    architecture.configure(model, found.settings, found.tokenizer)
    fill(model.layers[0].shims[0], found.module)
    for doc, ours, theirs in zip(docs, model.predict(docs), use.node.predict(docs), strict=True):
        assert ours.shape == (len(doc), WIDTH)
        if len(doc):
            close(ours, theirs)


@pytest.mark.parametrize("family", FAMILIES)
def test_spacy_transformers(family, tmp_path):
    # Some of these count positions from 2, and the tokenizer's limit must leave room for that.
    folder = write_model(family, tmp_path)
    assert_reads_alike(hugging_face(folder, tokenizer_config={"model_max_length": 38}))


@pytest.mark.parametrize(
    "spans",
    [
        {"@span_getters": "spacy-transformers.doc_spans.v1"},
        {"@span_getters": "spacy-transformers.sent_spans.v1"},
        STRIDED | {"window": 4, "stride": 4},
        STRIDED | {"window": 6, "stride": 1},
    ],
)
def test_its_ways_to_cut_spans(bert, spans):
    assert_reads_alike(hugging_face(bert, spans), list(filter(None, TEXTS)))


@pytest.mark.parametrize("how", ["max", "sum", "first", "last"])
def test_the_poolings(bert, how):
    # Thinc's own refuse a token that has no piece.
    assert_reads_alike(hugging_face(bert, how=how), TEXTS[:1])
    assert_reads_alike(curated(how=how), TEXTS[:1])


@pytest.mark.parametrize("pieces", ENCODERS)
def test_spacy_curated_transformers(pieces):
    assert_reads_alike(curated(pieces))


@pytest.mark.parametrize("window, stride", [(8, 8), (9, 4), (10, 5)])
def test_its_overlaps(window, stride):
    assert_reads_alike(curated(window=window, stride=stride))


def test_its_weighting_of_the_layers():
    assert_reads_alike(curated(is_weighted=True), TEXTS[::2])


def test_the_golden_encoder_gives_its_vectors_and_a_later_version_is_refused():
    model, docs = architecture.OnnxTransformer(3), [Doc(Vocab(), ["tea", "cannot", "likes"])]
    with pytest.raises(ShimError, match="holds no model"):
        model.predict(docs)
    model.from_disk(ROOT / "tests/golden/onnx_transformer1.bin")
    table = random(9, 3)
    close(model.predict(docs)[0], numpy.stack([table[1], table[2], (table[3] + table[4]) / 2]))
    model.attrs["settings"] = json.dumps({"version": 2})
    with pytest.raises(LoadError, match="format version 2"):
        model.predict(docs)


def test_a_tokenizers_without_offsets_is_named(monkeypatch):
    monkeypatch.setattr("tokenizers.Encoding", object)
    with pytest.raises(ImportError, match='pip install "tokenizers<1"'):
        load_tokenizer(b"{}")
