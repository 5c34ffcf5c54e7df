"""What the backends that compile have in common: keys for programs, a cache, and a notice."""

import enum
import warnings
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import numpy
from thinc.types import ArgsKwargs

from thinc_shims import pytree

from .contract import Backend

Value = TypeVar("Value")

_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, numpy.generic)


def structure_key(backend: Backend, inputs: ArgsKwargs) -> Hashable | None:
    """Make a key that is equal for inputs that differ only in their tensors.

    The result is None if they hold an object that may change.
    """
    if not inputs.kwargs and all(map(backend.is_tensor, inputs.args)):
        return len(inputs.args)
    is_constant = True

    def of_leaf(leaf: Any) -> Any:
        nonlocal is_constant
        if backend.is_tensor(leaf):
            return None
        is_constant = is_constant and isinstance(leaf, _CONSTANTS)
        return type(leaf), leaf

    key = pytree.fingerprint(inputs, of_leaf)
    return key if is_constant else None


class BoundedCache(Generic[Value]):
    """A cache of the last `size` values that were put in."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: Value) -> Value:
        self._values[key] = value
        if len(self._values) > self._size:
            self._values.popitem(last=False)
        return value


class IdentityKey:
    """A key that compares an object by identity, and keeps it alive so its id isn't used again."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __hash__(self) -> int:
        return id(self.obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and other.obj is self.obj


class EagerWarning:
    """The warning, given once, that a model runs eagerly."""

    def __init__(self) -> None:
        self._is_given = False

    def give(self, module: Any, reason: str) -> None:
        if reason and not self._is_given:
            self._is_given = True
            warnings.warn(
                f"{type(module).__name__} can't be traced, and runs eagerly, which is slower: "
                f"{reason}",
                stacklevel=2,
            )
