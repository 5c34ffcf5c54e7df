"""The members of a `tf.Module` or a loaded SavedModel, by attribute and position."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from ._compat import BOOKKEEPING, is_node

_PLAIN = (bool, int, float, str)


def is_keras(obj: Any, name: str) -> bool:
    """Tell whether `obj` is an instance of `keras.<name>`, without importing Keras."""
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(obj, getattr(keras, name))


def is_variable(obj: Any) -> bool:
    return isinstance(obj, tf.Variable) or is_keras(obj, "Variable")


def attributes(node: Any) -> dict[str, Any]:
    """Return a node's attributes, without TensorFlow's own record of them."""
    return {key: value for key, value in vars(node).items() if not key.startswith(BOOKKEEPING)}


def members(obj: Any, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each variable, Keras layer and plain attribute, under each of its paths."""
    items: Any
    if is_node(obj):
        items = attributes(obj).items()
    elif isinstance(obj, Mapping):
        # The text of any other key may hold an address, which differs between instances.
        items = [(k if isinstance(k, _PLAIN) else f"_{i}", obj[k]) for i, k in enumerate(obj)]
    else:
        items = enumerate(obj)
    above = (*above, id(obj))
    for key, item in items:
        if isinstance(item, _PLAIN):
            if is_node(obj):
                yield f"{prefix}{key}", item
        elif is_variable(item) or is_keras(item, "Layer"):
            yield f"{prefix}{key}", item
        elif (is_node(item) or isinstance(item, Mapping | list | tuple)) and id(item) not in above:
            yield from members(item, f"{prefix}{key}.", above)


def nodes(module: Any) -> list[Any]:
    """List the module and those inside it, without any Keras layers."""
    found, pending = {}, [module]
    while pending:
        obj = pending.pop()
        if id(obj) in found or is_variable(obj) or is_keras(obj, "Layer"):
            continue
        found[id(obj)] = obj
        if isinstance(obj, Mapping | list | tuple):
            pending += obj.values() if isinstance(obj, Mapping) else obj
        elif is_node(obj):
            pending += attributes(obj).values()
    return [obj for obj in found.values() if isinstance(obj, tf.Module)]
