"""Writing ONNX's operators as calls, into a new graph or in place of an exporter's nodes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy
import onnx
from onnx import helper, numpy_helper

from .onnx_graphs import graphs_in


class Operand(NamedTuple):
    """A tensor of the ONNX graph."""

    name: str
    dtype: numpy.dtype
    shape: tuple[int, ...]  # A dynamic size is -1.

    @property
    def ndim(self) -> int:
        return len(self.shape)


class NodeBuilder:
    """The nodes of a graph, to which `g.Add(x, 1.0)` appends one.

    That call returns the name of the output. A Python float becomes a constant of `dtype`, and an
    int or a list of them one of int64. A subclass overrides `emit` to write to an exporter's graph.
    """

    def __init__(self, dtype: Any = "float32", prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.dtype = numpy.dtype(dtype)

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        return functools.partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int = 0, **attributes: Any) -> Any:
        results = self.emit(operator, list(map(self.name, inputs)), outputs or 1, attributes)
        return results if outputs else results[0]

    def emit(self, operator: str, inputs: list, count: int, attributes: dict[str, Any]) -> list:
        label = f"{self.prefix}{operator}@{len(self.nodes)}"
        names, results = [x or "" for x in inputs], [f"{label}:{i}" for i in range(count)]
        self.nodes.append(helper.make_node(operator, names, results, label, **attributes))
        return results

    def name(self, value: Any) -> Any:
        if isinstance(value, Operand):
            return value.name
        if isinstance(value, int | float | list | tuple | numpy.integer):
            value = numpy.array(value, self.dtype if isinstance(value, float) else "int64")
        return self.constant(value) if isinstance(value, numpy.ndarray) else value

    def constant(self, array: numpy.ndarray) -> Any:
        return self.Constant(value=numpy_helper.from_array(array))

    def cast(self, value: Any, dtype: Any = None) -> Any:
        dtype = numpy.dtype(dtype or self.dtype)
        if isinstance(value, numpy.ndarray | int | float):
            return numpy.asarray(value).astype(dtype)
        if isinstance(value, Operand) and value.dtype == dtype:
            return value
        return self.Cast(value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def scalar(self, value: Any, dtype: Any = None) -> Any:
        """Make a scalar of one element of any type."""
        value = self.cast(value, dtype)
        if isinstance(value, numpy.ndarray):
            return value.reshape(())
        return self.Reshape(value, [])

    def size(self, x: Any, axis: int) -> Any:
        """Return the size of an axis, as a vector of one element."""
        return self.Shape(x, start=axis, end=axis + 1 or None)


Constants = Mapping[str, onnx.TensorProto]
Rewrite = Callable[[NodeBuilder, onnx.NodeProto, Constants], None]


def rewrite(model: onnx.ModelProto, rewrites: Mapping[str, Rewrite]) -> None:
    """Let a function change each node of its operator, and put the nodes that it adds before it.

    The function gets a builder, the node, and the model's constants by name.
    """
    g, graphs = NodeBuilder(), list(graphs_in(model.graph))
    constants = {x.name: x for graph in graphs for x in graph.initializer}
    for node in (node for graph in graphs for node in graph.node if node.op_type == "Constant"):
        constants[node.output[0]] = node.attribute[0].t
    for graph in graphs:
        for index, node in reversed([*enumerate(graph.node)]):
            if node.op_type in rewrites:
                first = len(g.nodes)
                rewrites[node.op_type](g, node, constants)
                for added in reversed(g.nodes[first:]):
                    graph.node.insert(index, added)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    found = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return {key: x.decode() if isinstance(x, bytes) else x for key, x in found.items()}
