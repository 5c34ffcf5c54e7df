"""Making each token's vector of those of its word pieces, which come in any number of parts."""

from collections.abc import Callable
from typing import Any

import numpy

from thinc_shims.arrays import Array

POOLINGS = ("mean", "first", "max")


class Pooling:
    """The vectors of a batch's tokens. One that has no piece gets zeros."""

    def __init__(self, ops: Any, how: str, tokens: numpy.ndarray, shape: tuple[int, int]) -> None:
        """Start with no piece. `tokens` has the position of each piece's token, in order.

        Besides `POOLINGS`, `how` may be "last" or "sum", which other packages' encoders have.
        """
        self.ops, self.is_max, self.tokens = ops, how == "max", tokens
        self.vectors: Array = ops.alloc2f(*shape)
        counts = numpy.bincount(tokens, minlength=shape[0]).astype("float32")
        self.shares = 1 / counts[tokens]
        if how in ("first", "last"):
            steps = (
                numpy.diff(tokens, prepend=-1) if how == "first" else numpy.diff(tokens, append=-1)
            )
            self.shares = (steps != 0).astype("float32")
        elif how == "sum":
            self.shares = numpy.ones_like(self.shares)
        elif self.is_max:
            self.vectors[ops.asarray1i(tokens)] = -numpy.inf

    def add(self, pieces: numpy.ndarray, rows: Array) -> None:
        """Take in the rows of the pieces at these positions."""
        ops, tokens = self.ops, self.ops.asarray1i(self.tokens[pieces])
        if self.is_max:
            ops.xp.maximum.at(self.vectors, tokens, rows)
        else:
            ops.scatter_add(
                self.vectors, tokens, rows * ops.asarray1f(self.shares[pieces])[:, None]
            )

    def backprop_to(self, pieces: numpy.ndarray, rows: Array) -> Callable[[Array], Array]:
        """Return the map from the vectors' gradient to that of these rows, once all are in."""
        tokens = self.ops.asarray1i(self.tokens[pieces])
        if self.is_max:
            is_max = (rows == self.vectors[tokens]).astype("float32")
            ties = self.ops.xp.zeros_like(self.vectors)
            self.ops.scatter_add(ties, tokens, is_max)
            shares = is_max / self.ops.xp.maximum(ties[tokens], 1)
        else:
            shares = self.ops.asarray1f(self.shares[pieces])[:, None]
        return lambda d_vectors: d_vectors[tokens] * shares
