"""Exporting models that compute in 16-bit floats."""

import ml_dtypes
import numpy
import onnx
from onnx import TensorProto, helper, numpy_helper

from thinc_shims.arrays import FLOAT32, is_float

from .onnx_graphs import graphs_in, nodes_in

# The roundings of a deep model add up to a few times those of one operation.
_ROUNDINGS = 8


def least_tolerance(dtypes: set[numpy.dtype]) -> float:
    """Return how far a live model that computes in these types is from the exact result."""
    narrow = [dtype for dtype in dtypes if is_float(dtype) and dtype.itemsize == 2]
    return max((_ROUNDINGS * float(ml_dtypes.finfo(dtype).eps) for dtype in narrow), default=0)


def widen(model: onnx.ModelProto) -> None:
    """Make a graph compute in float32 where it did in bfloat16. Its weights keep their type."""
    for graph in graphs_in(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (each for node in graph.node for each in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.BFLOAT16:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == TensorProto.BFLOAT16:
                array = numpy_helper.to_array(attribute.t).astype(FLOAT32)
                attribute.t.CopyFrom(numpy_helper.from_array(array))
        _cast_weights(graph)


def _cast_weights(graph: onnx.GraphProto) -> None:
    narrow = [x.name for x in graph.initializer if x.data_type == TensorProto.BFLOAT16]
    if not narrow:
        return
    wide = {name: f"{name}/float32" for name in narrow}
    for node in nodes_in(graph):
        node.input[:] = [wide.get(name, name) for name in node.input]
    for name in narrow:
        graph.node.insert(0, helper.make_node("Cast", [name], [wide[name]], to=TensorProto.FLOAT))
    graph.ClearField("value_info")
