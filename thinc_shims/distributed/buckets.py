"""Many tensors in a few large messages."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from thinc_shims.arrays import FLOAT32, Array, aligned_empty, check_numeric, module_of, on
from thinc_shims.devices import device_of
from thinc_shims.tree import Weight

# With several, one travels while the next is filled. None is so small that latency counts.
_BUCKETS = 8
MIN_BUCKET_SIZE = 2**20


def buckets(tensors: Sequence[Weight]) -> Iterator[list[int]]:
    """Yield the tensors' positions, in groups that are on one device and about fill a message."""
    full = max(MIN_BUCKET_SIZE, sum(tensor.value.size for tensor in tensors) / _BUCKETS)
    for on_cpu in (True, False):
        bucket, size = [], 0
        for index, tensor in enumerate(tensors):
            if isinstance(tensor.value, numpy.ndarray) == on_cpu and tensor.value.size:
                bucket.append(index)
                size += tensor.value.size
                if size >= full:
                    yield bucket
                    bucket, size = [], 0
        if bucket:
            yield bucket


def as_bytes(array: Array) -> Array:
    check_numeric(array, "A variable of the model")
    return module_of(array).ascontiguousarray(array).reshape(-1).view("uint8")


def broadcast(group: Any, tensors: Sequence[Weight], source: int) -> None:
    """Give every rank the values of the rank `source`, bit for bit."""
    for bucket in buckets(tensors):
        chosen = [tensors[index] for index in bucket]
        xp = module_of(chosen[0].value)
        message = xp.concatenate([as_bytes(tensor.value) for tensor in chosen])
        group.broadcast(message, source)
        start = 0
        for tensor in chosen if group.rank != source else ():
            old = tensor.value
            part = message[start : start + old.nbytes].copy()  # The copy is aligned for its type.
            tensor.assign(part.view(old.dtype).reshape(old.shape))
            start += old.nbytes


class GradientBuckets:
    """Flat float32 memory with a fixed place for each tensor's gradient."""

    def __init__(self, tensors: Sequence[Weight]) -> None:
        self._buckets: list[tuple[Array, dict[int, Array]]] = []
        for bucket in buckets(tensors):
            values = [tensors[index].value for index in bucket]
            ends = list(itertools.accumulate(value.size for value in values))
            xp = module_of(values[0])
            flat = aligned_empty((ends[-1],), FLOAT32, device_of(values[0]))
            views = xp.split(flat, ends[:-1])
            shaped = [view.reshape(x.shape) for view, x in zip(views, values, strict=True)]
            self._buckets.append((flat, dict(zip(bucket, shaped, strict=True))))

    def add_up(
        self, group: Any, gradients: Sequence[Array | None], wanted: Sequence[bool], scale: float
    ) -> dict[int, Array]:
        """Return, by position, `scale` times the sum over the ranks of each wanted gradient."""
        totals = {}

        def filled() -> Iterator[Array]:
            for flat, views in self._buckets:
                if not any(wanted[index] for index in views):
                    continue
                xp = module_of(flat)
                for index, view in views.items():
                    if (gradient := gradients[index]) is None:
                        view.fill(0)
                    else:
                        gradient = on(xp, gradient).astype(FLOAT32, copy=False)
                        xp.multiply(gradient.reshape(view.shape), scale, out=view)
                    if wanted[index]:
                        totals[index] = view
                yield flat

        group.add_up(filled())
        return totals
