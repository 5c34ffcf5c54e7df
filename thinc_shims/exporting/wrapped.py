"""The rules for wrapped models and for batches of sequences."""

from typing import Any

import numpy
from onnx import TensorProto, helper
from thinc.model import Model
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.arrays import FLOAT32, is_float
from thinc_shims.backend.contract import MASKED
from thinc_shims.errors import ShimError
from thinc_shims.layers import converters
from thinc_shims.layers.wrapper import shim_of
from thinc_shims.pytree import TreeDef

from .plan import Graph
from .steps import MaskedTensor, ModelCall, Tensor, is_tensor


def wrapped(graph: Graph, layer: Model, X: Any) -> Any:
    """Export a `wrap` layer, which must have the default converters."""
    for name in ("convert_inputs", "convert_outputs"):
        if layer.attrs[name] is not getattr(converters, name):
            raise ShimError(
                f"Its {name} is Python code, which no graph can hold. Move that work into the "
                "model, or use wrap_sequences. Or set the layer's name to one of its own, and "
                "register a rule under that which does the work around graph.module."
            )
    return module(graph, layer, X)


def module(graph: Graph, layer: Model, X: Any, is_padded: bool = False) -> Any:
    """Add a call of a layer's wrapped model to the graph, and return its outputs."""
    shim = shim_of(layer)
    backend = shim.backend
    if pytree.leaves(X, lambda x: isinstance(x, MaskedTensor)):
        raise ShimError("It takes arrays, but gets sequences. Use wrap_sequences or with_array.")
    tensors, treedef = pytree.flatten(X, is_tensor)
    inputs = [cast(graph, x, backend.input_dtype(x.dtype)) for x in tensors]
    arguments = TreeDef(converters.convert_inputs(layer, treedef.skeleton, False)[0])
    call = ModelCall(graph.where, inputs, [], shim, graph.prefix(layer), arguments, [], is_padded)
    outputs, trials = zip(*map(call.predict, graph.trials(inputs)), strict=True)
    call.outputs = graph.tensors(trials)
    call.returned = list(range(len(call.outputs)))
    graph.steps.append(call)
    results = [cast(graph, x, FLOAT32) if is_float(x.dtype) else x for x in call.outputs]
    return pytree.replace(outputs[0], backend.is_tensor, results)


def cast(graph: Graph, X: Tensor, dtype: numpy.dtype) -> Tensor:
    if X.dtype == dtype:
        return X
    return graph.op("Cast", X, to=helper.np_dtype_to_tensor_dtype(dtype))


def sequences(graph: Graph, layer: Model, X: Any) -> Any:
    """Export a `wrap_sequences` layer."""
    X = as_sequences(X)
    # As in the live layer, an empty item runs with one step, and its output is zeros.
    steps = graph.op("Gather", graph.op("Shape", X.mask), 1)
    mask = graph.op("Or", X.mask, graph.op("Equal", graph.op("Range", 0, steps, 1), 0))
    marker = {MASKED: True} if shim_of(layer).backend.passes_masks else {}
    inputs = ArgsKwargs((zeroed(graph, X.data, X.mask), mask), marker)
    Y = pytree.leaves(module(graph, layer, inputs, True), is_tensor)[0]
    if len(Y.shape) == 2:
        return zeroed(graph, Y, graph.op("Gather", X.mask, 0, axis=1))
    return MaskedTensor(zeroed(graph, Y, X.mask), X.mask)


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
    return graph.op("Where", mask, X, numpy.zeros((), X.dtype))


def with_array(graph: Graph, layer: Model, X: Any) -> Any:
    if not isinstance(X, MaskedTensor):
        if not is_tensor(X):
            raise ShimError("It gets several arrays that are not the model's input sequences.")
        return graph.call(layer.layers[0], X)
    Y = graph.call(layer.layers[0], graph.op("Reshape", X.data, [-1, *X.data.shape[2:]]))
    shape = graph.op("Concat", graph.op("Shape", X.mask), graph.op("Shape", Y, start=1), axis=0)
    return MaskedTensor(zeroed(graph, graph.op("Reshape", Y, shape), X.mask), X.mask)


def reduce_sum(graph: Graph, layer: Model, X: Any) -> Tensor:
    X = as_sequences(X)
    return graph.op("ReduceSum", zeroed(graph, X.data, X.mask), [1], keepdims=0)


def reduce_mean(graph: Graph, layer: Model, X: Any) -> Tensor:
    total = reduce_sum(graph, layer, X)
    lengths = graph.op("ReduceSum", graph.op("Cast", X.mask, to=TensorProto.FLOAT), [1])
    return graph.op("Div", total, graph.op("Max", lengths, 1.0))


def reduce_max(graph: Graph, layer: Model, X: Any) -> Tensor:
    X = as_sequences(X)
    real = graph.op("Where", graph.op("Unsqueeze", X.mask, [2]), X.data, -numpy.inf)
    best = graph.op("ReduceMax", real, [1], keepdims=0)
    return zeroed(graph, best, graph.op("Gather", X.mask, 0, axis=1))
