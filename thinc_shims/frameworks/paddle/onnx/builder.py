"""The table of Paddle's operators, and the ONNX graph that its rules write to.

A rule takes the builder, then the operator's inputs, then by keyword the attributes that it
honours. An input is an `Operand`, an array if it is constant, a list of these, or None.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import onnx
from onnx import helper, numpy_helper

from thinc_shims.exporting.exporter import Unsupported

Function = Callable[..., Any]


class Operand(NamedTuple):
    """A tensor of the ONNX graph."""

    name: str
    dtype: numpy.dtype
    shape: tuple[int, ...]  # A dynamic size is -1.

    @property
    def ndim(self) -> int:
        return len(self.shape)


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


class Builder:
    """The nodes of a graph, to which `g.Add(x, 1.0)` appends one.

    That call returns the name of the output. A Python float becomes a constant of `dtype`, and an
    int or a list of them one of int64.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        # These describe the first result of the operator that is being translated.
        self.dtype = numpy.dtype("float32")
        self.shape: tuple[int, ...] = ()

    def __getattr__(self, operator: str) -> Function:
        return functools.partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int = 0, **attributes: Any) -> Any:
        names = [self.name(each) for each in inputs]
        label = f"{operator}@{len(self.nodes)}"
        results = [f"{label}:{i}" for i in range(outputs or 1)]
        self.nodes.append(helper.make_node(operator, names, results, label, **attributes))
        return results if outputs else results[0]

    def name(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, Operand):
            return value.name
        if not isinstance(value, numpy.ndarray):
            value = numpy.array(value, self.dtype if isinstance(value, float) else "int64")
        return self.Constant(value=numpy_helper.from_array(value))

    def cast(self, value: Any, dtype: Any = None) -> Any:
        dtype = numpy.dtype(dtype or self.dtype)
        if isinstance(value, numpy.ndarray):
            return value.astype(dtype)
        if isinstance(value, Operand) and value.dtype == dtype:
            return value
        return self.Cast(value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def scalar(self, value: Any, dtype: Any = None) -> Any:
        """Make a scalar of an argument, which Paddle holds as one element of any type."""
        value = self.cast(value, dtype)
        if isinstance(value, numpy.ndarray):
            return value.reshape(())
        return self.Reshape(value, [])

    def ints(self, value: Any) -> Any:
        """Make a vector of int64 from a tensor or a list of scalars."""
        if isinstance(value, list):
            return self.Concat(*map(self.ints, value), axis=0)
        if isinstance(value, numpy.ndarray):
            return value.astype("int64").ravel()
        return self.Reshape(self.cast(value, "int64"), [-1])

    def size(self, x: Any, axis: int) -> str:
        """Return the size of an axis, as a vector of one element."""
        return self.Shape(x, start=axis, end=axis + 1 or None)

    def channels_first(self, x: Any, data_format: str) -> Any:
        last = x.ndim - 1
        return self._moved(x, data_format, [0, last, *range(1, last)])

    def channels_back(self, x: Any, data_format: str) -> Any:
        return self._moved(x, data_format, [0, *range(2, len(self.shape)), 1])

    def _moved(self, x: Any, data_format: str, perm: Sequence[int]) -> Any:
        return self.Transpose(x, perm=perm) if data_format.endswith("C") else x
