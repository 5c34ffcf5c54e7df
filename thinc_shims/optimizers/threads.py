"""Helper threads for the kernels, which sleep between steps and leave the cores to the model."""

import concurrent.futures
import os
from collections.abc import Callable
from typing import NamedTuple

# The kernels wait for memory, and more threads than this get no more of it.
MAX_THREADS = 8


class _Helpers:
    pool = concurrent.futures.ThreadPoolExecutor(MAX_THREADS - 1, "thinc-shims")

    @classmethod
    def renew(cls) -> None:
        cls.pool = concurrent.futures.ThreadPoolExecutor(MAX_THREADS - 1, "thinc-shims")


if hasattr(os, "register_at_fork"):  # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_Helpers.renew)


def limit() -> int:
    """Count the cores that this process may use, or fewer if the environment says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # OpenMP takes a list, with a number for each level of nesting.
    asked = [os.environ.get(x, "").split(",")[0] for x in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")]
    return max(1, min([cores or 1, *(int(x) for x in asked if x.strip().isdecimal())]))


def share(work: Callable[[], None], count: int) -> None:
    """Call `work` here, and in up to `count - 1` helpers if they wake before it is finished."""
    helping = [_Helpers.pool.submit(work) for _ in range(min(count, MAX_THREADS) - 1)]
    try:
        work()
    finally:
        for future in helping:
            if not future.cancel():
                future.result()


class Pool(NamedTuple):
    """The threads that a step may use. A framework may have a limit, or threads, of its own."""

    limit: Callable[[], int] = limit
    share: Callable[[Callable[[], None], int], None] = share


POOL = Pool()
