"""The names of a graph's inputs, for its signature."""

from typing import Any

from thinc_shims.signatures.tracer import Tracer


class OnnxTracer(Tracer):
    def argument_names(self, backend: Any) -> list[str]:
        return [each.name for each in backend.module.inputs]


TRACER = OnnxTracer()
