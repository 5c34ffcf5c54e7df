"""The contract for the way in which another package's encoder reads documents."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from thinc_shims.arrays import Array


class Reading(NamedTuple):
    """A batch of documents as the encoder's inputs, with the way from its outputs to the tokens."""

    windows: list[numpy.ndarray]
    """The ids of the word pieces in each of the encoder's inputs."""

    tokens: numpy.ndarray
    """For each row that `rows` gives, the position of its token in the batch, in rising order."""

    rows: Callable[[list[Array]], Array]
    """The map from the windows' outputs to the rows that are pooled."""


Reader = Callable[[Sequence[Any]], Reading]
