"""Paddle in this process: its backend, devices and threads."""

from collections.abc import Sequence

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.runtime import Runtime

from . import _compat, tensors
from .backend import PaddleBackend


class PaddleRuntime(Runtime):
    name = "paddle"

    def backends(self) -> Sequence[type[Backend]]:
        return (PaddleBackend,)

    def gpu_count(self) -> int:
        return tensors.gpu_count()

    def survive_fork(self, backend: Backend) -> bool:
        # The child has none of OpenMP's threads, and would wait for them.
        return _compat.use_one_thread() and backend.gpu_id is None


RUNTIME = PaddleRuntime()
