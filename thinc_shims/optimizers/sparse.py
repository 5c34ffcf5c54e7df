"""A step on some rows of a table, which costs nothing for the other rows.

The optimizer takes its usual step on a small tensor of those rows, with their part of its state.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NoReturn

from thinc.optimizers import Optimizer

from thinc_shims.arrays import FLOAT32, Array, aligned_copy, module_of
from thinc_shims.devices import device_of, moved
from thinc_shims.errors import ShimError
from thinc_shims.row_gradient import RowGradient, as_rows

from .table import Key, average_decay


@contextlib.contextmanager
def state_of_rows(optimizer: Optimizer, key: Key, gradient: RowGradient) -> Iterator[None]:
    """Let the optimizer see only the moments of these rows, and no averages of the table."""
    rows, shape, device = gradient.rows, gradient.shape, device_of(gradient.values)
    averages = {} if optimizer.averages is None else optimizer.averages
    whole = [(table, table.get(key)) for table in (optimizer.mom1, optimizer.mom2)]
    average = averages.get(key)
    for state in (*[moments for _, moments in whole], average):
        if state is not None and state.size != math.prod(shape):
            raise ShimError(
                f"The optimizer holds state of size {state.size} for {key[1]!r}, which now has "
                f"shape {shape}. Use a new optimizer after resizing a weight."
            )
    whole = [(table, x if x is None else moved(x, device)) for table, x in whole]
    parts = [x if x is None else as_rows(x, shape)[rows].ravel() for _, x in whole]
    averages.pop(key, None)
    for (table, _), part in zip(whole, parts, strict=True):
        if part is not None:
            table[key] = part
    try:
        yield
    finally:
        for table, moments in whole:
            if key in table:
                if moments is None:
                    moments = module_of(rows).zeros(math.prod(shape), FLOAT32)
                as_rows(moments, shape)[rows] = as_rows(table[key], shape)
                table[key] = moments
        averages.pop(key, None)
        if average is not None:
            averages[key] = average


@dataclasses.dataclass(eq=False)
class RowAverages:
    """The moving average of a table, in a form that a step changes only in the rows it moves.

    While a row rests, the gap between its average and its value only shrinks, by a factor that is
    the same for all rows. So each row has its gap as of its last step, and that step's `clock`.
    """

    gaps: Array
    stamps: Array
    clock: float = 0.0
    """The sum of the logarithms of all factors so far."""

    @classmethod
    def of_dense(cls, average: Array | None, weights: Array) -> "RowAverages":
        """Convert an average of these weights. Without one it is zero, as in Thinc."""
        gaps = -weights.astype(FLOAT32, order="C", copy=False)
        if average is not None:
            gaps += moved(average, device_of(gaps)).reshape(gaps.shape)
        return cls(gaps, module_of(gaps).zeros(len(gaps), "float64"))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gaps.shape

    @property
    def size(self) -> int:
        return self.gaps.size

    def update(self, rows: Array, before: Array, after: Array, count: int) -> None:
        """Follow a table's nth step, which has changed these rows."""
        self.gaps, self.stamps = (moved(x, device_of(after)) for x in (self.gaps, self.stamps))
        decay = average_decay(count)
        self.gaps[rows] = (self._gaps(rows) + (before - after)) * FLOAT32.type(decay)
        self.clock += math.log(decay)
        self.stamps[rows] = self.clock

    def dense(self, weights: Array) -> Array:
        """Return the average, given the weights that are being trained."""
        average = aligned_copy(weights, FLOAT32)
        average += moved(self._gaps(slice(None)), device_of(average))
        return average

    def _gaps(self, rows: Any) -> Array:
        factors = module_of(self.stamps).exp(self.clock - self.stamps[rows]).astype(FLOAT32)
        return self.gaps[rows] * factors.reshape(-1, *[1] * (self.gaps.ndim - 1))

    def __array__(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise ShimError(
            "The average of a sparse table is worked out when it is used. Read it with "
            "parameters(model), inside model.use_params(optimizer.averages)."
        )
