"""Running work on torch's own threads, which keep spinning on the cores after a backward pass."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from ...optimizers import threads

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# Through torch's library, so that it is the OpenMP runtime which torch uses.
_parallel: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def share(work: Callable[[], None], count: int) -> None:
    """As `optimizers.threads.share`."""
    # OpenMP would end the threads that a smaller team leaves out, and torch would start them again.
    if _parallel is None or (size := torch.get_num_threads()) > threads.MAX_THREADS:
        threads.share(work, count)
        return
    errors: list[BaseException] = []

    def run(_data: Any) -> None:
        try:
            work()
        except BaseException as error:  # ctypes would only print it.
            errors.append(error)

    _parallel(_Work(run), None, size, 0)
    if errors:
        raise errors[0]
