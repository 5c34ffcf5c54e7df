"""PyTorch in this process: its backends, devices and threads."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.runtime import Runtime
from thinc_shims.optimizers import threads

from . import _compat
from .backend import TorchBackend, TorchScriptBackend
from .exported import ExportedBackend
from .runner import OnTorch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def share(work: Callable[[], None], count: int) -> None:
    """Run `work` on torch's own threads, which keep spinning after a backward pass."""
    parallel = _compat.openmp_parallel()
    # OpenMP would end the threads that a smaller team leaves out, and torch would start them again.
    if parallel is None or (size := torch.get_num_threads()) > threads.MAX_THREADS:
        threads.share(work, count)
        return
    errors: list[BaseException] = []

    def run(_data: Any) -> None:
        try:
            work()
        except BaseException as error:  # ctypes would only print it.
            errors.append(error)

    parallel(_Work(run), None, size, 0)
    if errors:
        raise errors[0]


class TorchRuntime(Runtime):
    name = "torch"
    pool = threads.Pool(torch.get_num_threads, share)

    def backends(self) -> Sequence[type[Backend]]:
        return TorchScriptBackend, ExportedBackend, TorchBackend

    def backend_in_place(self, backend: Any, module: Any) -> Backend:
        first = next(module.parameters(), None)
        return backend(module, device=None if first is None or first.is_meta else first.device)

    def gpu_count(self) -> int:
        return torch.cuda.device_count()

    def survive_fork(self, backend: OnTorch) -> bool:
        torch.set_num_threads(1)  # The child has none of OpenMP's threads, and would wait for them.
        return backend.device.type == "cpu"


RUNTIME = TorchRuntime()
