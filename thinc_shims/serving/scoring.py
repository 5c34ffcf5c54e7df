"""Scoring a live pipeline and its export on the same data, side by side."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import spacy
from spacy.tokens import DocBin
from spacy.training import Corpus
from spacy.training.corpus import walk_corpus
from spacy.vocab import Vocab

from thinc_shims.errors import ShimError

# A pipeline's first documents pay for what is prepared only once.
_WARM_UP = 8


def read_texts(data: Path) -> list[str]:
    """Return the texts of a corpus, or say why it is none."""
    if not data.exists():
        raise ShimError(f"There is no file or folder {str(data)!r}.")
    advice = "Make a .spacy file of your annotations with spacy convert."
    if data.is_file() and data.suffix != ".spacy":
        raise ShimError(f"--check takes a .spacy file or a folder of them. {advice}")
    texts = []
    for path in walk_corpus(data, ".spacy"):
        try:
            texts += [doc.text for doc in DocBin().from_disk(path).get_docs(Vocab()) if len(doc)]
        except Exception as error:
            raise ShimError(f"{str(path)!r} is damaged, or is no DocBin. {advice}") from error
    if not texts:
        raise ShimError(f"{str(data)!r} holds no document. {advice}")
    return texts


def measure(name: str | Path, data: Path) -> dict[str, str]:
    """Return a pipeline's column of the table."""
    nlp = spacy.load(name)
    examples = list(Corpus(data)(nlp))
    list(nlp.pipe(example.text for example in examples[:_WARM_UP]))
    scores: dict[str, Any] = nlp.evaluate(examples)
    speed = scores.pop("speed")
    column = {
        key: f"{100 * score:.2f}"
        for key, score in scores.items()
        if isinstance(score, float | int) and math.isfinite(score)
    }
    return column | {"Words a second": f"{speed:,.0f}", "MB on disk": f"{megabytes(nlp.path):,.1f}"}


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def table(live: dict[str, str], exported: dict[str, str]) -> Iterator[str]:
    rows = [("", "Live", "Export")]
    rows += [(key, live.get(key, "-"), exported.get(key, "-")) for key in live | exported]
    width = max(len(key) for key, _, _ in rows)
    for key, first, second in rows:
        yield f"{key:{width}}  {first:>10}  {second:>10}"
