"""Embedding, dropout, normalisation and recurrent layers."""

from typing import Any

import numpy

from thinc_shims.exporting.exporter import Unsupported, check_attribute

from .builder import Builder, known, rule


@rule("embedding", inert="sparse")
def embedding(g: Builder, ids: Any, table: Any, *, padding_idx: int) -> str:
    rows = g.Gather(table, ids)
    if padding_idx < 0:
        return rows
    return g.Where(g.Unsqueeze(g.Equal(g.cast(ids, "int64"), padding_idx), [-1]), 0.0, rows)


@rule("dropout", inert="seed fix_seed")
def dropout(g: Builder, x: Any, seed: Any, rate: Any, *, is_test: bool, mode: str) -> Any:
    if not is_test and known(rate) != [0]:
        raise Unsupported("training=True, which makes it random in inference too")
    return x if mode == "upscale_in_train" else g.Mul(x, g.Sub(1.0, g.scalar(rate)))


@rule("prelu")
def prelu(g: Builder, x: Any, slope: Any, *, data_format: str, mode: str) -> str:
    check_attribute("mode", mode, "all", "channel")
    if mode == "channel" and not data_format.endswith("C"):
        slope = g.Reshape(slope, [-1] + [1] * (x.ndim - 2))
    return g.PRelu(x, slope)


def _affine(g: Builder, scale: Any, bias: Any, shape: Any) -> list[str]:
    return [
        g.Expand(default, shape) if given is None else g.Reshape(given, shape)
        for given, default in ((scale, 1.0), (bias, 0.0))
    ]


@rule("layer_norm")
def layer_norm(
    g: Builder, x: Any, scale: Any, bias: Any, *, epsilon: float, begin_norm_axis: int
) -> str:
    shape = list(x.shape[begin_norm_axis:])
    affine = _affine(g, scale, bias, g.Shape(x, start=begin_norm_axis) if -1 in shape else shape)
    return g.LayerNormalization(x, *affine, axis=begin_norm_axis, epsilon=epsilon)


@rule("batch_norm_", inert="momentum")
def batch_norm(
    g: Builder,
    x: Any,
    mean: Any,
    variance: Any,
    scale: Any,
    bias: Any,
    *,
    epsilon: float,
    data_format: str,
    is_test: bool,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> str:
    if not use_global_stats and (trainable_statistics or not is_test):
        raise Unsupported("the statistics of each batch, which it would go on updating")
    affine = _affine(g, scale, bias, list(mean.shape))
    x = g.channels_first(x, data_format)
    y = g.BatchNormalization(x, *affine, mean, variance, epsilon=epsilon)
    return g.channels_back(y, data_format)


@rule("instance_norm")
def instance_norm(g: Builder, x: Any, scale: Any, bias: Any, *, epsilon: float) -> str:
    return g.InstanceNormalization(x, *_affine(g, scale, bias, g.size(x, 1)), epsilon=epsilon)


@rule("group_norm")
def group_norm(
    g: Builder, x: Any, scale: Any, bias: Any, *, epsilon: float, groups: int, data_format: str
) -> str:
    """Normalise each group as an instance, as ONNX's own operator is deprecated in this opset."""
    trailing, x = [1] * (x.ndim - 2), g.channels_first(x, data_format)
    plain = _affine(g, None, None, [groups])
    y = g.InstanceNormalization(g.Reshape(x, [0, groups, -1]), *plain, epsilon=epsilon)
    scale, bias = _affine(g, scale, bias, g.Concat(g.size(x, 1), trailing, axis=0))
    return g.channels_back(g.Add(g.Mul(g.Reshape(y, g.Shape(x)), scale), bias), data_format)


# Each mode has an operator, the positions of its gates among Paddle's, and its attributes.
_RECURRENT: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "RNN_TANH": ("RNN", [0], {}),
    "RNN_RELU": ("RNN", [0], {}),
}


@rule("rnn", inert="dropout_prob input_size seed")
def rnn(
    g: Builder,
    x: Any,
    states: list[Any],
    weights: list[Any],
    lengths: Any,
    dropout_state: Any,
    *,
    mode: str,
    hidden_size: int,
    num_layers: int,
    is_bidirec: bool,
    is_test: bool,
) -> tuple:
    """Translate a stack of recurrent layers, with one operator for each.

    The weights are those of the input and the state of each cell, and then their biases.
    """
    check_attribute("training", not is_test, False)
    operator, order, attributes = _RECURRENT[mode]
    ways = 1 + is_bidirec
    direction = "bidirectional" if is_bidirec else "forward"
    attributes = {**attributes, "hidden_size": hidden_size, "direction": direction}
    if mode == "RNN_RELU":
        attributes["activations"] = ["Relu"] * ways
    rows = numpy.arange(len(order) * hidden_size).reshape(-1, hidden_size)[order].ravel()

    def stacked(first: int) -> str:
        cells = weights[first : first + 2 * ways : 2]
        return g.Concat(*(g.Gather(each, rows[None]) for each in cells), axis=0)

    lengths = None if lengths is None else g.cast(lengths, "int32")
    finals = []
    for depth in range(num_layers):
        at = 2 * ways * depth
        biases = [stacked(at + len(weights) // 2 + i) for i in (0, 1)]
        first = [g.Slice(state, [depth * ways], [(depth + 1) * ways], [0]) for state in states]
        inputs = [x, stacked(at), stacked(at + 1), g.Concat(*biases, axis=1), lengths, *first]
        y, *final = g.node(operator, *inputs, outputs=1 + len(states), **attributes)
        x = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, ways * hidden_size])
        if lengths is not None:
            # An empty sequence keeps its first state in Paddle, and gets zeros in onnxruntime.
            is_empty = g.Unsqueeze(g.Equal(lengths, numpy.array(0, "int32")), [1])
            final = [g.Where(is_empty, *pair) for pair in zip(first, final, strict=True)]
        finals.append(final)
    return x, None, [g.Concat(*each, axis=0) for each in zip(*finals, strict=True)]
