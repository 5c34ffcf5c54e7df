"""JAX in this process: its backends and devices."""

from collections.abc import Sequence
from importlib.util import find_spec

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.runtime import Runtime

from . import tensors
from .backend import FunctionBackend


class JaxRuntime(Runtime):
    name = "jax"

    def backends(self) -> Sequence[type[Backend]]:
        if find_spec("flax") is None:  # A plain function needs no Flax.
            return (FunctionBackend,)
        from .linen import LinenBackend
        from .nnx import NnxBackend

        return NnxBackend, LinenBackend, FunctionBackend

    def gpu_count(self) -> int:
        return tensors.gpu_count()


RUNTIME = JaxRuntime()
