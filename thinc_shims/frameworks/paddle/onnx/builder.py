"""The table of Paddle's operators, and the ONNX graph that its rules write to.

A rule takes the builder, then the operator's inputs, then by keyword the attributes that it
honours. An input is an `Operand`, an array if it is constant, a list of these, or None.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from thinc_shims.exporting.exporter import Unsupported
from thinc_shims.exporting.onnx_builder import NodeBuilder

Function = Callable[..., Any]


class Translation(NamedTuple):
    """A rule, and the attributes that its operator may have."""

    function: Function
    honoured: frozenset[str]
    inert: frozenset[str]  # These attributes have no bearing on the result in inference.


RULES: dict[str, Translation] = {}


def rule(*names: str, inert: str = "") -> Callable[[Function], Function]:
    """Register a rule for these operators. `inert` lists the attributes that it may ignore."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        honoured = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        RULES.update(
            dict.fromkeys(names, Translation(function, honoured, frozenset(inert.split())))
        )
        return function

    return register


def known(value: Any) -> list[Any]:
    """Return the elements of an input that must be constant."""
    if isinstance(value, list):
        return [each for item in value for each in known(item)]
    if not isinstance(value, numpy.ndarray):
        raise Unsupported("an argument that is computed at run time, where it needs a constant")
    return value.ravel().tolist()


class Builder(NodeBuilder):
    """A graph, whose `dtype` and `shape` are those of the current operator's first result."""

    shape: tuple[int, ...] = ()

    def ints(self, value: Any) -> Any:
        """Make a vector of int64 from a tensor or a list of scalars."""
        if isinstance(value, list):
            return self.Concat(*map(self.ints, value), axis=0)
        if isinstance(value, numpy.ndarray):
            return value.astype("int64").ravel()
        return self.Reshape(self.cast(value, "int64"), [-1])

    def channels_first(self, x: Any, data_format: str) -> Any:
        last = x.ndim - 1
        return self._moved(x, data_format, [0, last, *range(1, last)])

    def channels_back(self, x: Any, data_format: str) -> Any:
        return self._moved(x, data_format, [0, *range(2, len(self.shape)), 1])

    def _moved(self, x: Any, data_format: str, perm: Sequence[int]) -> Any:
        return self.Transpose(x, perm=perm) if data_format.endswith("C") else x
