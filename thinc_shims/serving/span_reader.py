"""Reading documents as spacy-transformers does: in spans of tokens, each tokenized as a text."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from thinc_shims.arrays import Array, module_of
from thinc_shims.spacy.word_pieces import load_tokenizer

from .reading import Reading


class SpanReader:
    """A token gets each piece that overlaps it, in each of the spans that it lies in."""

    def __init__(self, settings: dict[str, Any], tokenizer: bytes) -> None:
        self._settings = settings
        self._tokenizer = load_tokenizer(tokenizer)
        self._tokenizer.encode_special_tokens = settings["split_special_tokens"]

    def __call__(self, docs: Sequence[Any]) -> Reading:
        windows, offsets, places, origin = [], [], [], 0
        limit = self._settings["max_pieces"]
        for doc in filter(len, docs):
            text, own = doc.text, doc.to_array(["IDX", "LENGTH"]).astype("int64").cumsum(axis=1)
            for first, last in self._spans(doc):
                start, end = own[first, 0], own[last - 1, 1]
                encoding = self._tokenizer.encode(text[start:end])
                windows.append(numpy.array(encoding.ids[:limit], "int32"))
                found = numpy.array(encoding.offsets[:limit], "int64").reshape(-1, 2)
                offsets.append(found + (origin + start))
            places.append(own + origin)
            origin += len(text) + 1
        pieces, tokens = _aligned(numpy.concatenate(offsets), numpy.concatenate(places))

        def rows(outputs: list[Array]) -> Array:
            xp = module_of(outputs[0])
            return xp.concatenate(outputs)[xp.asarray(pieces)]

        return Reading(windows, tokens, rows)

    def _spans(self, doc: Any) -> Iterator[tuple[int, int]]:
        if self._settings["spans"] == "sentences":
            yield from ((sentence.start, sentence.end) for sentence in doc.sents)
            return
        window, stride = (self._settings.get(key, len(doc)) for key in ("window", "stride"))
        for start in range(0, len(doc), stride):
            if start + max(window, stride - 1) >= len(doc):
                yield start, len(doc)
                return
            yield start, start + window


def _aligned(pieces: numpy.ndarray, tokens: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Pair pieces with tokens, in the tokens' order. Each comes as its first and last offsets."""
    (starts, ends), (token_starts, token_ends) = pieces.T, tokens.T
    first, last = token_ends.searchsorted(starts, "right"), token_starts.searchsorted(ends)
    # A piece that is only the space behind a token goes to that token.
    is_space = last <= first
    first[is_space] = token_ends.searchsorted(starts[is_space])
    last[is_space] = token_ends.searchsorted(ends[is_space])
    counts = numpy.where(ends > starts, last - first, 0)
    rows = numpy.repeat(numpy.arange(len(pieces)), counts)
    owners = first[rows] + numpy.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    order = owners.argsort(kind="stable")
    return rows[order], owners[order]
