"""The backends for JAX. A plain function needs no Flax."""

from importlib.util import find_spec

from ..backend import Backend
from .function import FunctionBackend
from .tensors import gpu_count as gpu_count

BACKENDS: tuple[type[Backend], ...] = (FunctionBackend,)

if find_spec("flax") is not None:
    from .linen import LinenBackend
    from .nnx import NnxBackend

    BACKENDS = (NnxBackend, LinenBackend, FunctionBackend)
