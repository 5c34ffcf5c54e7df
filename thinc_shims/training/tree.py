"""The layers of a tree and their weights, native and wrapped alike, by path."""

import collections
import functools
from collections.abc import Collection, Iterator
from typing import Any

from thinc.model import Model

from ..arrays import Array, module_of, on
from ..shims.backend import Kind
from ..shims.shim import FrameworkShim
from ..shims.slots import Slot, copy_value
from ..shims.weights import Weights


def inner(model: Model) -> Model:
    """DataParallel adds no step to paths."""
    return getattr(model, "_stands_for", model)


def nodes(model: Model) -> Iterator[tuple[str, Model]]:
    """Each layer once, depth first, with the positions that lead to it, such as "0/2/".

    Names would not do: `chain` makes its name of its layers' names, and loading replaces them.
    """
    seen = set()
    pending = collections.deque([("", model)])
    while pending:
        prefix, node = pending.popleft()
        node = inner(node)
        if id(node) not in seen:
            seen.add(id(node))
            yield prefix, node
            pending.extendleft((f"{prefix}{i}/", x) for i, x in reversed([*enumerate(node.layers)]))


def filled_shims(prefix: str, node: Model) -> Iterator[tuple[str, FrameworkShim]]:
    """Those of a layer's shims that are ours and hold a model, with the prefix of their paths."""
    for index, shim in enumerate(node.shims):
        if isinstance(shim, FrameworkShim) and shim.module is not None:
            yield f"{prefix}shim{index}/" if index else prefix, shim


def is_lazy(model: Model) -> bool:
    """Whether a wrapped model will make its weights when it first runs."""
    return any(x.backend.is_lazy() for node in model.walk() for _, x in filled_shims("", node))


def is_built(model: Model) -> bool:
    return not is_lazy(model) and all(
        all(map(node.has_param, node.param_names))
        and not any(isinstance(x, FrameworkShim) and x.module is None for x in node.shims)
        for node in model.walk()
    )


class Native:
    kind: Kind = "trainable"

    def __init__(self, path: str, node: Model, name: str) -> None:
        self.path, self.node, self.name = path, node, name
        self.identity = (node.id, name)

    @functools.cached_property
    def value(self) -> Array:
        return self.node.get_param(self.name)

    def assign(self, array: Array) -> None:
        if getattr(self.value.flags, "writeable", True):  # In place, so tied layers stay tied.
            self.value[...] = on(module_of(self.value), array)
        else:
            self.node.set_param(self.name, array.copy())

    def gradient(self) -> Array | None:
        return self.node.maybe_get_grad(self.name)

    def set_gradient(self, array: Array) -> None:
        self.node.set_grad(self.name, array)

    def drop_gradient(self) -> None:
        # Thinc has no public way, and a gradient of zeros would still move the weights.
        self.node._params._grads.pop(self.identity, None)


class Wrapped:
    def __init__(self, path: str, shim: FrameworkShim, weights: Weights, slot: Slot) -> None:
        self.path, self.shim, self.weights, self.slot = path, shim, weights, slot
        self.identity = slot
        self.kind = weights.kinds[slot]

    @functools.cached_property
    def value(self) -> Array:
        return self.weights.read(self.slot)

    def assign(self, array: Array) -> None:
        copy_value(self.weights.backend, self.slot, array)

    def gradient(self) -> Array | None:
        return self.weights.gradient(self.slot)

    def set_gradient(self, array: Array) -> None:
        if self.weights.backend.keeps_gradients:  # In the type of the weights.
            array = array.astype(self.value.dtype, copy=False)
        self.weights.set_gradient(self.slot, array)


Member = Native | Wrapped


def members(model: Model, kinds: Collection[str], root: str = "") -> list[Member]:
    """Each native weight, and each wrapped variable of these kinds, under its first path."""
    found: dict[Any, Member] = {}
    for prefix, node in nodes(model):
        for name in filter(node.has_param, node.param_names):
            found[node.id, name] = Native(root + prefix + name, node, name)
        for where, shim in filled_shims(root + prefix, node):
            weights = shim.weights
            for slot in weights.of_kind(*kinds):
                found.setdefault(slot, Wrapped(where + weights.slots[slot], shim, weights, slot))
    return list(found.values())
