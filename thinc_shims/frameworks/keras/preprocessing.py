"""What `adapt` leaves in Keras's preprocessing layers outside their variables."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import keras
from keras.layers import Discretization, IntegerLookup, Normalization

from thinc_shims.backend.trace_cache import IdentityKey

from . import _compat


def constants(layers: Iterable[keras.Layer]) -> Hashable:
    """Return a key that changes when a layer is adapted or loaded, which outdates a graph."""
    return tuple(
        IdentityKey(vars(layer).get(name))
        for layer in layers
        if hasattr(type(layer), "adapt")
        for name in _compat.ADAPTED_CONSTANTS
    )


def _by_path(layers: Iterable[keras.Layer]) -> dict[str, Any]:
    found = [layer for layer in layers if isinstance(layer, IntegerLookup | Discretization)]
    return {f"adapted.{index}": layer for index, layer in enumerate(found)}


def _values(layer: Any) -> list[int] | list[float]:
    if isinstance(layer, IntegerLookup):
        return [int(token) for token in layer.get_vocabulary(include_special_tokens=False)]
    return [float(boundary) for boundary in layer.bin_boundaries or ()]


def state(layers: Iterable[keras.Layer]) -> dict[str, Any]:
    """Return the vocabularies and bin boundaries of these layers, by their positions."""
    return {path: _values(layer) for path, layer in _by_path(layers).items()}


def set_state(layers: Iterable[keras.Layer], saved: Mapping[str, Sequence[Any]]) -> None:
    for path, layer in _by_path(layers).items():
        if path not in saved or saved[path] == _values(layer):
            continue
        if isinstance(layer, IntegerLookup):
            layer.set_vocabulary(saved[path])
        else:
            layer.bin_boundaries = saved[path]


def refresh(layers: Iterable[keras.Layer]) -> None:
    """Update the copies of its variables with which each `Normalization` computes."""
    for layer in layers:
        if isinstance(layer, Normalization):
            _compat.refresh_statistics(layer)
