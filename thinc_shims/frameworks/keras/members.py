"""A Keras layer's sublayers, variables and seed generators.

They come from Keras's private lists, or else from its public API, with the same paths. Where that
API can't tell the order on which the paths depend, the model is refused.
"""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import keras
from keras.layers import Discretization, IntegerLookup, StringLookup

from . import _compat


def is_stock(layer: keras.Operation) -> bool:
    return type(layer).__module__.startswith("keras.")


def is_functional(layer: keras.Operation) -> bool:
    return isinstance(layer, keras.Function) and isinstance(layer, keras.Model)


def named(layer: keras.Layer) -> Iterator[tuple[str, Any]]:
    """Yield each layer, variable and seed generator among a layer's attributes, with its path."""
    skipped = () if _compat.tracked_lists(layer) else _lists_of_every_layer()
    for key, value in _compat.attributes(layer).items():
        if key not in skipped:
            yield from _nested(key if key.lstrip("_") in vars(layer) else key.lstrip("_"), value)


def _nested(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, keras.Variable | keras.Layer | keras.random.SeedGenerator):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int):
                yield from _nested(f"{name}.{key}", item)


@functools.cache
def _lists_of_every_layer() -> set[str]:
    """Name Keras's own lists, so that one with a new name doesn't become a part of the paths."""
    fields = vars(keras.Layer(name="empty"))
    return {key for key, value in fields.items() if isinstance(value, list)}


def _unique(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())


def _attributes_of_type(layer: keras.Layer, kind: type) -> list[Any]:
    return _unique(item for _, item in named(layer) if isinstance(item, kind))


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    if (listed := _compat.sublayers(layer)) is not None:
        return listed
    if isinstance(layer, keras.Model):
        found = layer.layers
        # Such a subclass lists its attributes before the layers of its graph.
        is_order_unknown = is_functional(layer) and not is_stock(layer)
    else:
        found = _attributes_of_type(layer, keras.Layer)
        # Vocabularies and boundaries are saved by position.
        is_order_unknown = sum(map(_has_adapted_state, found)) > 1
    if is_order_unknown:
        _compat.require_tracked_lists(layer)
    return found


def _has_adapted_state(layer: keras.Layer) -> bool:
    is_adapted = isinstance(layer, IntegerLookup | StringLookup | Discretization)
    return is_adapted or any(map(_has_adapted_state, sublayers(layer)))


def flatten(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """List the layer and then each layer below it, once, in Keras's order."""
    if (listed := _compat.flatten_layers(layer, recursive)) is not None:
        return listed
    found, pending = {id(layer): layer}, deque(sublayers(layer))
    while pending:
        each = pending.popleft()
        if id(each) not in found:
            found[id(each)] = each
            pending.extendleft(sublayers(each) if recursive else ())
    return list(found.values())


def own_variables(layer: keras.Layer) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """List the layer's own weights that were made trainable, and the others."""
    if (listed := _compat.own_variables(layer)) is not None:
        return listed
    below = {id(weight) for each in sublayers(layer) for weight in each.weights}
    below -= set(map(id, _attributes_of_type(layer, keras.Variable)))
    own = [weight for weight in layer.weights if id(weight) not in below]
    if all(weight.trainable for weight in own):
        return own, []
    # Unfreezing a layer is the one public way to tell its frozen weights from its statistics.
    flags = [(each, each.trainable) for each in (*parents_first(layer), *layer.weights)]
    try:
        layer.trainable = False  # TensorFlow skips an assignment that changes nothing.
        layer.trainable = True
        return [x for x in own if x.trainable], [x for x in own if not x.trainable]
    finally:
        for each, flag in flags:
            each.trainable = flag


def parents_first(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yield the layers of a tree, and a shared one again after each of its parents."""
    yield layer
    for each in sublayers(layer):
        yield from parents_first(each)


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    listed = _compat.seed_generators(layer)
    return _attributes_of_type(layer, keras.random.SeedGenerator) if listed is None else listed
