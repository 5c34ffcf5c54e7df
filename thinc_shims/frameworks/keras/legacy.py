"""The weights that Thinc's TensorFlow shim wrote, which have an order and no paths."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy

from thinc_shims.backend.contract import Backend
from thinc_shims.errors import UNCHANGED, LoadError
from thinc_shims.shims.serialization import LegacyReader, SavedShim
from thinc_shims.storage.legacy import KerasH5

from . import members
from .files import h5_weights


class KerasReader(LegacyReader):
    """The reader of the h5 data, or the name and list of weights, that Thinc saved."""

    def read(self, old: Any) -> SavedShim:
        if isinstance(old, KerasH5):
            return SavedShim(
                old.framework,
                architecture={"kind": "h5", "data": old.data},
                unnamed=lambda backend: _from_h5(backend, old.data),
            )
        return SavedShim(
            old.framework,
            architecture={"kind": "recipe", "name": old.name, "args": [], "kwargs": {}},
            unnamed=lambda backend: _from_list(backend, old.weights),
        )


READER = KerasReader()


def _from_h5(backend: Backend, data: bytes) -> dict[str, numpy.ndarray]:
    _require_built(backend)
    return _by_path(backend, backend.module.weights, h5_weights(data, backend.module))


def _from_list(backend: Backend, arrays: Sequence[numpy.ndarray]) -> dict[str, numpy.ndarray]:
    _require_built(backend)
    variables = list({id(each): each for each in _in_keras2_order(backend.module)}.values())
    if len(variables) != len(arrays):
        raise LoadError(
            f"{len(arrays)} weights were saved, but the model has {len(variables)}. Build the "
            f"model as it was when it was saved. {UNCHANGED}"
        )
    return _by_path(backend, variables, arrays)


def _require_built(backend: Backend) -> None:
    if backend.is_lazy():
        raise LoadError(
            "The model is not built, and Thinc's bytes don't say what input it takes. Call "
            "initialize(X) before loading, or decorate the class with keras_subclass."
        )


def _in_keras2_order(layer: keras.Layer) -> Iterator[keras.Variable]:
    """Yield the weights in the order of Keras 2's `get_weights`.

    A model lists its layers' weights and then its own. A layer lists its trainable ones first.
    """
    if not isinstance(layer, keras.Model):
        yield from sorted(layer.weights, key=lambda variable: not variable.trainable)
        return
    for each in layer.layers:
        yield from _in_keras2_order(each)
    for variables in members.own_variables(layer):
        yield from variables


def _by_path(backend: Backend, variables: Sequence[Any], arrays: Sequence[Any]) -> dict[str, Any]:
    values = {id(variable): array for variable, array in zip(variables, arrays, strict=True)}
    return {path: values[id(each)] for path, each, _ in backend.variables() if id(each) in values}
