"""The word pieces of documents, each with the token that it belongs to."""

import array
import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from thinc_shims.errors import MissingFrameworkError
from thinc_shims.framework import require

# The tokenizer reads about this many tokens at once, since it needs much memory for each letter.
_BLOCK = 256


class Pieces(NamedTuple):
    """The pieces of a batch, one document after another, without special ones."""

    ids: numpy.ndarray
    tokens: numpy.ndarray
    """For each piece, the position of its token among all those of the batch."""

    lengths: list[int]
    """The number of pieces in each document."""


def load_tokenizer(tokenizer_json: bytes) -> Any:
    """Make a tokenizer that neither truncates nor pads."""
    tokenizers = require("tokenizers")
    if not hasattr(tokenizers.Encoding, "offsets"):
        raise MissingFrameworkError(
            f"tokenizers {tokenizers.__version__} doesn't say where in a text each piece lies. "
            'Run: pip install "tokenizers<1"'
        )
    tokenizer = tokenizers.Tokenizer.from_buffer(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class PieceEncoder:
    """A tokenizer that gives each piece to one token."""

    def __init__(self, tokenizer_json: bytes) -> None:
        self._tokenizer = tokenizer = load_tokenizer(tokenizer_json)
        tokenizer.encode_special_tokens = True  # A "[SEP]" in a text is text.
        sample = tokenizer.encode("a 1 .")
        text = [index for index, each in enumerate(sample.sequence_ids) if each is not None] or [1]
        self.before = numpy.array(sample.ids[: text[0]], "int32")
        self.after = numpy.array(sample.ids[text[-1] + 1 :], "int32")

    def __call__(self, docs: Sequence[Any]) -> Pieces:
        ids, tokens, lengths, position = array.array("i"), array.array("i"), [], 0
        for doc in docs:
            start = len(ids)
            for words in _blocks(doc):
                self._add(words, position, ids, tokens)
                position += len(words)
            lengths.append(len(ids) - start)
        return Pieces(numpy.array(ids, "int32"), numpy.array(tokens, "int32"), lengths)

    def _add(self, words: list[str], position: int, ids: Any, tokens: Any) -> None:
        """Encode words as running text, which is cut wherever a piece would join two of them."""
        text, ends = "".join(words), list(itertools.accumulate(map(len, words)))
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        owners, cuts = [], set[int]()
        for start, end in encoding.offsets:
            owner = bisect.bisect_right(ends, max(start, end - 1), hi=len(ends) - 1)
            if owner and start < ends[owner - 1] and not text[start : ends[owner - 1]].isspace():
                cuts.update(range(bisect.bisect_right(ends, start) + 1, owner + 1))
            owners.append(position + owner)
        if not cuts:
            ids.extend(encoding.ids)
            tokens.extend(owners)
            return
        for first, last in itertools.pairwise([0, *sorted(cuts), len(words)]):
            self._add(words[first:last], position + first, ids, tokens)

    def framed(self, ids: numpy.ndarray) -> numpy.ndarray:
        """Put the special pieces, such as [CLS] and [SEP], around a window."""
        return numpy.concatenate([self.before, ids, self.after])


@functools.lru_cache(maxsize=4)
def piece_encoder(tokenizer_json: bytes) -> PieceEncoder:
    return PieceEncoder(tokenizer_json)


def _blocks(doc: Any) -> Iterator[list[str]]:
    """Yield the tokens' texts in blocks. Each has the space before it, as tokenizers expect."""
    words: list[str] = []
    space = ""
    for token in doc:
        if len(words) >= (_BLOCK if space else 2 * _BLOCK):
            yield words
            words = []
        words.append(space + token.text)
        space = token.whitespace_
    if words:
        yield words
