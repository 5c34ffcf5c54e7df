"""Hooks that show the tensors which a Paddle layer writes to, for its signature."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from thinc_shims import pytree
from thinc_shims.backend.contract import Backend
from thinc_shims.signatures.adjustments import adjustments_undone
from thinc_shims.signatures.tracer import ModelTrace, Tracer, positional_names

from . import _compat


class PaddleTracer(Tracer):
    sublayer_tables: Mapping[str, str] = {_compat.SUBLAYER_TABLE: ""}
    bookkeeping = _compat.BOOKKEEPING

    def argument_names(self, backend: Backend) -> list[str]:
        return positional_names(backend.module.forward)

    def prepare(self, backend: Any, stack: contextlib.ExitStack) -> None:
        super().prepare(backend, stack)
        layers = backend.module.sublayers(include_self=True)
        stack.enter_context(adjustments_undone(backend, layers))

    @contextlib.contextmanager
    def hooks(self, backend: Any, trace: ModelTrace) -> Iterator[None]:
        given: list[Any] = []
        variables: list[Any] = []

        def before(_layer: Any, args: Any, kwargs: Any) -> None:
            tensors = pytree.leaves((args, kwargs), backend.is_tensor)
            given[:] = [(x, x.inplace_version, backend.to_array(x).copy()) for x in tensors]
            variables[:] = [(x, x.inplace_version) for _, x, _ in backend.variables()]

        def after(*_: Any) -> None:
            trace.written |= {id(x) for x, version in variables if x.inplace_version != version}
            for index, (tensor, version, value) in enumerate(given):
                has_changed = backend.to_array(tensor).tobytes() != value.tobytes()
                if has_changed or tensor.inplace_version != version:
                    trace.written_inputs.append((index, value))

        with contextlib.ExitStack() as stack:
            stack.callback(
                backend.module.register_forward_pre_hook(before, with_kwargs=True).remove
            )
            stack.callback(backend.module.register_forward_post_hook(after).remove)
            yield


TRACER = PaddleTracer()
