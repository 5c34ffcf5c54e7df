"""The arrays that a tree holds, by path."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from thinc.model import Model
from thinc.util import is_xp_array

from ...arrays import Array
from ...shims.backend import Kind
from ...shims.shim import FrameworkShim
from ...shims.slots import Slot
from ...training.tree import Wrapped, filled_shims, inner, members, nodes


class Held(NamedTuple):
    kind: Kind
    value: Array
    gradient: Array | None = None
    shim: FrameworkShim | None = None
    slot: Slot | None = None


def inventory(model: Model) -> dict[str, Held]:
    """Each array once, under the path that `thinc_shims.parameters` would give it."""
    found = {}
    for member in members(model, get_args(Kind)):
        gradient = member.gradient() if member.kind == "trainable" else None
        place = (member.shim, member.slot) if isinstance(member, Wrapped) else (None, None)
        found[member.path] = Held(member.kind, member.value, gradient, *place)
    for prefix, node in nodes(model):
        for name, value in node.attrs.items():
            if is_xp_array(value):  # Saved and not trained, as a buffer is.
                found[f"{prefix}attrs.{name}"] = Held("buffer", value)
    return found


def ties(model: Model) -> tuple[tuple[str, ...], ...]:
    """The paths of each weight that has several, such as those of a layer that is used twice."""
    paths: dict[int, list[str]] = collections.defaultdict(list)
    for prefix, node in _positions(model, "", ()):
        for name in filter(node.has_param, node.param_names):
            paths[id(node.get_param(name))].append(prefix + name)
        for where, shim in filled_shims(prefix, node):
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
