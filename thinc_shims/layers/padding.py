"""A batch of sequences as one padded array, and back in the form that it came in."""

import functools
import itertools
from typing import TYPE_CHECKING, Any

import numpy
from thinc.types import Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import _moved
from thinc_shims.arrays import Array, module_of, on
from thinc_shims.errors import ShimError

# These are the smallest buckets. As sizes double, 128 items of 512 steps need 30 shapes at most.
MIN_ROWS, MIN_LENGTH = 8, 16


def items_of(batch: Any, name: str) -> list[Array]:
    """Split a list, `Ragged` or `Padded` into one array for each item."""
    if isinstance(batch, Ragged):
        if batch.lengths.sum() != len(batch.data) or (batch.lengths < 0).any():
            raise ShimError(
                f"{name} has {len(batch.data)} rows, but its lengths are {batch.lengths}."
            )
        return split_rows(batch.dataXd, batch.lengths.tolist())
    if isinstance(batch, Padded):
        lengths = batch.lengths.tolist()
        return [batch.data[: lengths[column], column] for column in _columns(batch)]
    if not isinstance(batch, list | tuple):
        raise ShimError(
            f"{name} is a {type(batch).__name__}. Pass a list of arrays, a Ragged or a Padded."
        )
    for index, item in enumerate(batch):
        if not is_xp_array(item) or not item.ndim:
            raise ShimError(f"{name}[{index}] must be an array with a row for each step.")
    return list(batch)


def _columns(batch: Padded) -> list[int]:
    """List the column of each item. The indices of a slice of a Padded have gaps."""
    return numpy.argsort(on(numpy, batch.indices)).tolist()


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


def in_form_of(batch: Any, items: list[Array]) -> Any:
    """Undo `items_of`, for other items of the same lengths."""
    xp = module_of(items[0])
    if isinstance(batch, Ragged):
        return Ragged(xp.concatenate(items), batch.lengths.copy())
    if not isinstance(batch, Padded):
        return items
    data = xp.zeros((*batch.data.shape[:2], *items[0].shape[1:]), items[0].dtype)
    for item, column in zip(items, _columns(batch), strict=True):
        data[: len(item), column] = item
    return Padded(data, batch.size_at_t, batch.lengths, batch.indices)


class Padding:
    """The places of one batch's items in the padded array. Empty items have no row there."""

    def __init__(
        self,
        batch: Any,
        items: list[Array],
        bucket_rows: bool,
        bucket_steps: bool,
        limit: int | None,
    ) -> None:
        self.batch = batch
        self.lengths = [len(item) for item in items]
        self.filled = [index for index, length in enumerate(self.lengths) if length]
        rows, length = max(len(self.filled), 1), max(*self.lengths, 1)
        check_length(length, limit)
        rows = _bucket(rows, MIN_ROWS) if bucket_rows else rows
        used = numpy.zeros(rows, "int64")
        used[: len(self.filled)] = [self.lengths[index] for index in self.filled]
        self.xp = module_of(items[0])
        steps = numpy.arange(padded_length(length, bucket_steps, limit))
        self.real = on(self.xp, steps < used[:, None])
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
            padded[self.real] = flat
        return padded

    def unpad(self, padded: Array) -> Any:
        flat = padded[self.real]
        if isinstance(self.batch, Ragged):
            return Ragged(flat, self.batch.lengths.copy())
        items = split_rows(flat, self.lengths)
        is_list = not isinstance(self.batch, Padded)
        return [item.copy() for item in items] if is_list else in_form_of(self.batch, items)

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
