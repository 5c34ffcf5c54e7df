"""The gradient of a table, of which only some rows are not zero."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from .arrays import FLOAT32, Array, module_of


@dataclasses.dataclass(frozen=True, eq=False)
class RowGradient:
    """Some rows of a gradient of this shape. A row that is listed twice has the sum."""

    rows: Array
    values: Array
    shape: tuple[int, ...]
    is_coalesced: bool = False
    """Whether the rows are distinct and sorted, and the values C-contiguous float32."""

    @classmethod
    def of_dense(cls, gradient: Array) -> "RowGradient":
        """Take the rows that hold anything but zeros."""
        rows = module_of(gradient).flatnonzero(as_rows(gradient, gradient.shape).any(axis=1))
        return cls(rows, gradient[rows].astype(FLOAT32, "C", copy=False), gradient.shape, True)

    def coalesced(self) -> "RowGradient":
        """Return the same gradient with each row once."""
        if self.is_coalesced:
            return self
        xp = module_of(self.values)
        rows, firsts, places = xp.unique(self.rows, return_index=True, return_inverse=True)
        values = self.values[firsts].astype(FLOAT32, "C", copy=False)
        if len(rows) < len(self.rows):
            is_repeat = xp.ones(len(self.rows), bool)
            is_repeat[firsts] = False
            add_rows(values, places[is_repeat], self.values[is_repeat])
        return RowGradient(rows, values, self.shape, True)

    def dense(self) -> Array:
        summed = self.coalesced()
        array = module_of(self.values).zeros(self.shape, FLOAT32)
        array[summed.rows] = summed.values
        return array

    def __add__(self, other: "RowGradient") -> "RowGradient":
        join = module_of(self.values).concatenate
        rows, values = join([self.rows, other.rows]), join([self.values, other.values])
        return RowGradient(rows, values, self.shape).coalesced()

    def __mul__(self, factor: float) -> "RowGradient":
        return dataclasses.replace(self, values=self.values * FLOAT32.type(factor))


def map_gradient(function: Callable[[Array], Array], gradient: Array | RowGradient | None) -> Array:
    """Copy or move a gradient in any form."""
    if isinstance(gradient, RowGradient):
        rows, values = function(gradient.rows), function(gradient.values)
        return dataclasses.replace(gradient, rows=rows, values=values)
    return None if gradient is None else function(gradient)


def as_rows(array: Array, shape: Sequence[int]) -> Array:
    """Return a C-contiguous array as a matrix, whose rows are those of a table of this shape."""
    return array.reshape(-1, math.prod(shape[1:]))


def add_rows(total: Array, rows: Array, values: Array) -> None:
    """Add values to some rows of a C-contiguous array. A row may be listed several times."""
    # `add.at` is many times as quick on one axis as on two.
    xp, width = module_of(total), math.prod(total.shape[1:])
    places = (rows[:, None] * width + xp.arange(width)).ravel()
    xp.add.at(total.reshape(-1), places, values.astype(FLOAT32, copy=False).ravel())
