"""Translations to ONNX for the operators that tf2onnx lacks, or rounds in another way."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import onnx
from onnx import helper, numpy_helper

from thinc_shims.exporting import onnx_rounding
from thinc_shims.exporting.onnx_builder import Constants, NodeBuilder, Rewrite, attributes_of
from thinc_shims.exporting.onnx_graphs import TABLE, TABLES_OPSET
from thinc_shims.exporting.onnx_resizing import Axis
from thinc_shims.framework import require

from .export_frozen import Table

# The types that ONNX's table takes, as its attributes name them.
_TYPES = {"int64": "int64", "float32": "float", "object": "string"}


class _Builder(NodeBuilder):
    """A builder that writes to tf2onnx's graph, in place of one of its nodes."""

    def __init__(self, graph: Any, replaced: Any) -> None:
        super().__init__(helper.tensor_dtype_to_np_dtype(graph.get_dtype(replaced.input[0])))
        self._graph, self._scope, self._constants = graph, replaced.name, 0

    def emit(self, operator: str, inputs: list, count: int, attributes: dict[str, Any]) -> list:
        return self._graph.make_node(operator, inputs, attributes, op_name_scope=self._scope).output

    def constant(self, array: numpy.ndarray) -> Any:
        self._constants += 1
        return self._graph.make_const(f"{self._scope}/constant{self._constants}", array).output[0]


def _handler(translate: Callable[..., Any]) -> tuple[Callable[..., None], list[Any]]:
    def handle(graph: Any, node: Any, name: str, args: Any) -> None:
        _forward(graph, node, translate(_Builder(graph, node), node, *node.input))

    return handle, []


def _forward(graph: Any, node: Any, result: str) -> None:
    """Make a node pass on another's result."""
    node.type = "Identity"
    node.attr.clear()
    graph.replace_inputs(node, [result])


def _floor_divide(g: NodeBuilder, node: Any, x: str, y: str) -> str:
    # For floats, TensorFlow does round the quotient before it takes the floor.
    return onnx_rounding.floor_divide(g, x, y) if g.dtype.kind in "iu" else g.Floor(g.Div(x, y))


def _bucketize(g: NodeBuilder, node: Any, x: str) -> str:
    """Count the boundaries that each value isn't below, which puts a NaN in the last bucket."""
    dtype = g.dtype if g.dtype == "float64" else numpy.dtype("float32")
    boundaries = g.constant(numpy.array(node.get_attr_value("boundaries"), dtype))
    values = g.Unsqueeze(g.Cast(x, to=helper.np_dtype_to_tensor_dtype(dtype)), [-1])
    passed = g.Cast(g.Not(g.Less(values, boundaries)), to=onnx.TensorProto.INT32)
    return g.ReduceSum(passed, [-1], keepdims=0)


def _resize_nearest(g: NodeBuilder, node: Any, x: str, sizes: str) -> str:
    corners, half_pixel = map(node.get_attr_value, ("align_corners", "half_pixel_centers"))
    for index in (1, 2):
        axis = Axis(g, x, index, g.Gather(sizes, index - 1))
        if corners:
            axis.align_corners()
        x = axis.nearest(x, half_pixel, rounds=corners)
    return x


# tf2onnx takes an Einsum apart into reshapes, behind which no quantizer finds the weight. Under
# this name one passes through its optimizers whole.
_WEIGHT_EINSUM = "WeightEinsum"


def _einsum(graph: Any, node: Any, *_: Any, **options: Any) -> None:
    require("tf2onnx.onnx_opset.math").Einsum.version_12(graph, node, **options)
    if node.type == "Einsum" and any(each.is_const() for each in node.inputs):
        node.type = _WEIGHT_EINSUM


def _name_einsum(g: NodeBuilder, node: onnx.NodeProto, constants: Constants) -> None:
    node.op_type = "Einsum"


_HANDLERS = {
    "Bucketize": _handler(_bucketize),
    "Einsum": (_einsum, []),
    "Erfc": _handler(lambda g, node, x: g.Sub(1.0, g.Erf(x))),  # Keras's GELU uses it.
    "FloorDiv": _handler(_floor_divide),
    "FloorMod": _handler(lambda g, node, x, y: onnx_rounding.remainder(g, x, y)),
    "Range": _handler(lambda g, node, *bounds: onnx_rounding.arange(g, *bounds)),
    "ResizeNearestNeighbor": _handler(_resize_nearest),
}


def handlers(tables: Mapping[str, Table]) -> dict[str, Any]:
    """Return the translations for a graph that has these lookup tables."""
    return {
        **_HANDLERS,
        "LookupTableFindV2": (functools.partial(_find, tables), []),
        "LookupTableSizeV2": (functools.partial(_count, tables), []),
    }


def _table(tables: Mapping[str, Table], node: Any) -> Table:
    source = node.inputs[0]
    while source.type == "Identity":
        source = source.inputs[0]
    return tables[source.name]


def _find(tables: Mapping[str, Table], graph: Any, node: Any, *_: Any, **__: Any) -> None:
    keys, values = _table(tables, node)
    default = numpy.asarray(node.inputs[2].get_tensor_value(), values.dtype).item()
    attributes = {
        f"keys_{_TYPES[keys.dtype.name]}s": keys.tolist(),
        f"values_{_TYPES[values.dtype.name]}s": values.tolist(),
        f"default_{_TYPES[values.dtype.name]}": default,
    }
    found = graph.make_node(TABLE, node.input[1:2], attributes, domain=TABLES_OPSET[0])
    graph.copy_dtype(node.output[0], found.output[0])
    graph.copy_shape(node.output[0], found.output[0])
    _forward(graph, node, found.output[0])


def _count(tables: Mapping[str, Table], graph: Any, node: Any, *_: Any, **__: Any) -> None:
    size = numpy.array(len(_table(tables, node)[0]), "int64")
    _forward(graph, node, graph.make_const(f"{node.name}/size", size).output[0])


def _window(g: NodeBuilder, node: onnx.NodeProto, constants: Constants) -> None:
    how = attributes_of(node)
    if how.get("auto_pad") != "SAME_UPPER":
        return
    ones = [1] * len(how["kernel_shape"])
    strides, dilations = how.get("strides", ones), how.get("dilations", ones)
    spans = [(size - 1) * n + 1 for size, n in zip(how["kernel_shape"], dilations, strict=True)]
    if strides == ones and dilations != ones:  # onnxruntime can't find such padding itself.
        node.attribute.remove(next(x for x in node.attribute if x.name == "auto_pad"))
        pads = [(span - 1) // 2 for span in spans] + [span // 2 for span in spans]
        node.attribute.append(helper.make_attribute("pads", pads))
    node.input[0] = onnx_rounding.without_unread_end(g, node.input[0], spans, strides)


def _slice(g: NodeBuilder, node: onnx.NodeProto, constants: Constants) -> None:
    x, starts, ends, axes, steps = [*node.input, "", ""][:5]
    if steps and (steps not in constants or (numpy_helper.to_array(constants[steps]) < 0).any()):
        node.input[2] = onnx_rounding.slice_ends(g, x, starts, ends, axes or None, steps)


REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys(("AveragePool", "Conv", "MaxPool"), _window),
    "Slice": _slice,
    _WEIGHT_EINSUM: _name_einsum,
}
