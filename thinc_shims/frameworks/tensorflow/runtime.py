"""TensorFlow in this process: its backends, devices and threads."""

from collections.abc import Sequence

import tensorflow as tf

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.runtime import Runtime
from thinc_shims.optimizers import threads

from . import tensors
from .backend import ModuleBackend
from .saved_model import SavedModelBackend


def _thread_limit() -> int:
    limit = threads.limit()
    return min(limit, tf.config.threading.get_intra_op_parallelism_threads() or limit)


class TensorFlowRuntime(Runtime):
    name = "tensorflow"
    pool = threads.Pool(_thread_limit)

    def backends(self) -> Sequence[type[Backend]]:
        return ModuleBackend, SavedModelBackend

    def gpu_count(self) -> int:
        return tensors.gpu_count()


RUNTIME = TensorFlowRuntime()
