"""The two passes of the fused step on the CPU."""

import functools
from typing import Any

import numpy

from . import kernels, threads
from .table import Shared

# Waking a thread takes as long as a few blocks do.
_BLOCKS_FOR_A_THREAD = 8


class Passes:
    def __init__(self, table: numpy.ndarray, pool: threads.Pool) -> None:
        self._table, self._pool = table, pool
        self._firsts = kernels.first_blocks(table, kernels.BLOCK)
        self._blocks = int(self._firsts[-1])
        # The count of blocks would mislead, since each tiny tensor has one.
        useful = self._blocks > len(table) and table[:, 0].sum() // kernels.BLOCK
        self._threads = min(useful // _BLOCKS_FOR_A_THREAD, pool.limit()) if useful else 1

    def squares(self, penalties: numpy.ndarray) -> list[float]:
        """Return the squared norm of each gradient, with its multiple of the weights added."""
        sums = numpy.empty(self._blocks)
        self._run(kernels.squares, penalties, sums)
        if self._blocks > len(self._table):
            sums = numpy.add.reduceat(sums, self._firsts[:-1])
        return sums.tolist()

    def update(self, states: numpy.ndarray, settings: numpy.ndarray, shared: Shared) -> None:
        self._run(kernels.update, states, settings, *shared)

    def _run(self, kernel: Any, *arguments: Any) -> None:
        arguments = (numpy.zeros(1, numpy.int64), self._table, self._firsts, *arguments)
        if self._threads > 1:
            self._pool.share(functools.partial(kernel, *arguments), int(self._threads))
        else:
            kernel(*arguments)
