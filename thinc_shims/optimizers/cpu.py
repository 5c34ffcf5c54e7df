"""The two passes of the fused step on the CPU."""

import functools
from typing import Any

import numpy

from . import kernels, threads
from .table import Shared

# Waking a thread takes as long as a few blocks do.
_BLOCKS_FOR_A_THREAD = 8


class Passes:
    """The passes over a table of tensors, whose addresses may change but not their sizes."""

    pool = threads.POOL

    def __init__(self, table: numpy.ndarray) -> None:
        self._table = table
        self._firsts = kernels.first_blocks(table, kernels.BLOCK)
        self._blocks = int(self._firsts[-1])
        self._sums, self._counter = numpy.empty(self._blocks), numpy.zeros(1, numpy.int64)
        # The count of blocks would mislead, since each tiny tensor has one.
        useful = self._blocks > len(table) and table[:, 0].sum() // kernels.BLOCK
        self._useful_threads = int(useful // _BLOCKS_FOR_A_THREAD)

    def squares(self, penalties: numpy.ndarray) -> list[float]:
        """Return the squared norm of each gradient, with its multiple of the weights added."""
        sums = self._sums
        self._run(kernels.squares, penalties, sums)
        if self._blocks > len(self._table):
            sums = numpy.add.reduceat(sums, self._firsts[:-1])
        return sums.tolist()

    def update(self, states: numpy.ndarray, settings: numpy.ndarray, shared: Shared) -> None:
        self._run(kernels.update, states, settings, *shared)

    def _run(self, kernel: Any, *arguments: Any) -> None:
        self._counter[0] = 0
        arguments = (self._counter, self._table, self._firsts, *arguments)
        if self._useful_threads > 1 and (count := min(self._useful_threads, self.pool.limit())) > 1:
            self.pool.share(functools.partial(kernel, *arguments), count)
        else:
            kernel(*arguments)
