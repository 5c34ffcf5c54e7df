"""The weights and gradients of native and wrapped layers alike, by path."""

import collections
from collections.abc import Iterator
from typing import Any

from thinc.model import Model

from ..arrays import FLOAT32, Array, is_float, module_of
from ..shims.shim import FrameworkShim
from ..shims.weights import PARAMETERS


def parameters(model: Model) -> dict[str, Array]:
    """A copy of each weight, frozen ones included. A shared weight appears once."""
    return {path: _copy(weights) for path, weights, _ in _walk(model)}


def gradients(model: Model) -> dict[str, Array]:
    """A copy of each weight's gradient since the last step, and zeros where there is none."""
    return {
        path: _copy(module_of(weights).zeros_like(weights) if gradient is None else gradient)
        for path, weights, gradient in _walk(model)
    }


def _copy(array: Array) -> Array:
    narrow = is_float(array.dtype) and array.dtype.itemsize < FLOAT32.itemsize
    return array.astype(FLOAT32 if narrow else array.dtype, order="C")


def nodes(model: Model) -> Iterator[tuple[str, Model]]:
    """Each layer once, depth first, with the positions that lead to it, such as "0/2/".

    Names would not do: `chain` makes its name of its layers' names, and loading replaces them.
    """
    seen = set()
    pending = collections.deque([("", model)])
    while pending:
        prefix, node = pending.popleft()
        node = getattr(node, "_stands_for", node)  # DataParallel adds nothing to the paths.
        if id(node) not in seen:
            seen.add(id(node))
            yield prefix, node
            pending.extendleft((f"{prefix}{i}/", x) for i, x in reversed([*enumerate(node.layers)]))


def _walk(model: Model) -> Iterator[tuple[str, Array, Array | None]]:
    seen: set[Any] = set()
    for prefix, node in nodes(model):
        for name in node.param_names:
            if node.has_param(name):
                yield prefix + name, node.get_param(name), node.maybe_get_grad(name)
        for index, shim in enumerate(node.shims):
            if not isinstance(shim, FrameworkShim) or shim.module is None:
                continue
            where = f"{prefix}shim{index}/" if index else prefix
            weights = shim.weights
            for slot in weights.of_kind(*PARAMETERS):
                if slot not in seen:
                    seen.add(slot)
                    yield where + weights.slots[slot], weights.read(slot), weights.gradient(slot)
