"""How each of Thinc's layers is written in ONNX's operators, for both formats."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from thinc import api
from thinc.model import Model

from thinc_shims import _thinc
from thinc_shims.errors import ShimError
from thinc_shims.layers import sequences, windows, wrapper
from thinc_shims.registry import export_rules
from thinc_shims.registry.names import names

from . import sequence_rules, text_rules, wrapped
from .plan import Graph, Rule
from .steps import MaskedTensor, Tensor

_LAYER_NORM_EPSILON = 1e-8


def find_rule(layer: Model) -> Rule:
    if layer.name in names(export_rules):
        return export_rules.get(layer.name)
    # Built-in rules go by the forward function, because any layer may be given any name.
    if (forward := _thinc.forward_of(layer)) in RULES:
        return RULES[forward]
    raise ShimError(
        "It has no export rule. Register one with "
        f"@thinc_shims.registry.export_rules.register({layer.name!r})."
    )


def _identity(graph: Graph, layer: Model, X: Any) -> Any:
    return X


def _chain(graph: Graph, layer: Model, X: Any) -> Any:
    for each in layer.layers:
        X = graph.call(each, X)
    return X


def _branches(graph: Graph, layer: Model, X: Any) -> tuple[Any, ...]:
    return tuple(graph.call(each, X) for each in layer.layers)


def _sum(graph: Graph, X: Any, Y: Any) -> Any:
    if isinstance(X, MaskedTensor):
        return MaskedTensor(graph.op("Add", X.data, Y.data), X.mask)
    return graph.op("Add", X, Y)


def _residual(graph: Graph, layer: Model, X: Any) -> Any:
    return _sum(graph, X, graph.call(layer.layers[0], X))


def _add(graph: Graph, layer: Model, X: Any) -> Any:
    return functools.reduce(functools.partial(_sum, graph), _branches(graph, layer, X) or [X])


def _concatenate(graph: Graph, layer: Model, X: Any) -> Any:
    Ys = _branches(graph, layer, X)
    if isinstance(Ys[0], MaskedTensor):
        return MaskedTensor(graph.op("Concat", *[Y.data for Y in Ys], axis=2), Ys[0].mask)
    return graph.op("Concat", *Ys, axis=1)


def _linear(graph: Graph, layer: Model, X: Tensor) -> Tensor:
    return graph.op("Gemm", X, graph.param(layer, "W"), graph.param(layer, "b"), transB=1)


def _activation(op_type: str) -> Rule:
    return lambda graph, layer, X: graph.op(op_type, X)


def _dense(op_type: str) -> Rule:
    return lambda graph, layer, X: graph.op(op_type, _linear(graph, layer, X))


def _swish(graph: Graph, layer: Model, X: Tensor) -> Tensor:
    Y = _linear(graph, layer, X)
    return graph.op("Mul", Y, graph.op("Sigmoid", Y))


def _clipped_linear(graph: Graph, layer: Model, X: Tensor) -> Tensor:
    slope, offset, *bounds = (
        float(layer.attrs[x]) for x in ("slope", "offset", "min_val", "max_val")
    )
    Y = graph.op("Add", graph.op("Mul", _linear(graph, layer, X), slope), offset)
    return graph.op("Clip", Y, *bounds)


def _softmax(graph: Graph, layer: Model, X: Tensor) -> Tensor:
    Y = _linear(graph, layer, X)
    if not layer.attrs["softmax_normalize"]:
        return Y
    if (temperature := float(layer.attrs["softmax_temperature"])) != 1:
        Y = graph.op("Div", Y, temperature)
    return graph.op("Softmax", Y)


def _maxout(graph: Graph, layer: Model, X: Tensor) -> Tensor:
    nO, nP, nI = map(layer.get_dim, ("nO", "nP", "nI"))
    W = graph.op("Reshape", graph.param(layer, "W"), [nO * nP, nI])
    b = graph.op("Reshape", graph.param(layer, "b"), [nO * nP])
    pieces = graph.op("Reshape", graph.op("Gemm", X, W, b, transB=1), [-1, nO, nP])
    return graph.op("ReduceMax", pieces, [2], keepdims=0)


def _layer_norm(graph: Graph, layer: Model, X: Tensor) -> Tensor:
    G, b = graph.param(layer, "G"), graph.param(layer, "b")
    return graph.op("LayerNormalization", X, G, b, epsilon=_LAYER_NORM_EPSILON)


def _embed(graph: Graph, layer: Model, X: Tensor) -> Tensor:
    return graph.op("Gather", graph.param(layer, "E"), X)


def _getitem(graph: Graph, layer: Model, X: Tensor) -> Tensor:
    """Index the input, as the layer that `Embed(column=...)` puts in front of its table does."""
    index = layer.attrs["index"]
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, int | slice) for part in parts):
        raise ShimError(f"Its index is {index!r}, but only integers and slices export.")
    for axis, part in reversed([*enumerate(parts)]):
        if isinstance(part, int):
            X = graph.op("Gather", X, part, axis=axis)
        elif part != slice(None):
            start, stop, step = part.start, part.stop, part.step or 1
            if step < 0:  # ONNX clamps the bounds of a backward slice otherwise than Python.
                X = graph.op("Slice", X, [-1], [-(2**62)], [axis], [-1])
                start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
            bounds = [start or 0], [2**62 if stop is None else stop]
            X = graph.op("Slice", X, *bounds, [axis], [abs(step)])
    return X


def _forward(constructor: Callable[..., Model]) -> Callable[..., Any]:
    return sys.modules[constructor.__module__].forward


_THINC: dict[Callable[..., Model], Rule] = {
    api.chain: _chain,
    api.residual: _residual,
    api.concatenate: _concatenate,
    api.add: _add,
    api.noop: _identity,
    api.Dropout: _identity,
    api.Linear: _linear,
    api.Relu: _dense("Relu"),
    api.Gelu: _dense("Gelu"),
    api.Mish: _dense("Mish"),
    api.Sigmoid: _dense("Sigmoid"),
    api.Softmax: _softmax,
    api.Maxout: _maxout,
    api.LayerNorm: _layer_norm,
    api.Embed: _embed,
    api.array_getitem: _getitem,
    api.softmax_activation: _activation("Softmax"),
    api.sigmoid_activation: _activation("Sigmoid"),
    api.Logistic: _activation("Sigmoid"),
    api.Swish: _swish,
    api.ClippedLinear: _clipped_linear,
    api.resizable: _chain,
    api.with_cpu: _chain,
    api.with_array: sequence_rules.with_array,
    api.with_array2d: sequence_rules.with_array,
    api.with_ragged: sequence_rules.with_form(is_ragged=True),
    api.with_list: sequence_rules.with_form(is_ragged=False),
    api.list2ragged: sequence_rules.to_form(is_ragged=True),
    api.ragged2list: sequence_rules.to_form(is_ragged=False),
    api.list2array: sequence_rules.list2array,
    api.reduce_sum: sequence_rules.reduce_sum,
    api.reduce_mean: sequence_rules.reduce_mean,
    api.reduce_max: sequence_rules.reduce_max,
    api.reduce_first: sequence_rules.reduce_first,
    api.reduce_last: sequence_rules.reduce_last,
    api.HashEmbed: text_rules.hash_embed,
    api.expand_window: text_rules.expand_window,
    api.ParametricAttention: text_rules.parametric_attention,
    api.ParametricAttention_v2: text_rules.parametric_attention,
}
RULES: dict[Callable[..., Any], Rule] = {
    **{_forward(constructor): rule for constructor, rule in _THINC.items()},
    sys.modules[api.tuplify.__module__].tuplify_forward: _branches,
    wrapper.forward: wrapped.wrapped,
    sequences.forward: wrapped.sequences,
    windows.forward: wrapped.windows,
}
