"""One handle for each weight or statistic of a Thinc model, native or wrapped."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
from thinc.model import Model

from ..arrays import FLOAT32, Array, address_of, aligned_copy, is_float, module_of
from ..errors import ShimError
from ..shims.shim import FrameworkShim
from ..shims.slots import Tape, replace_value
from ..shims.weights import SAVED, Weights
from ..training import tree


class Entry(ABC):
    path: str
    kind: str
    shown: Array
    """The value that a host last saw here. Another one means that the user has assigned it."""
    adopts = False
    """Whether the variable is known to take an array's memory, and not a copy."""

    @abstractmethod
    def read(self) -> Array: ...

    @abstractmethod
    def write(self, array: Array) -> None:
        """Take the array itself where possible, and leave the old memory unchanged."""

    @abstractmethod
    def swap_gradient(self, array: Array | None) -> Array | None:
        """Put `array` in the gradient's place, and return the gradient for good."""


class Native(Entry):
    def __init__(self, path: str, node: Model, name: str) -> None:
        self.path, self.node, self.key = path, node, (node.id, name)
        self.kind = "trainable" if is_float(self.read().dtype) else "buffer"

    def read(self) -> Array:
        return self.node._params._params[self.key]

    def write(self, array: Array) -> None:
        self.node._params._params[self.key] = array

    def swap_gradient(self, array: Array | None) -> Array | None:
        gradients = self.node._params._grads
        found = gradients.pop(self.key, None)
        if array is not None:
            gradients[self.key] = array
        return found


class Wrapped(Entry):
    def __init__(self, path: str, weights: Weights, name: str) -> None:
        self.path, self.weights, self.name = path, weights, name
        self.slot = weights.paths[name]
        self.kind = weights.kinds[self.slot]

    def read(self) -> Array:
        return self.weights.read(self.slot)

    def write(self, array: Array) -> None:
        replace_value(self.weights.backend, self.slot, array)

    def swap_gradient(self, array: Array | None) -> Array | None:
        found, segment = self.weights.gradient(self.slot), self.slot.segment
        if found is not None and segment is not None and address_of(found) == address_of(segment):
            found = aligned_copy(found)  # The next sum goes to the same buffer.
        if found is not None or array is not None:
            self.weights.set_gradient(self.slot, array)
        return found


def entries_of(model: Model) -> list[Entry]:
    """Under the paths of `parameters(model)`, and with the statistics."""
    return [
        Native(x.path, x.node, x.name)
        if isinstance(x, tree.Native)
        else Wrapped(x.path, x.weights, x.weights.slots[x.slot])
        for x in tree.members(model, SAVED)
    ]


def read_all(entries: Sequence[Any]) -> list[Array]:
    """Of entries that belong to one layer or one shim."""
    if not entries or isinstance(entries[0], Native):
        return [entry.read() for entry in entries]
    return entries[0].weights.backend._read_all([entry.slot.handle for entry in entries])


def write_all(arrays: Mapping[Any, Array]) -> None:
    """To entries that belong to one layer or one shim."""
    first = next(iter(arrays), None)
    if (
        isinstance(first, Wrapped)
        and not Tape.reading_any(first.weights.slots)
        and all(array.dtype == FLOAT32 for array in arrays.values())
    ):
        first.weights.backend._write_all([x.slot.handle for x in arrays], list(arrays.values()))
    else:
        for entry, array in arrays.items():
            entry.write(array)


def check_ready(model: Any, host_owns: bool) -> None:
    if not isinstance(model, Model):
        raise ShimError(
            f"Can't host a {type(model).__name__}: it is not a Thinc Model. "
            "Pass another framework's model through wrap first."
        )
    for node in model.walk():
        shims = [shim for shim in node.shims if isinstance(shim, FrameworkShim)]
        if host_owns and len(shims) < len(node.shims):
            raise ShimError(
                f"Layer {node.name!r} has a shim whose weights a host can't reach. Make it with "
                'thinc_shims.wrap, or pass owner="thinc".'
            )
        if host_owns and any(shim._active_scale() for shim in shims):
            raise ShimError(
                f"Layer {node.name!r} scales its loss, and only finish_update adjusts that scale. "
                'Pass owner="thinc", or use bfloat16 without a grad_scaler.'
            )
        if not all(map(node.has_param, node.param_names)) or any(
            shim.backend.is_lazy() for shim in shims
        ):
            raise ShimError(
                f"Layer {node.name!r} has no weights yet. Call model.initialize(X) before hosting."
            )


def is_same_memory(first: Array, second: Array) -> bool:
    return first is second or (
        address_of(first) == address_of(second)
        and first.shape == second.shape
        and first.strides == second.strides
        and first.dtype == second.dtype
    )


def is_equal(first: Array, second: Array) -> bool:
    if is_same_memory(first, second):
        return True
    xp = module_of(first)
    if xp is not module_of(second) or first.shape != second.shape:
        return False
    # Trained weights nearly always differ at the start, which saves reading them all.
    return all(
        xp.array_equal(a.view("uint8"), b.view("uint8"))
        for a, b in ((first.ravel()[:n], second.ravel()[:n]) for n in (64, None))
    )


class _Writable:
    def __init__(self, array: numpy.ndarray) -> None:
        self.array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (address_of(array), False)}


def unlocked(array: Array) -> Array:
    """A view without the read-only flag, which DLPack and Thinc's kernels refuse even to read."""
    if not isinstance(array, numpy.ndarray) or array.flags.writeable:
        return array
    return numpy.asarray(_Writable(array)).view(array.dtype)
