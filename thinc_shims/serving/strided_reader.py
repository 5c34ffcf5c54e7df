"""Reading documents as spacy-curated-transformers does: token by token, in windows of pieces."""

import functools
import itertools
import string
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import srsly

from thinc_shims.arrays import Array, module_of
from thinc_shims.framework import require

from .reading import Reading

# The pieces of this many words are remembered.
_WORDS = 2**16

Encode = Callable[[str], list[int]]


class StridedReader:
    """Where two windows overlap, a piece gets the mean of its two vectors."""

    def __init__(self, settings: dict[str, Any], tokenizer: bytes) -> None:
        self._settings = settings
        encode = _ENCODERS[settings["pieces"]](settings, tokenizer)
        self._encode = functools.lru_cache(_WORDS)(encode)

    def __call__(self, docs: Sequence[Any]) -> Reading:
        window, stride = self._settings["window"], self._settings["stride"]
        start, end = self._settings["ends"]
        windows, counts, lengths = [], [], list[int]()
        for doc in filter(len, docs):
            pieces = self._pieces(doc)
            lengths += map(len, pieces)
            ids = numpy.array([start, *itertools.chain(*pieces), end], "int32")
            windows += [ids[first : first + window] for first in range(0, len(ids), stride)]
            counts.append(-(-len(ids) // stride))

        def rows(outputs: list[Array]) -> Array:
            rest = iter(outputs)
            joined = [_joined(list(itertools.islice(rest, count)), stride) for count in counts]
            return module_of(outputs[0]).concatenate([each[1:-1] for each in joined])

        return Reading(windows, numpy.repeat(numpy.arange(len(lengths)), lengths), rows)

    def _pieces(self, doc: Any) -> list[list[int]]:
        kind = self._settings["pieces"]
        words = [token.text for token in doc]
        is_read = [kind == "characters" or not word.isspace() for word in words]
        if kind == "byte_bpe":
            words[1:] = [token.whitespace_ + x for token, x in zip(doc, words[1:], strict=False)]
        elif self._settings.get("lowercase"):
            words = [token.lower_ for token in doc]
        return [self._encode(x) if wanted else [] for x, wanted in zip(words, is_read, strict=True)]


def _joined(outputs: list[Array], stride: int) -> Array:
    for before, after in itertools.pairwise(outputs):
        shared = before[stride:]
        after[: len(shared)] = (after[: len(shared)] + shared) / 2
    return module_of(outputs[0]).concatenate([output[:stride] for output in outputs])


def _byte_bpe(_settings: dict[str, Any], data: bytes) -> Encode:
    vocabulary, merges = srsly.msgpack_loads(data)
    return require("curated_tokenizers").ByteBPEProcessor(vocabulary, merges).encode_as_ids


def _sentencepiece(settings: dict[str, Any], data: bytes) -> Encode:
    processor = require("curated_tokenizers").SentencePieceProcessor.from_protobuf(data)
    special, offset = settings["special_ids"], settings["offset"]
    return lambda word: [
        special[x] if x < len(special) else x + offset for x in processor.encode_as_ids(word)
    ]


def _wordpiece(settings: dict[str, Any], data: bytes) -> Encode:
    processor = require("curated_tokenizers").WordPieceProcessor(srsly.msgpack_loads(data))

    def encode(word: str) -> list[int]:
        if settings["strip_accents"]:
            letters = unicodedata.normalize("NFD", word)
            word = "".join(x for x in letters if unicodedata.category(x) != "Mn")
        parts = _split_punctuation(word) if settings["split_punctuation"] else [word]
        ids = [x for part in parts for x in processor.encode(part)[0]]
        return [settings["unknown"] if x < 0 else x for x in ids]

    return encode


def _split_punctuation(word: str) -> list[str]:
    def is_mark(letter: str) -> bool:
        return letter in string.punctuation or unicodedata.category(letter).startswith("P")

    runs = itertools.groupby(word, is_mark)
    return [part for marks, run in runs for part in (run if marks else ["".join(run)])]


def _characters(settings: dict[str, Any], data: bytes) -> Encode:
    vocabulary, form = srsly.msgpack_loads(data), settings["normalize"]
    return lambda word: [
        vocabulary.get(letter, settings["unknown"])
        for letter in (unicodedata.normalize(form, word) if form else word)
    ]


_ENCODERS = {
    "byte_bpe": _byte_bpe,
    "sentencepiece": _sentencepiece,
    "wordpiece": _wordpiece,
    "characters": _characters,
}
