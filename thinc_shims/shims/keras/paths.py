"""Paths for Keras's variables that are the same in every instance of a model.

Keras's own names carry process-wide counters. These follow attributes and positions instead.
"""

from collections.abc import Iterator
from typing import Any

import keras

from ..backend import Kind, Variable
from .calling import is_graph

_BOOKKEEPING = {
    "_layers",
    "_modules",
    "_trainable_variables",
    "_non_trainable_variables",
    "_seed_generators",
}


def variable_paths(layer: keras.Layer, prefix: str = "") -> Iterator[Variable]:
    """Each variable with the kind that it has while it is not trainable."""
    attributes: dict[int, list[str]] = {}
    # Under torch, the layers that are attributes lie in `_modules`.
    for key, value in (vars(layer) | vars(layer).get("_modules", {})).items():
        if key not in _BOOKKEEPING and not key.startswith("_self_"):
            short = key if key.lstrip("_") in vars(layer) else key.lstrip("_")
            for name, item in _attributes(short, value):
                attributes.setdefault(id(item), []).append(name)

    def paths(group: str, index: int, item: Any) -> list[str]:
        return [prefix + name for name in attributes.get(id(item), [f"_{group}.{index}"])]

    for index, variable in enumerate(
        [*layer._trainable_variables, *layer._non_trainable_variables]
    ):
        kind: Kind = "frozen" if index < len(layer._trainable_variables) else "buffer"
        yield from ((path, variable, kind) for path in paths("variables", index, variable))
    for index, generator in enumerate(layer._seed_generators):
        yield paths("seeds", index, generator)[0], generator.state, "rng"
    # A Sequential also tracks the functional model that it builds over its own layers.
    inner = [
        each
        for each in layer._layers
        if not isinstance(each, keras.layers.InputLayer)
        and each is not vars(layer).get("_functional")
    ]
    for index, each in enumerate(inner):
        for path in (
            [f"{prefix}layers.{index}"] if is_graph(layer) else paths("layers", index, each)
        ):
            yield from variable_paths(each, f"{path}.")


def _attributes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, keras.Variable | keras.Layer | keras.random.SeedGenerator):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int):
                yield from _attributes(f"{name}.{key}", item)
