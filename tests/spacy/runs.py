"""Training runs that get a signal at a chosen step. As a script, it makes those of a rank."""

import functools
import json
import os
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import catalogue
import spacy
import torch
from spacy.ml.featureextractor import FeatureExtractor
from spacy.tokenizer import Tokenizer
from spacy.tokens import DocBin, Span
from thinc.api import Linear, chain, with_array

import thinc_shims as ts
from tests.spacy import corpus
from thinc_shims.cli import main

CONFIG = Path(__file__).with_name("pipeline.cfg")
SIGNALS = {}  # By step.

# srsly searches all entry points for every value that it packs: a third of these runs' time.
_entry_points = functools.cache(catalogue.Registry._get_entry_points)


@spacy.registry.callbacks("tests.interrupt.v1")
def interrupt():
    def before_update(nlp, position):
        assert nlp.pipe_names
        for number in SIGNALS.get(position["step"], ()):
            signal.raise_signal(number)

    return before_update


@spacy.registry.tokenizers("tests.spaces.v1")
def spaces():
    return lambda nlp: Tokenizer(nlp.vocab)


@spacy.registry.misc("tests.labels.v1")
def labels():
    return {move: {"PERSON": 1} for move in "1234"} | {"5": {"": 1}}


class Table(torch.nn.Embedding):
    def forward(self, ids):
        return super().forward(ids[:, 0] % self.num_embeddings)


@spacy.registry.architectures("tests.sparse_table.v1")
def sparse_table():
    table = ts.param_group(ts.wrap(Table(200, 4, sparse=True)), "*", sparse=True)
    fixed = ts.freeze(ts.wrap(torch.nn.Linear(4, 4)))
    return chain(FeatureExtractor(["LENGTH"]), with_array(chain(table, fixed, Linear(4, 4))))


def write_corpus(path, reverse=False):
    docs = list(corpus.docs(spacy.blank("xx").vocab))
    docs[5].ents = [Span(docs[5], 0, 1, "RARE")]  # A label that the config doesn't list.
    DocBin(docs=docs[::-1] if reverse else docs).to_disk(path)
    return str(path)


def train(*arguments, signals=None):
    SIGNALS.update(signals or {})
    try:
        with mock.patch.object(catalogue.Registry, "_get_entry_points", _entry_points):
            return main(["train", *map(str, arguments)])
    finally:
        SIGNALS.clear()


def pipelines(folder):
    """The bytes of every file in model-best and model-last."""
    files = [path for path in folder.glob("model-*/**/*") if path.is_file()]
    assert {path.relative_to(folder).parts[0] for path in files} == {"model-best", "model-last"}
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def rows(output):
    return re.findall(r"^ *\d+ +\d+ +[\d. ]+$", output, re.MULTILINE)


if __name__ == "__main__":
    rank = os.environ.get("RANK", "0")
    for arguments, signals in json.loads(sys.argv[1]):
        own = {step: [number] for who, step, number in signals if who == int(rank)}
        code = train(*(x.replace("{rank}", rank) for x in arguments), signals=own)
        print(f"\nexit code {code}\n<end>", flush=True)
