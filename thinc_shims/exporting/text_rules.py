"""The rules for the layers of Thinc's usual text models."""

import functools
from typing import Any

import numpy
from onnx import TensorProto
from thinc.model import Model

from .plan import Graph
from .sequence_rules import as_sequences, with_steps, zeroed
from .steps import MaskedTensor, Tensor
from .wrapped import cast

_UINT64 = numpy.dtype("uint64")

# Thinc clips the scores of a softmax over a sequence to this size.
_MAX_SCORE = 20.0


def hash_embed(graph: Graph, layer: Model, ids: Tensor) -> Tensor:
    hashes = _murmur_hash(graph, cast(graph, ids, _UINT64), layer.attrs["seed"])
    # Each half of each hash chooses a row.
    high = graph.op("BitShift", hashes, numpy.uint64(32), direction="RIGHT")
    low = graph.op("BitwiseAnd", hashes, numpy.uint64(2**32 - 1))
    keys = graph.op("Cast", graph.op("Concat", low, high, axis=1), to=TensorProto.INT64)
    table = graph.param(layer, "E")
    rows = graph.op("Gather", table, graph.op("Mod", keys, len(table.value)))
    return graph.op("ReduceSum", rows, [1], keepdims=0)


def _murmur_hash(graph: Graph, ids: Tensor, seed: int) -> Tensor:
    """Return the two 64-bit halves of MurmurHash3 for each id, as `Ops.hash` computes them."""

    def op(name: str, X: Tensor, other: Any, **attributes: Any) -> Tensor:
        operand = other if isinstance(other, Tensor) else numpy.array(other, _UINT64)
        return graph.op(name, X, operand, **attributes)

    right, start = functools.partial(op, "BitShift", direction="RIGHT"), seed ^ 8
    key = op("Mul", graph.op("Unsqueeze", ids, [1]), 0x87C37B91114253D5)
    key = op("BitwiseOr", op("BitShift", key, 31, direction="LEFT"), right(key, 33))
    key = op("BitwiseXor", op("Mul", key, 0x4CF5AD432745937F), start)
    halves = op("Add", key, [start, 2 * start])
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        halves = op("Mul", op("BitwiseXor", halves, right(halves, 33)), factor)
    halves = op("BitwiseXor", halves, right(halves, 33))
    first, second = (graph.op("Gather", halves, [index], axis=1) for index in (0, 1))
    return op("Add", first, op("Mul", second, [1, 2]))


def expand_window(graph: Graph, layer: Model, X: Any) -> Any:
    size = layer.attrs["window_size"]
    if isinstance(X, MaskedTensor):
        windows = _neighbours(graph, zeroed(graph, X.data, X.mask), size, axis=1)
        return MaskedTensor(zeroed(graph, windows, X.mask), X.mask)
    return _neighbours(graph, X, size, axis=0)


def _neighbours(graph: Graph, X: Tensor, size: int, axis: int) -> Tensor:
    """Put each row between those around it, with zeros beyond the ends."""
    padded = graph.op("Pad", X, [size * (each == axis) for each in range(len(X.shape))] * 2)
    shifted = [
        graph.op("Slice", padded, [start], [start - 2 * size or 2**62], [axis])
        for start in range(2 * size + 1)
    ]
    return graph.op("Concat", *shifted, axis=-1)


def parametric_attention(graph: Graph, layer: Model, X: Any) -> MaskedTensor:
    X = as_sequences(X)
    keys = with_steps(graph, layer.layers[0], X).data if layer.layers else X.data
    query = graph.op("Unsqueeze", graph.param(layer, "Q"), [1])
    scores = graph.op("Clip", graph.op("MatMul", keys, query), -_MAX_SCORE, _MAX_SCORE)
    weights = zeroed(graph, graph.op("Exp", scores), X.mask)
    total = graph.op("Max", graph.op("ReduceSum", weights, [1]), 1e-30)  # An item may be empty.
    weighted = graph.op("Mul", X.data, graph.op("Div", weights, total))
    return MaskedTensor(zeroed(graph, weighted, X.mask), X.mask)
