"""onnxruntime in this process."""

from collections.abc import Iterator, Sequence

import onnxruntime

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.runtime import Runtime

from .backend import OnnxBackend
from .sessions import has_gpu_provider


class OnnxRuntime(Runtime):
    name = "onnx"

    def backends(self) -> Sequence[type[Backend]]:
        return (OnnxBackend,)

    def describe(self) -> Iterator[str]:
        yield f"onnxruntime {onnxruntime.__version__}"
        yield "with CUDA" if has_gpu_provider() else "CPU only"

    def survive_fork(self, backend: Backend) -> bool:
        return backend.gpu_id is None


RUNTIME = OnnxRuntime()
