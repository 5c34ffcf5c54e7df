"""What `adapt` leaves in Keras's preprocessing layers outside their variables."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import keras
from keras.layers import Discretization, IntegerLookup, Normalization, StringLookup

from thinc_shims.backend.trace_cache import IdentityKey
from thinc_shims.errors import LoadError

from . import _compat

LOOKUPS = (IntegerLookup, StringLookup)
"""The layers that have a vocabulary. A `TextVectorization` holds one of them."""

# Each kind of state counts its own layers. The first release saved only that of "adapted".
_ADAPTED, _VOCABULARY, _IDF = "adapted", "vocabulary", "idf_weights"


def constants(layers: Iterable[keras.Layer]) -> Hashable:
    """Return a key that changes when a layer is adapted or loaded, which outdates a graph."""
    names = _compat.ADAPTED_CONSTANTS
    return tuple([IdentityKey(vars(layer).get(name)) for layer in layers for name in names])


def _by_path(layers: Iterable[keras.Layer]) -> dict[str, Any]:
    layers = list(layers)
    kinds = {
        _ADAPTED: [x for x in layers if isinstance(x, IntegerLookup | Discretization)],
        _VOCABULARY: [x for x in layers if isinstance(x, StringLookup)],
        _IDF: [x for x in layers if isinstance(x, LOOKUPS) and x.output_mode == "tf_idf"],
    }
    return {f"{kind}.{i}": x for kind, found in kinds.items() for i, x in enumerate(found)}


def added_later(layers: Iterable[keras.Layer]) -> list[str]:
    return [path for path in _by_path(layers) if not path.startswith(_ADAPTED)]


def _values(path: str, layer: Any) -> list[Any]:
    if path.startswith(_IDF):
        return _compat.idf_weights(layer)
    if isinstance(layer, Discretization):
        return [float(boundary) for boundary in layer.bin_boundaries or ()]
    tokens = layer.get_vocabulary(include_special_tokens=False)
    return list(map(int if isinstance(layer, IntegerLookup) else str, tokens))


def state(layers: Iterable[keras.Layer]) -> dict[str, Any]:
    """Return the vocabularies, idf weights and bin boundaries of these layers, by position."""
    return {path: _values(path, layer) for path, layer in _by_path(layers).items()}


def set_state(layers: Iterable[keras.Layer], saved: Mapping[str, Sequence[Any]]) -> None:
    found = _by_path(layers)
    idf_paths = {id(layer): path for path, layer in found.items() if path.startswith(_IDF)}
    for path, layer in found.items():
        if path.startswith(_IDF):
            continue
        paths = [path, *filter(None, [idf_paths.get(id(layer))])]
        own = [_values(each, layer) for each in paths]
        new: list[Any] = [saved.get(each, old) for each, old in zip(paths, own, strict=True)]
        if new == own:
            continue
        if isinstance(layer, Discretization):
            layer.bin_boundaries = new[0]
        elif isinstance(new[0], list):  # Keras would take a string for the path of a file.
            _set_vocabulary(layer, *new)
        else:
            raise LoadError(f"The saved {path!r} is a {type(new[0]).__name__}, and not a list.")


def _set_vocabulary(layer: Any, tokens: list[Any], idf_weights: list[float] | None = None) -> None:
    if not tokens:
        _compat.clear_vocabulary(layer)
        return
    # With its special tokens in front, Keras takes their idf weights too, and none of the others
    # for a special token.
    special = layer.get_vocabulary()[: -len(layer.get_vocabulary(False)) or None]
    vocabulary = [*special, *tokens]
    if idf_weights is not None:  # Beyond the vocabulary they are padding.
        idf_weights = idf_weights[: len(vocabulary)] or [1.0] * len(vocabulary)
    layer.set_vocabulary(vocabulary, idf_weights)
    _compat.record_vocabulary(layer, vocabulary, idf_weights)


def refresh(layers: Iterable[keras.Layer]) -> None:
    """Update the copies of its variables with which each `Normalization` computes."""
    for layer in layers:
        if isinstance(layer, Normalization):
            _compat.refresh_statistics(layer)
