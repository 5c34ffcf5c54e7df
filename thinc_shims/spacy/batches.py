"""spaCy's training batches, in an order that can be repeated.

Shuffling and augmenting draw from Python's and NumPy's global RNGs, and so do the parser and
Thinc's dropout between two batches. A resumed run reads the batches again without training on
them, so wherever the model had advanced an RNG that the data then used, its state is marked.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy
import xxhash

from thinc_shims.rng import FLAT_RNGS, FlatRng

Batch = tuple[int, list[Any]]  # The epoch, and its examples.
Marks = dict[str, numpy.ndarray]  # For each RNG, rows of a batch's number and a state.

# After this many marks the data keeps the RNG to itself, so that checkpoints stop growing.
MAX_MARKS = 500


def first_marks() -> Marks:
    """Return the marks of a run that starts now."""
    return {name: numpy.append(0, source.get())[None] for name, source in FLAT_RNGS.items()}


class _MarkedRng:
    """One global RNG as the data sees it, with the marks at which the model had advanced it."""

    def __init__(self, source: FlatRng, rows: numpy.ndarray) -> None:
        self.source = source
        self.marks = {int(row[0]): row[1:] for row in rows}
        self.state = self.marks[0]  # This is where the data left it.

    @contextlib.contextmanager
    def installed(self, number: int, share: bool) -> Iterator[None]:
        """Set the global RNG for reading a batch."""
        outside = self.source.get()
        share = share and len(self.marks) < MAX_MARKS
        before = outside if share else self.marks.get(number, self.state)
        if not share:
            self.source.put(before)
        try:
            yield
        finally:
            if not numpy.array_equal(after := self.source.get(), before):
                if not numpy.array_equal(before, self.state):
                    self.marks[number] = before
                self.state = after
            if not share:
                self.source.put(outside)


class Batches(Iterator[Batch]):
    """An iterator over the training batches that keeps a digest and the RNGs' marks."""

    def __init__(self, batches: Iterator[Batch], marks: Marks) -> None:
        self._batches = batches
        self._rngs = {name: _MarkedRng(FLAT_RNGS[name], rows) for name, rows in marks.items()}
        self._hash = xxhash.xxh3_64()
        self._count = 0
        self.share = False
        """Whether the data draws from the model's RNGs, as it does in `spacy train`."""

    def __next__(self) -> Batch:
        with contextlib.ExitStack() as stack:
            for rng in self._rngs.values():
                stack.enter_context(rng.installed(self._count, self.share))
            epoch, batch = next(self._batches)
            batch = list(batch)
        self._count += 1
        for example in batch:
            self._hash.update(example.reference.to_array("ORTH").tobytes() + b" ")
        self._hash.update(b"\n")
        return epoch, batch

    def digest(self) -> str:
        """Return a digest of the words of all batches so far."""
        return self._hash.hexdigest()

    def marks(self) -> Marks:
        return {
            name: numpy.array([numpy.append(*mark) for mark in rng.marks.items()])
            for name, rng in self._rngs.items()
        }
