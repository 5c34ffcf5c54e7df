"""The two passes of the fused step on a GPU, on CuPy's current stream.

For a wrapped model the host waits once between them, to learn whether the gradients are finite.
Thinc's own layers are stepped tensor by tensor, and there the second pass finds that out itself.
"""

import functools
from importlib import resources
from typing import Any

import cupy
import numpy

from .kernels import first_blocks
from .table import Shared

# These must be as in kernels.cu.
_BLOCK, _THREADS = 4096, 256

_NULL = numpy.uint64(0)


@functools.cache
def _kernel(name: str, _device: int) -> Any:
    """Compile a kernel. CuPy keeps the compiled code on disk."""
    return cupy.RawKernel(resources.files(__package__).joinpath("kernels.cu").read_text(), name)


class Passes:
    def __init__(self, table: numpy.ndarray, device: int) -> None:
        self._device = device
        self._firsts = first_blocks(table, _BLOCK)
        self._blocks = int(self._firsts[-1])
        self._tensors = (*_uploaded(table, self._firsts), numpy.int32(len(table)))

    def squares(self, penalties: numpy.ndarray) -> list[float]:
        """Return the squared norm of each gradient, with its multiple of the weights added."""
        return numpy.add.reduceat(self._sums(penalties).get(), self._firsts[:-1]).tolist()

    def _sums(self, penalties: numpy.ndarray) -> Any:
        sums = cupy.empty(self._blocks, numpy.float64)
        # Most steps have no penalty, and a null pointer saves them an upload.
        self._launch("squares", cupy.asarray(penalties) if penalties.any() else _NULL, sums)
        return sums

    def square(self, penalties: numpy.ndarray) -> Any:
        """Sum the squares of a table's one gradient, and leave the answer on the GPU."""
        sums = self._sums(penalties)
        return sums if len(sums) == 1 else sums.sum(keepdims=True)

    def update(
        self,
        states: numpy.ndarray,
        settings: numpy.ndarray,
        shared: Shared,
        square: Any = _NULL,
        clip: float = 0.0,
    ) -> None:
        """Step the tensors. Given its `square`, the GPU clips one, or skips it if not finite."""
        numbers = (*map(numpy.float32, shared), square, numpy.float64(clip))
        self._launch("update", *_uploaded(states, settings), *numbers)

    def _launch(self, name: str, *arguments: Any) -> None:
        _kernel(name, self._device)((self._blocks,), (_THREADS,), (*self._tensors, *arguments))


def _uploaded(first: numpy.ndarray, second: numpy.ndarray) -> tuple[Any, Any]:
    """Upload two arrays in one transfer. The first is of int64, so the second starts aligned."""
    both = cupy.asarray(numpy.frombuffer(first.tobytes() + second.tobytes(), numpy.uint8))
    return both, both[first.nbytes :]
