"""Many small arrays in one flat one, since handing an array over costs more than copying it."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

MAX_PACKED = 2**14
"""The size of the largest array that is packed with others."""


class Packing:
    """The places of the small ones among some arrays, in a flat array that holds them in a row.

    An array whose shape is None is not packed, and neither is one that would be alone.
    """

    def __init__(self, shapes: Sequence[Sequence[int] | None], stride: int = 1) -> None:
        """Start each array at a multiple of `stride`."""
        known = {index: tuple(x) for index, x in enumerate(shapes) if x is not None}
        small = {index: x for index, x in known.items() if 0 < math.prod(x) <= MAX_PACKED}
        small = small if len(small) > 1 else {}
        self.packed, self.shapes = list(small), list(small.values())
        self.others = [index for index in range(len(shapes)) if index not in small]
        self.sizes = list(map(math.prod, self.shapes))
        *self.starts, self.size = 0, *itertools.accumulate(n + -n % stride for n in self.sizes)
        self._slices = [slice(a, a + n) for a, n in zip(self.starts, self.sizes, strict=True)]
        places = {index: place for place, index in enumerate(self.packed + self.others)}
        self._order = [places[index] for index in range(len(shapes))]

    def views(self, flat: Any) -> list[Any]:
        """Return the arrays that a flat one holds."""
        return [flat[part].reshape(x) for part, x in zip(self._slices, self.shapes, strict=True)]

    def merged(self, packed: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        """List something for each array in order, from the packed ones' and the others'."""
        return list(map([*packed, *others].__getitem__, self._order))


def read_together(
    tensors: Sequence[Any], kind_of: Callable[[Any], Hashable], read: Callable[[list[Any]], Any]
) -> list[Any]:
    """Copy some tensors to arrays, in one hand-over for those of each kind.

    `read` joins tensors of one kind, and returns their elements as one flat array.
    """
    kinds: dict[Hashable, list[int]] = {}
    for index, tensor in enumerate(tensors):
        kinds.setdefault(kind_of(tensor), []).append(index)
    arrays: list[Any] = [None] * len(tensors)
    for indices in kinds.values():
        flat, start = read([tensors[index] for index in indices]), 0
        for index in indices:
            size = math.prod(shape := tuple(tensors[index].shape))
            arrays[index], start = flat[start : start + size].reshape(shape), start + size
    return arrays
