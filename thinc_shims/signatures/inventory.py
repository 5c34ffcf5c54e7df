"""The arrays that a tree holds, by path."""

import collections
from collections.abc import Iterator
from typing import Any, get_args

from thinc.model import Model
from thinc.util import is_xp_array

from thinc_shims.arrays import Array
from thinc_shims.backend.contract import Kind
from thinc_shims.errors import ShimError
from thinc_shims.tree import Weight, inner, named_weights, nodes, wrapped_in


class PlainArray(Weight):
    """An array that a layer or a model keeps as an attribute, and that has no gradient."""

    def __init__(self, path: str, kind: Kind, array: Array) -> None:
        self.path, self.kind, self._array = path, kind, array

    @property
    def identity(self) -> str:
        return self.path

    def read(self) -> Array:
        return self._array

    def assign(self, array: Array) -> None:
        self._array[...] = array

    replace = assign

    def gradient(self) -> None:
        return None

    def set_gradient(self, array: Array | None) -> None:
        raise ShimError(f"{self.path!r} is not trained, and has no gradient.")


def inventory(model: Model) -> dict[str, Weight]:
    """Return each array once, under the path that `thinc_shims.parameters` would give it."""
    found = {weight.path: weight for weight in named_weights(model, get_args(Kind))}
    for prefix, node in nodes(model):
        for name, value in node.attrs.items():
            if is_xp_array(value):  # It is saved and not trained, as a buffer is.
                path = f"{prefix}attrs.{name}"
                found[path] = PlainArray(path, "buffer", value)
    return found


def ties(model: Model) -> tuple[tuple[str, ...], ...]:
    """List the paths of each weight that has several, as those of a layer that is used twice."""
    paths: dict[int, list[str]] = collections.defaultdict(list)
    for prefix, node in _positions(model, "", ()):
        for name in filter(node.has_param, node.param_names):
            paths[id(node.get_param(name))].append(prefix + name)
        for where, _, shim in wrapped_in(prefix, node):
            weights = shim.weights
            for path, slot in weights.paths.items():
                if weights.kinds[slot] != "rng":
                    paths[id(slot)].append(where + path)
    return tuple([tuple(found) for found in paths.values() if len(found) > 1])


def _positions(node: Model, prefix: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Model]]:
    node = inner(node)
    if node not in above:
        yield prefix, node
        for index, layer in enumerate(node.layers):
            yield from _positions(layer, f"{prefix}{index}/", (*above, node))
