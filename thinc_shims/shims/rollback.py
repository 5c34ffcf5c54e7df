"""Putting a model back as it was, after its own loading code has failed half way."""

import collections
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy

from thinc_shims.arrays import Array, aligned_copy
from thinc_shims.backend.contract import SAVED
from thinc_shims.backend.hooks import Undo
from thinc_shims.framework import FRAMEWORK_NAMES

from .slots import Slot
from .weights import Weights

# Objects of these packages lead to graphs, locks and loggers, which are no state of the model.
_OPAQUE = {*sys.stdlib_module_names, *FRAMEWORK_NAMES, "thinc", "thinc_shims", "numpy"}
_OPAQUE -= {"__main__"}
_ATOMS = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, type(None))


class Rollback:
    """A copy of a model's variables, and of the attributes of its layers and all that they hold.

    Objects keep their identity, and weights their memory. Pending backprops are given the old
    memory, so the model's code may write in place.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._hooks = weights.internals.state_hooks()
        slots = weights.of_kind(*SAVED, "rng")
        self._masters = {slot: slot.master for slot in weights.slots}
        self._gradients = {slot: weights.pending_gradient(slot) for slot in weights.trainable}
        self._overwritten: list[tuple[Slot, Array, Array]] = []
        self._replaced: dict[Slot, Array] = {}
        for slot in slots:
            value = weights.read(slot)
            if weights.can_overwrite(slot):
                self._overwritten.append((slot, value, value.copy()))
            else:
                self._replaced[slot] = value
        weights.replace({slot: aligned_copy(value) for slot, value in self._replaced.items()})
        self._containers: list[tuple[Any, list[Any]]] = []
        self._classes: list[tuple[Any, type]] = []
        self._arrays: list[tuple[numpy.ndarray, numpy.ndarray]] = []
        self._tensors: list[Undo] = []
        self._walk([weights.backend, *self._hooks.layers()], {id(x.handle) for x in slots})

    def _walk(self, layers: list[Any], handles: set[int]) -> None:
        roots, pending = set(map(id, layers)), list(layers)
        seen: dict[int, Any] = {}
        while pending:
            obj = pending.pop()
            if isinstance(obj, _ATOMS) or id(obj) in seen:
                continue
            seen[id(obj)] = obj
            if (undo := self._hooks.keep(obj, id(obj) in handles)) is not None:
                self._tensors.append(undo)
            elif isinstance(obj, dict | list | set | collections.deque):
                self._containers.append((obj, items := _items(obj)))
                pending += items
            elif isinstance(obj, tuple):
                pending += obj
            elif isinstance(obj, numpy.ndarray) and obj.flags.writeable:
                self._arrays.append((obj, obj.copy()))
            if id(obj) in roots or _is_users(obj):
                self._classes.append((obj, type(obj)))
                pending.append(vars(obj))

    def undo(self) -> None:
        for obj, cls in self._classes:
            if type(obj) is not cls:
                object.__setattr__(obj, "__class__", cls)
        # A container that tracks its items changes others as it is refilled, so go round twice.
        for container, items in self._containers * 2:
            now = _items(container)
            if len(now) != len(items) or not all(map(operator.is_, now, items)):
                _refill(container, items)
        for array, value in self._arrays:
            if array.shape == value.shape:
                array[...] = value
        weights = self._weights
        for slot, view, value in self._overwritten:
            view[...] = value
            weights.backend.write(slot.handle, view)
        weights.replace(self._replaced)
        for undo in self._tensors:
            undo()
        for slot, master in self._masters.items():
            slot.master = master
        for slot, gradient in self._gradients.items():
            if gradient is not None and weights.pending_gradient(slot) is None:
                weights.set_gradient(slot, gradient)
        weights.refresh()


def _is_users(obj: Any) -> bool:
    """Tell whether an object is one of the user's own, such as a config or a vocabulary."""
    is_known = str(type(obj).__module__).partition(".")[0] in _OPAQUE
    return (not is_known or isinstance(obj, types.SimpleNamespace)) and hasattr(obj, "__dict__")


def _items(container: Iterable[Any]) -> list[Any]:
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(items) // 2
        container.update(dict(zip(items[:half], items[half:], strict=True)))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
