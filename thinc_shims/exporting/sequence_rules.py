"""The rules for Thinc's layers over batches of sequences, which are padded and have a mask."""

from collections.abc import Callable
from typing import Any

import numpy
from onnx import TensorProto
from thinc.layers.expand_window import forward as _expand_window
from thinc.model import Model

from thinc_shims import _thinc
from thinc_shims.errors import ShimError

from .plan import Graph, Rule
from .steps import MaskedTensor, Tensor, is_tensor


def as_sequences(X: Any) -> MaskedTensor:
    if not isinstance(X, MaskedTensor):
        raise ShimError("It takes sequences, which must come from the model's own input.")
    return X


def zeroed(graph: Graph, X: Tensor, mask: Tensor) -> Tensor:
    """Return `X` with zeros where the mask, which has its first axes, is False."""
    if extra := list(range(len(mask.shape), len(X.shape))):
        mask = graph.op("Unsqueeze", mask, extra)
    if X.dtype.kind == "b":
        return graph.op("And", mask, X)
    if X.dtype == "uint64":  # onnxruntime has no Where for it.
        return graph.op("Mul", X, graph.op("Cast", mask, to=TensorProto.UINT64))
    return graph.op("Where", mask, X, numpy.zeros((), X.dtype))


def in_form(graph: Graph, X: Any, is_ragged: bool) -> MaskedTensor:
    """Mark sequences as a `Ragged` or as a list. The mark is on the mask, which rules pass on."""
    X = as_sequences(X)
    if (X.mask in graph.ragged_masks) == is_ragged:
        return X
    mask = graph.op("Identity", X.mask)
    if is_ragged:
        graph.ragged_masks.add(mask)
    return MaskedTensor(X.data, mask)


def to_form(is_ragged: bool) -> Rule:
    return lambda graph, layer, X: in_form(graph, X, is_ragged)


def with_form(is_ragged: bool) -> Rule:
    def rule(graph: Graph, layer: Model, X: Any) -> MaskedTensor:
        Y = graph.call(layer.layers[0], in_form(graph, X, is_ragged))
        return in_form(graph, Y, X.mask in graph.ragged_masks)

    return rule


def with_array(graph: Graph, layer: Model, X: Any) -> Any:
    if not isinstance(X, MaskedTensor):
        if not is_tensor(X):
            raise ShimError("It gets several arrays that are not the model's input sequences.")
        return graph.call(layer.layers[0], X)
    pad = 0 if X.mask in graph.ragged_masks else layer.attrs["pad"]
    return with_steps(graph, layer.layers[0], X, pad)


def with_steps(graph: Graph, inner: Model, X: MaskedTensor, pad: int = 0) -> MaskedTensor:
    """Run a layer over the steps of all items as one array.

    The padding may stay in that, unless the layer reads the rows beside each row.
    """
    if any(_thinc.forward_of(node) is _expand_window for node in inner.walk()):
        flat, places = _flattened(graph, X, pad)
        Y = graph.op("Gather", graph.call(inner, flat), places)
    else:
        Y = graph.call(inner, _rows(graph, X))
        shape = graph.op("Concat", graph.op("Shape", X.mask), graph.op("Shape", Y, start=1), axis=0)
        Y = graph.op("Reshape", Y, shape)
    return MaskedTensor(zeroed(graph, Y, X.mask), X.mask)


def list2array(graph: Graph, layer: Model, X: Any) -> Tensor:
    return _flattened(graph, as_sequences(X), 0)[0]


def _rows(graph: Graph, X: MaskedTensor) -> Tensor:
    return graph.op("Reshape", X.data, [-1, *X.data.shape[2:]])


def _flattened(graph: Graph, X: MaskedTensor, pad: int) -> tuple[Tensor, Tensor]:
    """Join the items as `Ops.flatten` does, with `pad` rows of zeros around each that has steps.

    Return that array, and the place in it of each step. The padding has place 0.
    """
    real = graph.op("Cast", X.mask, to=TensorProto.INT64)
    lengths = graph.op("ReduceSum", real, [1])
    ends = graph.op("CumSum", graph.op("Add", lengths, _pads(graph, real, pad)), 0)
    # These count from 1, which leaves 0 for the padding.
    places = graph.op("Add", graph.op("Sub", ends, lengths), graph.op("CumSum", real, 1))
    places = graph.op("Mul", places, real)
    size = graph.op("Add", graph.op("Gather", ends, -1), pad + 1)
    rows = _rows(graph, X)
    numbers = graph.op("Range", 0, graph.op("Gather", graph.op("Shape", rows), 0), 1)
    sources = graph.op(
        "ScatterND", graph.op("Expand", -1, size), graph.op("Reshape", places, [-1, 1]), numbers
    )
    sources = graph.op("Slice", sources, [1], [2**62])
    is_step = graph.op("GreaterOrEqual", sources, 0)
    flat = zeroed(graph, graph.op("Gather", rows, sources), is_step)
    return flat, graph.op("Sub", places, real)


def _pads(graph: Graph, real: Tensor, pad: int) -> Tensor:
    return graph.op("Mul", graph.op("Gather", real, [0], axis=1), pad)


def _sum_where(graph: Graph, X: MaskedTensor, chosen: Tensor) -> Tensor:
    return graph.op("ReduceSum", zeroed(graph, X.data, chosen), [1], keepdims=0)


def _lengths(graph: Graph, X: MaskedTensor) -> tuple[Tensor, Tensor]:
    """Return each item's length, and the mask as numbers."""
    real = graph.op("Cast", X.mask, to=TensorProto.FLOAT)
    return graph.op("ReduceSum", real, [1]), real


def reduce_sum(graph: Graph, layer: Model, X: Any) -> Tensor:
    return _sum_where(graph, as_sequences(X), X.mask)


def reduce_mean(graph: Graph, layer: Model, X: Any) -> Tensor:
    total = reduce_sum(graph, layer, X)
    return graph.op("Div", total, graph.op("Max", _lengths(graph, X)[0], 1.0))


def reduce_max(graph: Graph, layer: Model, X: Any) -> Tensor:
    X = as_sequences(X)
    real = graph.op("Where", graph.op("Unsqueeze", X.mask, [2]), X.data, -numpy.inf)
    best = graph.op("ReduceMax", real, [1], keepdims=0)
    return zeroed(graph, best, graph.op("Gather", X.mask, 0, axis=1))


def _reduce_to_step(number: Callable[[Tensor], Any]) -> Rule:
    """Make the rule that keeps one step, whose number from 1 follows from the item's length."""

    def rule(graph: Graph, layer: Model, X: Any) -> Tensor:
        lengths, real = _lengths(graph, as_sequences(X))
        chosen = graph.op("Equal", graph.op("CumSum", real, 1), number(lengths))
        return _sum_where(graph, X, graph.op("And", chosen, X.mask))

    return rule


reduce_first = _reduce_to_step(lambda _lengths: 1.0)
reduce_last = _reduce_to_step(lambda lengths: lengths)
