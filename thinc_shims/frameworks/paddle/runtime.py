"""Paddle in this process: its backend, devices and threads."""

from collections.abc import Sequence

import paddle

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.runtime import Runtime

from . import tensors
from .backend import PaddleBackend


class PaddleRuntime(Runtime):
    name = "paddle"

    def backends(self) -> Sequence[type[Backend]]:
        return (PaddleBackend,)

    def gpu_count(self) -> int:
        return tensors.gpu_count()

    def survive_fork(self, backend: Backend) -> bool:
        # The child has none of OpenMP's threads, and would wait for them.
        paddle.base.core.set_num_threads(1)
        return backend.gpu_id is None


RUNTIME = PaddleRuntime()
