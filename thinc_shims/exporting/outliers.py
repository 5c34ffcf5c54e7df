"""Rescaling before quantization, so that a few large values don't cost the others their bits.

The quantizer gives a whole table, or a product's whole input, one scale. Each rewrite here divides
by factors and multiplies by them again, so the graph computes the same in float32.
"""

import collections
from collections.abc import Collection, Sequence

import numpy
import onnx
from onnx import numpy_helper

from .onnx_builder import NodeBuilder, attributes_of
from .onnx_graphs import Runner, prune

# A rewrite of a product costs time. It must bring the rounding of the input down to this share,
_GAIN = 0.6
# and that rounding must be above this share of the input's ordinary values.
_NOTICEABLE = 0.03

_TINY = 1e-20


def tame_outliers(
    model: onnx.ModelProto, chosen: Collection[str], example: Sequence[numpy.ndarray]
) -> None:
    """Rewrite the chosen tables, and the chosen products that the example shows to need it."""
    graph, g = model.graph, NodeBuilder(prefix="outliers/")
    weights = {tensor.name: tensor for tensor in graph.initializer}
    products = [x for x in graph.node if x.name in chosen and x.op_type == "MatMul"]
    seen = _values(model, sorted({node.input[0] for node in products}), example)
    readers = collections.Counter(name for node in graph.node for name in node.input)
    normalised = {x.output[0] for x in graph.node if x.op_type == "LayerNormalization"}
    tables: dict[str, tuple[str, str]] = {}
    shrunk: dict[str, str] = {}
    nodes = []
    for node in graph.node:
        first = len(g.nodes)
        if node.name not in chosen or node.op_type not in ("Gather", "MatMul"):
            g.nodes.append(node)
        elif node.op_type == "Gather":
            _scale_table(g, graph, node, weights[node.input[0]], tables)
        else:
            X = seen[name := node.input[0]].reshape(-1, seen[name].shape[-1])
            if name in normalised and readers[node.input[1]] == 1:
                X = _shrink_channels(g, node, weights[node.input[1]], X, shrunk)
            _scale_rows(g, node, X)
        nodes += g.nodes[first:]
    del graph.node[:]
    graph.node.extend(nodes)
    prune(graph)


def _values(
    model: onnx.ModelProto, names: list[str], inputs: Sequence[numpy.ndarray]
) -> dict[str, numpy.ndarray]:
    """Run the graph, and return these tensors from its inside."""
    outputs, count = model.graph.output, len(model.graph.output)
    known = [value.name for value in outputs]
    outputs.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    found = zip([x.name for x in outputs], Runner(model.SerializeToString())(inputs), strict=True)
    del outputs[count:]
    return {name: numpy.nan_to_num(value, posinf=0, neginf=0) for name, value in found}


def _rounding(X: numpy.ndarray) -> float:
    """Estimate the error of rounding to one scale of 8 bits, relative to the ordinary values."""
    typical = numpy.quantile(abs(X), 0.9) if X.size else 0
    return float(X.max(initial=0) - X.min(initial=0)) / 255 / 12**0.5 / max(typical, _TINY)


def _is_worth_it(before: numpy.ndarray, after: numpy.ndarray) -> bool:
    return _rounding(before) > _NOTICEABLE and _rounding(after) < _GAIN * _rounding(before)


def _scale_table(
    g: NodeBuilder,
    graph: onnx.GraphProto,
    node: onnx.NodeProto,
    tensor: onnx.TensorProto,
    tables: dict[str, tuple[str, str]],
) -> None:
    """Give each row of a table a scale of its own."""
    g.nodes.append(node)
    if attributes_of(node).get("axis", 0) or len(tensor.dims) != 2:
        return
    if tensor.name not in tables:
        table = numpy_helper.to_array(tensor)
        scales = abs(table).max(axis=1, keepdims=True).clip(_TINY)
        tables[tensor.name] = names = f"{tensor.name}:rows", f"{tensor.name}:scales"
        graph.initializer.extend(map(numpy_helper.from_array, (table / scales, scales), names))
    node.input[0], scales_name = tables[tensor.name]
    _multiply_output(g, node, g.Gather(scales_name, node.input[1]))


def _shrink_channels(
    g: NodeBuilder,
    node: onnx.NodeProto,
    weight: onnx.TensorProto,
    X: numpy.ndarray,
    shrunk: dict[str, str],
) -> numpy.ndarray:
    """Move half of the excess of the input's largest channels into the weight, as SmoothQuant does.

    Behind a layer normalisation those are the same channels for any input.
    """
    peaks = abs(X).max(axis=0, initial=_TINY)
    factors = numpy.sqrt(numpy.maximum(peaks / numpy.median(peaks), 1))
    if not _is_worth_it(X, X / factors):
        return X
    if node.input[0] not in shrunk:
        shrunk[node.input[0]] = g.Mul(node.input[0], 1 / factors)
    node.input[0] = shrunk[node.input[0]]
    scaled = numpy_helper.to_array(weight) * factors[:, None]
    weight.CopyFrom(numpy_helper.from_array(scaled, weight.name))
    return X / factors


def _scale_rows(g: NodeBuilder, node: onnx.NodeProto, X: numpy.ndarray) -> None:
    """Give each row of a product's input a scale of its own, where some rows dwarf the others."""
    if not _is_worth_it(X, X / abs(X).max(axis=1, keepdims=True, initial=_TINY)):
        g.nodes.append(node)
        return
    name = node.input[0]
    scales = g.Max(g.ReduceMax(name, [-1]), g.Neg(g.ReduceMin(name, [-1])), _TINY)
    node.input[0] = g.Mul(name, g.Reciprocal(scales))
    g.nodes.append(node)
    _multiply_output(g, node, scales)


def _multiply_output(g: NodeBuilder, node: onnx.NodeProto, factors: str) -> None:
    output, node.output[0] = node.output[0], f"{node.output[0]}:unscaled"
    g.Mul(node.output[0], factors)
    g.nodes[-1].output[0] = output
