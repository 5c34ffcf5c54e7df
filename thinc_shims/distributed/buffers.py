"""Finding the buffers that a rank has changed, with one wait for a GPU however many they are."""

from collections.abc import Sequence
from typing import Any

import numpy

from thinc_shims.arrays import Array, is_float, module_of, on, on_host
from thinc_shims.devices import device_of

from .buckets import as_bytes

# How good a rank's value of a buffer is. The first rank with the best one gives it to all.
NON_FINITE, SAME, CHANGED = range(3)

# A larger buffer is compared alone, which takes less memory.
_MAX_JOINED = 2**16


class AgreedBuffers:
    """A copy of the values that all ranks last had, joined by type and device."""

    def __init__(self, values: Sequence[Array]) -> None:
        groups: dict[Any, list[int]] = {}
        for index, value in enumerate(values):
            if value.size:
                key = (value.dtype, device_of(value)) if value.size <= _MAX_JOINED else index
                groups.setdefault(key, []).append(index)
        self._groups = [(indices, _joined(values, indices)) for indices in groups.values()]

    def grades(self, values: Sequence[Array]) -> list[int]:
        """Grade the same buffers as they are now."""
        totals = [_totals(values, indices, agreed) for indices, agreed in self._groups]
        grades = [SAME] * len(values)
        for (indices, _), found in zip(self._groups, on_host(totals), strict=True):
            counts = numpy.diff(found, prepend=0).T
            for index, (changed, non_finite) in zip(indices, counts, strict=True):
                grades[index] = SAME if not changed else NON_FINITE if non_finite else CHANGED
        return grades


def _joined(values: Sequence[Array], indices: list[int]) -> Array:
    return module_of(values[indices[0]]).concatenate([values[index].ravel() for index in indices])


def _totals(values: Sequence[Array], indices: list[int], agreed: Array) -> Array:
    """Return running counts of the changed and of the non-finite values, at each buffer's end."""
    now, xp = _joined(values, indices), module_of(agreed)
    changed = (as_bytes(now) != as_bytes(agreed)).reshape(len(now), -1).any(axis=1)
    flags = xp.stack([changed, ~xp.isfinite(now) if is_float(now.dtype) else changed & False])
    if len(indices) == 1:
        return flags.sum(axis=1, keepdims=True)
    ends = numpy.cumsum([values[index].size for index in indices])
    return flags.cumsum(axis=1)[:, on(xp, ends - 1)]
