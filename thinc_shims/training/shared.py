"""The tensors that ranks keep equal, behind one interface for native and wrapped layers."""

from collections.abc import Iterator, Mapping
from typing import Any

from thinc.model import Model
from thinc.shims import Shim

from ..arrays import Array, module_of, on
from ..errors import ShimError
from ..shims.shim import FrameworkShim
from ..shims.slots import Slot, copy_value
from ..shims.weights import SAVED, Weights
from .state import nodes


class Native:
    kind = "trainable"

    def __init__(self, path: str, node: Model, name: str) -> None:
        self.path, self.node, self.name = path, node, name
        self.value = node.get_param(name)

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
        self.node._params._grads.pop((self.node.id, self.name), None)


class Wrapped:
    def __init__(self, path: str, weights: Weights, slot: Slot) -> None:
        self.path, self.weights, self.slot = path, weights, slot
        self.kind: str = weights.kinds[slot]
        self.value = weights.read(slot)

    def assign(self, array: Array) -> None:
        copy_value(self.weights.backend, self.slot, array)

    def gradient(self) -> Array | None:
        return self.weights.gradient(self.slot)

    def set_gradient(self, array: Array) -> None:
        if self.weights.backend.keeps_gradients:  # In the type of the weights.
            array = array.astype(self.value.dtype, copy=False)
        self.weights.set_gradient(self.slot, array)


Tensor = Native | Wrapped


def tensors(models: Mapping[str, Model]) -> list[Tensor]:
    """Each weight and buffer once, under the prefix of the first model that has it."""
    found: dict[Any, Tensor] = {}
    for prefix, node in _nodes(models):
        for name in node.param_names:
            if node.has_param(name):
                found.setdefault((node.id, name), Native(prefix + name, node, name))
        for index, shim in enumerate(node.shims):
            if _checked(shim, node).module is not None:
                weights = shim.weights  # type: ignore[attr-defined]
                where = f"{prefix}shim{index}/" if index else prefix
                for slot in weights.of_kind(*SAVED):
                    found.setdefault(slot, Wrapped(where + weights.slots[slot], weights, slot))
    return list(found.values())


def is_built(models: Mapping[str, Model]) -> bool:
    return not is_lazy(models) and all(
        all(map(node.has_param, node.param_names))
        and all(_checked(shim, node).module is not None for shim in node.shims)
        for _, node in _nodes(models)
    )


def is_lazy(models: Mapping[str, Model]) -> bool:
    """Whether a wrapped model will make its weights when it first runs."""
    shims = (_checked(shim, node) for _, node in _nodes(models) for shim in node.shims)
    return any(shim.module is not None and shim.backend.is_lazy() for shim in shims)


def _nodes(models: Mapping[str, Model]) -> Iterator[tuple[str, Model]]:
    return ((name + path, node) for name, model in models.items() for path, node in nodes(model))


def _checked(shim: Shim, node: Model) -> FrameworkShim:
    if not isinstance(shim, FrameworkShim):
        raise ShimError(
            f"Layer {node.name!r} holds a {type(shim).__module__}.{type(shim).__name__}, whose "
            "gradients can't be shared between ranks. Wrap its model with thinc_shims."
        )
    return shim
