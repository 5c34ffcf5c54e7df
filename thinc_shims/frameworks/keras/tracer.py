"""Hooks that show what a Keras model does, for its signature."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from thinc_shims.signatures.tracer import ModelTrace, Tracer, noting_loss

from . import _compat
from .runtime import BELOW

_BELOW: Tracer = BELOW.tracer


class KerasTracer(Tracer):
    sublayer_tables: Mapping[str, str] = {
        **_BELOW.sublayer_tables,
        _compat.SUBLAYER_TABLE: "layers.",
    }
    bookkeeping = (*_BELOW.bookkeeping, *_compat.UNTRACED, "eg_")

    def prepare(self, backend: Any, stack: contextlib.ExitStack) -> None:
        _BELOW.prepare(backend, stack)

    @contextlib.contextmanager
    def hooks(self, backend: Any, trace: ModelTrace) -> Iterator[None]:
        with noting_loss(backend, trace), _BELOW.hooks(backend, trace):
            yield

    def sublayers(self, table: Any) -> Any:
        if not isinstance(table, list):
            return table
        # The paths of the variables don't count input layers either.
        return [layer for layer in table if not isinstance(layer, keras.layers.InputLayer)]


TRACER = KerasTracer()
