"""Hooks that show whether a TensorFlow model adds a loss, for its signature."""

import contextlib
from typing import Any

from thinc_shims.signatures.tracer import ModelTrace, Tracer, noting_loss

from . import _compat


class TensorFlowTracer(Tracer):
    bookkeeping = (_compat.BOOKKEEPING,)

    def hooks(self, backend: Any, trace: ModelTrace) -> contextlib.AbstractContextManager[Any]:
        return noting_loss(backend, trace)


TRACER = TensorFlowTracer()
