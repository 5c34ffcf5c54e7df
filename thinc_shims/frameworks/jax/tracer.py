"""The names of a JAX model's inputs, for its signature."""

from thinc_shims.backend.contract import Backend
from thinc_shims.signatures.tracer import Tracer, positional_names


class JaxTracer(Tracer):
    def argument_names(self, backend: Backend) -> list[str]:
        return positional_names(getattr(backend.module, "forward", backend.module))


TRACER = JaxTracer()
