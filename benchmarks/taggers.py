"""A tagger on a pretrained encoder, ours and spacy-transformers', and the treebank for both."""

import argparse
import itertools
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import spacy
from spacy.language import Language
from spacy.tokens import Doc
from spacy.training import Example, minibatch_by_words
from spacy.training.converters import conllu_to_docs
from thinc.api import Adam, warmup_linear

import thinc_shims

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, WORDS = 300, 250
ENCODER_RATE, HEAD_RATE = 2e-4, 5e-3

# spacy-transformers has one rate for all. At a constant rate, 2e-4 was the best that was tried.
RATES = {"ours": HEAD_RATE, "peer": ENCODER_RATE}


def treebank(text: str) -> Path:
    """Check the folder that a command line names."""
    if not all(Path(text, f"en_ewt-ud-{part}.conllu").is_file() for part in ("dev", "test")):
        raise argparse.ArgumentTypeError(
            f"{text!r} lacks en_ewt-ud-dev.conllu or en_ewt-ud-test.conllu. Get both from "
            "https://github.com/UniversalDependencies/UD_English-EWT."
        )
    return Path(text)


def read(folder: Path, part: str, sentences: int = 1) -> list[Doc]:
    text = (folder / f"en_ewt-ud-{part}.conllu").read_text("utf-8")
    return list(conllu_to_docs(text, n_sents=sentences, no_print=True))


def examples(nlp: Language, docs: Iterable[Doc]) -> list[Example]:
    return [Example(nlp.make_doc(doc.text), doc) for doc in docs]


def make_tagger(kind: str, name: str, width: int, docs: Sequence[Doc]) -> Language:
    thinc_shims.fix_random_seed(0)
    nlp = spacy.blank("en")
    listener: dict[str, Any]
    if kind == "ours":
        own = {"name": name, "width": width, "lr_scale": ENCODER_RATE / HEAD_RATE}
        model = {"@architectures": "thinc_shims.Transformer.v1", **own}
        nlp.add_pipe("tok2vec", config={"model": model})
        listener = {"@architectures": "spacy.Tok2VecListener.v1", "width": width}
    else:
        nlp.add_pipe("transformer", config={"model": {"name": name}})
        listener = {"@architectures": "spacy-transformers.TransformerListener.v1"}
        listener["pooling"] = {"@layers": "reduce_mean.v1"}
    head = {"@architectures": "spacy.Tagger.v2", "tok2vec": listener}
    nlp.add_pipe("tagger", config={"model": head})
    nlp.initialize(lambda: examples(nlp, docs))
    return nlp


def updates(nlp: Language, kind: str, docs: Sequence[Doc]) -> Iterator[float]:
    """Train step by step, as `spacy train` does, and yield the seconds that each step took."""
    rate = warmup_linear(RATES[kind], STEPS // 10, STEPS)
    optimizer, order = Adam(rate, L2=0.01, use_averages=False), random.Random(0)
    data = examples(nlp, docs)
    epochs = (each for _ in itertools.count() for each in order.sample(data, len(data)))
    for batch in itertools.islice(minibatch_by_words(epochs, WORDS), STEPS):
        start = time.perf_counter()
        nlp.update(batch, drop=0.1, sgd=False)  # type: ignore[arg-type]
        for _, component in nlp.pipeline:
            component.finish_update(optimizer)  # type: ignore[attr-defined]
        optimizer.step_schedules()
        yield time.perf_counter() - start


def annotate(nlp: Language, texts: Sequence[str], batch_size: int) -> int:
    """Run a pipeline, and return the number of words."""
    return sum(len(doc) for doc in nlp.pipe(texts, batch_size=batch_size))


def seconds(nlp: Language, texts: Sequence[str], batch_size: int) -> float:
    start = time.perf_counter()
    annotate(nlp, texts, batch_size)
    return time.perf_counter() - start


def limit_batches(nlp: Language, pieces: int) -> None:
    """Set spacy-transformers' `max_batch_items`."""
    nlp.get_pipe("transformer").cfg["max_batch_items"] = pieces  # type: ignore[attr-defined]
