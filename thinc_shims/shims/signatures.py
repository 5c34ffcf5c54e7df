"""Keys and a cache for the programs of backends that compile."""

import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy
from thinc.types import ArgsKwargs

from .. import structures
from .backend import Backend

Value = TypeVar("Value")

_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, numpy.generic)


def signature(
    backend: Backend, inputs: ArgsKwargs, of_tensor: Callable[[Any], Hashable]
) -> Hashable | None:
    """Equal for inputs that one program serves. None if they hold an object that may change."""
    is_constant = True

    def of_leaf(leaf: Any) -> Any:
        nonlocal is_constant
        if backend.is_tensor(leaf):
            return of_tensor(leaf)
        is_constant = is_constant and isinstance(leaf, _CONSTANTS)
        return type(leaf), leaf

    key = structures.fingerprint(inputs, of_leaf)
    return key if is_constant else None


class Recent(Generic[Value]):
    """Holds the last `size` values that were put in."""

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
