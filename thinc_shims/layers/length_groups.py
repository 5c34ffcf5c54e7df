"""Cutting a batch of sequences into groups of like length, which need little padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy


class Costs(NamedTuple):
    """What running a model costs, in padded steps."""

    call: int
    """The cost of one more call."""

    most: float
    """The most steps in a call, unless one item alone has more."""


def costs(is_train: bool, on_gpu: bool) -> Costs:
    """Return the costs of a small transformer. Training holds all its graphs, so it has no limit.

    A GPU needs far larger calls to be busy. Its figures are estimates.
    """
    if on_gpu:
        return Costs(4096, numpy.inf if is_train else 32_768)
    return Costs(120, numpy.inf) if is_train else Costs(40, 2048)


def length_groups(lengths: Sequence[int], cost: Costs) -> list[list[int]]:
    """Return the indices of each group's items, longest first, so that the whole cost is least."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    steps = numpy.array([lengths[index] for index in order])
    # Only where the length drops is a cut worth its call. Equal items are divided afterwards.
    starts = numpy.flatnonzero(numpy.diff(steps, prepend=-1))
    widths = steps[starts]
    rows = numpy.clip(cost.most / numpy.maximum(widths, 1), 1, len(order)).astype(int)
    bounds = [*starts.tolist(), len(order)]
    least, begins = numpy.zeros(len(bounds)), [0] * len(bounds)
    for end in range(1, len(bounds)):
        counts = bounds[end] - starts[:end]
        totals = least[:end] + counts * widths[:end] + cost.call * -(-counts // rows[:end])
        begins[end] = int(totals.argmin())
        least[end] = totals[begins[end]]
    groups: list[list[int]] = []
    end = len(bounds) - 1
    while end:
        begin = begins[end]
        chosen = order[bounds[begin] : bounds[end]]
        calls = -(-len(chosen) // rows[begin])
        groups[:0] = [part.tolist() for part in numpy.array_split(chosen, calls)]
        end = begin
    return groups
