"""A batch of sequences as one padded array, and back in the form that it came in."""

import functools
import itertools
import operator
from typing import TYPE_CHECKING, Any

import numpy
from thinc.types import Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import _moved
from thinc_shims.arrays import Array, module_of, on, on_host
from thinc_shims.errors import ShimError

# These are the smallest buckets. As sizes double, 128 items of 512 steps need 30 shapes at most.
MIN_ROWS, MIN_LENGTH = 8, 16


def items_of(batch: Any, name: str) -> list[Array]:
    """Split a list, `Ragged` or `Padded` into one array for each item."""
    return Batch(batch, name).items


class Batch:
    """The items of a list, a `Ragged` or a `Padded`, and the way back to that form."""

    def __init__(self, given: Any, name: str, like: "Batch | None" = None) -> None:
        """Split a batch. Lengths that it shares with `like` are not fetched from a GPU again."""
        self.given = given
        self._layout: list[numpy.ndarray] = []
        if isinstance(given, Ragged | Padded):
            is_known = like is not None and _has_layout_of(given, like.given)
            self._layout = like._layout if like and is_known else on_host(_layout_of(given))
        self.items = self._split(name)

    def _split(self, name: str) -> list[Array]:
        given = self.given
        if isinstance(given, Ragged):
            (lengths,) = self._layout
            if lengths.sum() != len(given.data) or (lengths < 0).any():
                raise ShimError(
                    f"{name} has {len(given.data)} rows, but its lengths are {lengths}."
                )
            return split_rows(given.dataXd, lengths.tolist())
        if isinstance(given, Padded):
            return [given.data[: self._layout[0][i], i] for i in self._columns().tolist()]
        if not isinstance(given, list | tuple):
            raise ShimError(
                f"{name} is a {type(given).__name__}. Pass a list of arrays, a Ragged or a Padded."
            )
        for index, item in enumerate(given):
            if not is_xp_array(item) or not item.ndim:
                raise ShimError(f"{name}[{index}] must be an array with a row for each step.")
        return list(given)

    def _columns(self) -> numpy.ndarray:
        """Return the column of each item. The indices of a slice of a Padded have gaps."""
        return numpy.argsort(self._layout[1])

    def of_rows(self, rows: Array) -> Any:
        """Make a batch of this form and these lengths, from the rows of all its items."""
        given, lengths = self.given, list(map(len, self.items))
        if isinstance(given, Ragged):
            return Ragged(rows, _owned(given.lengths))
        if not isinstance(given, Padded):
            return list(map(_owned, split_rows(rows, lengths)))
        xp, steps = module_of(rows), numpy.concatenate(list(map(numpy.arange, lengths)))
        data = xp.zeros((*given.data.shape[:2], *rows.shape[1:]), rows.dtype)
        data[on(xp, steps), on(xp, self._columns().repeat(lengths))] = rows
        return Padded(data, given.size_at_t, given.lengths, given.indices)

    def of_items(self, items: list[Array]) -> Any:
        if isinstance(self.given, Ragged | Padded):
            return self.of_rows(module_of(items[0]).concatenate(items))
        return items


def _layout_of(batch: Ragged | Padded) -> list[Array]:
    return [batch.lengths] if isinstance(batch, Ragged) else [batch.lengths, batch.indices]


def _has_layout_of(batch: Ragged | Padded, other: Any) -> bool:
    is_alike = type(batch) is type(other)
    return is_alike and all(map(operator.is_, _layout_of(batch), _layout_of(other)))


def _owned(part: Array) -> Array:
    """Copy a part of a batch, except on a GPU, where each copy is a launch."""
    return part.copy() if isinstance(part, numpy.ndarray) else part


def split_rows(flat: Array, lengths: list[int]) -> list[Array]:
    ends = itertools.accumulate(lengths)
    return [flat[end - length : end] for length, end in zip(lengths, ends, strict=True)]


def _bucket(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def padded_length(length: int, is_bucketed: bool, limit: int | None) -> int:
    length = _bucket(length, MIN_LENGTH) if is_bucketed else length
    return min(length, limit or length)


def check_length(length: int, limit: int | None) -> None:
    if limit is not None and length > limit:
        raise ShimError(f"An item has {length} steps, but max_length is {limit}. Split it.")


def check_items(
    items: list[Array], lengths: list[int], name: str, features: tuple[int, ...]
) -> None:
    """Refuse items that don't have these lengths and features, or that mix kinds of number."""
    if len(items) != len(lengths):
        raise ShimError(f"{name} has {len(items)} items, but should have {len(lengths)}.")
    first = next((item for item, length in zip(items, lengths, strict=True) if length), items[0])
    for index, (item, length) in enumerate(zip(items, lengths, strict=True)):
        # An empty item's width and type are often an accident of how it was made.
        if (length or len(item)) and item.shape != (wanted := (length, *features)):
            raise ShimError(f"{name}[{index}] has shape {item.shape}, but should have {wanted}.")
        if length and item.dtype.kind != first.dtype.kind:
            raise ShimError(
                f"{name}[{index}] has dtype {item.dtype}, and others {first.dtype}. Use one."
            )


class Padding:
    """The places of one batch's items in the padded array. Empty items have no row there."""

    def __init__(
        self,
        batch: Batch,
        bucket_rows: bool = False,
        bucket_steps: bool = False,
        limit: int | None = None,
    ) -> None:
        self.batch = batch
        self.lengths = [len(item) for item in batch.items]
        self.filled = [index for index, length in enumerate(self.lengths) if length]
        rows, length = max(len(self.filled), 1), max(*self.lengths, 1)
        check_length(length, limit)
        rows = _bucket(rows, MIN_ROWS) if bucket_rows else rows
        used = numpy.zeros(rows, "int64")
        used[: len(self.filled)] = [self.lengths[index] for index in self.filled]
        self.xp = module_of(batch.items[0])
        steps = numpy.arange(padded_length(length, bucket_steps, limit))
        self.real = steps < used[:, None]
        # Indexing by the mask itself would make the host wait for a GPU.
        self._places = tuple([on(self.xp, each) for each in self.real.nonzero()])
        # A padding row gets one step, because attention and means over no steps give NaN.
        self.mask = on(self.xp, steps < numpy.maximum(used, 1)[:, None])

    def pad(self, items: list[Array], name: str, features: tuple[int, ...] | None = None) -> Array:
        features = (
            items[self.filled[0] if self.filled else 0].shape[1:] if features is None else features
        )
        check_items(items, self.lengths, name, features)
        flat = self.xp.concatenate([items[index] for index in self.filled] or items[:1])
        padded = self.xp.zeros((*self.real.shape, *features), flat.dtype)
        if self.filled:
            padded[self._places] = flat
        return padded

    def unpad(self, padded: Array) -> Any:
        return self.batch.of_rows(padded[self._places])

    def to_items(self, rows: Array) -> Array:
        """Return one row for each item, of zeros for an empty one."""
        result = self.xp.zeros((len(self.lengths), *rows.shape[1:]), rows.dtype)
        result[self.filled] = rows[: len(self.filled)]
        return result

    def to_rows(self, values: Array) -> Array:
        """Undo `to_items`, with zeros in the rows that are padding."""
        result = self.xp.zeros((len(self.real), *values.shape[1:]), values.dtype)
        result[: len(self.filled)] = values[self.filled]
        return result


if not TYPE_CHECKING:  # The pickles of earlier releases name things that have left.
    __getattr__ = functools.partial(_moved.find, __name__)
