"""Arrays between the ranks of a `torch.distributed` job."""

import atexit
import contextlib
import datetime
import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
import torch.distributed as dist

from thinc_shims.arrays import Array
from thinc_shims.errors import ShimError

# Messages go over gloo on a GPU too: it raises an error for a lost rank, where NCCL aborts.
_WITH_NCCL = "cpu:gloo,cuda:nccl"


class Group:
    """All ranks, on connections of our own, so that the script's collectives can't cross ours."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()
        backend = _WITH_NCCL if "nccl" in dist.get_backend_config() else "gloo"
        with self._talking():
            self._group = dist.new_group(
                backend=backend, timeout=datetime.timedelta(seconds=timeout)
            )

    def gather(self, array: numpy.ndarray) -> numpy.ndarray:
        """Return each rank's array as a row. They must have one shape."""
        rows = numpy.empty((self.size, *array.shape), array.dtype)
        with self._talking():
            dist.all_gather([*map(torch.from_numpy, rows)], torch.tensor(array), self._group)
        return rows

    def gather_bytes(self, data: bytes) -> list[bytes]:
        sizes = self.gather(numpy.array([len(data)], "int64"))[:, 0]
        rows = self.gather(numpy.frombuffer(data.ljust(sizes.max() + 1), "uint8"))
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def gather_json(self, value: Any) -> list[Any]:
        # torch's own all_gather_object would unpickle what comes from the network.
        return [*map(json.loads, self.gather_bytes(json.dumps(value).encode()))]

    def broadcast(self, array: Array, source: int) -> None:
        with self._talking():
            dist.broadcast(torch.from_dlpack(array), source, self._group)

    def add_up(self, arrays: Iterable[Array]) -> None:
        """Sum each array over the ranks, in place. One travels while the next is being made."""
        pending = []
        for array in arrays:
            with self._talking():
                tensor = torch.from_dlpack(array)
                pending.append(dist.all_reduce(tensor, group=self._group, async_op=True))
        with self._talking():
            for work in pending:
                work.wait()

    def close(self) -> None:
        """Destroy the group.

        Gloo's threads can abort a process that ends while they are alive.
        """
        with contextlib.suppress(ValueError):  # The script has destroyed all groups itself.
            dist.destroy_process_group(self._group)
        del self._group

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ShimError(
                f"Rank {self.rank} lost the other ranks: one has ended, or was silent for "
                f"{self.timeout:g} seconds. Look for an error in their output. Every rank must "
                "take the same number of steps, and a longer pause needs a longer timeout.\n"
                f"{error}"
            ) from error


def join(timeout: float, launched: bool) -> Group | None:
    """Return the ranks of the process group, and start it if a launcher has described one."""
    if not dist.is_available():
        if launched:
            raise ShimError("This build of torch has no torch.distributed. Install one that has.")
        return None
    if not dist.is_initialized():
        if not launched:
            return None
        _start(timeout)
    return _group(dist.group.WORLD, timeout)


@functools.cache
def _group(_world: Any, timeout: float) -> Group:
    group = Group(timeout)
    atexit.register(group.close)
    return group


def _start(timeout: float) -> None:
    # NCCL connects on first use, so a model on the CPU never touches it.
    backend = _WITH_NCCL if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    try:
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
    except (RuntimeError, ValueError) as error:
        raise ShimError(
            "WORLD_SIZE is set, but the ranks couldn't meet. Start them all with torchrun within "
            f"{timeout:g} seconds, or unset WORLD_SIZE to run one process.\n{error}"
        ) from error
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
