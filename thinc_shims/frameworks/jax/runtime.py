"""JAX in this process: its backends and devices."""

import sys
from collections.abc import Sequence

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.runtime import Runtime

from . import tensors
from .backend import FunctionBackend


class JaxRuntime(Runtime):
    name = "jax"

    def backends(self) -> Sequence[type[Backend]]:
        # Whoever has a model of one of these libraries has imported it.
        found: list[type[Backend]] = []
        if sys.modules.get("flax"):
            from .linen import LinenBackend
            from .nnx import NnxBackend

            found += [NnxBackend, LinenBackend]
        if sys.modules.get("equinox"):
            from .equinox import EquinoxBackend

            found.append(EquinoxBackend)
        if sys.modules.get("haiku"):
            from .haiku import HaikuBackend

            found.append(HaikuBackend)
        return *found, FunctionBackend

    def gpu_count(self) -> int:
        return tensors.gpu_count()


RUNTIME = JaxRuntime()
