"""Hooks that show what a Keras model does, for its signature."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from thinc_shims.signatures.tracer import ModelTrace, Tracer, noting_loss

from .runtime import BELOW

_BELOW: Tracer = BELOW.tracer


class KerasTracer(Tracer):
    sublayer_tables: Mapping[str, str] = {**_BELOW.sublayer_tables, "_layers": "layers."}
    bookkeeping = (*_BELOW.bookkeeping, "_losses", "_functional", "_operations", "eg_")

    def prepare(self, backend: Any, stack: contextlib.ExitStack) -> None:
        _BELOW.prepare(backend, stack)

    @contextlib.contextmanager
    def hooks(self, backend: Any, trace: ModelTrace) -> Iterator[None]:
        with noting_loss(backend, trace), _BELOW.hooks(backend, trace):
            yield

    def sublayers(self, table: Any) -> Any:
        if not isinstance(table, list):
            return table
        # As in the paths of the variables.
        return [layer for layer in table if not isinstance(layer, keras.layers.InputLayer)]


TRACER = KerasTracer()
