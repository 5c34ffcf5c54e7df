"""LSTM, GRU and RNN.

Every sequence runs to the batch's last step. What lies past its own end is then masked out, and
its final state is picked from the states of all steps, which keeps masks out of the loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from thinc_shims.exporting.exporter import Unsupported, check_attribute

from .arithmetic import matmul
from .rules import rule
from .values import Tensor, Value, dims, permuted, vector

# A cell maps (x, w, r, bias of w, bias of r, first states) to the states at every step.
Cell = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, list[Tensor]], list[Tensor]]

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _layer(
    cell: Cell,
    inputs: Sequence[Tensor],
    first: Sequence[Tensor],
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> tuple:
    x, w, r, b, lengths = inputs
    check_attribute("direction", direction, *_REVERSED)
    width = r.shape[-1]
    check_attribute("hidden_size", hidden_size or width, width)
    if layout:
        x, *first = (v if v is None else tf.transpose(v, [1, 0, 2]) for v in (x, *first))
    steps, batch, _ = dims(x)
    b = tf.zeros([w.shape[0], 2 * w.shape[1]], x.dtype) if b is None else b
    zeros = tf.zeros(vector([batch, width]), x.dtype)
    if lengths is not None:
        lengths = tf.cast(lengths, tf.int64)
        inside = (tf.range(steps, dtype=tf.int64)[:, None] < lengths)[..., None]
        x = tf.where(inside, x, 0)  # A NaN in the padding would reach the weights' gradients.

    def turned(x: Tensor) -> Tensor:
        return tf.reverse(x, [0]) if lengths is None else tf.reverse_sequence(x, lengths, 0, 1)

    def final(states: Tensor) -> Tensor:
        if lengths is None:
            return states[-1]
        places = tf.stack([tf.maximum(lengths - 1, 0), tf.range(batch, dtype=tf.int64)], 1)
        return tf.where(lengths[:, None] > 0, tf.gather_nd(states, places), 0)

    outputs, finals = [], []
    for i, is_reversed in enumerate(_REVERSED[direction]):
        start = [zeros if state is None else state[i] for state in first]
        wb, rb = tf.split(b[i], 2)
        states = cell(turned(x) if is_reversed else x, w[i], r[i], wb, rb, start)
        states = [tf.ensure_shape(each, [*x.shape[:2], width]) for each in states]
        y = turned(states[0]) if is_reversed else states[0]
        outputs.append(y if lengths is None else tf.where(inside, y, 0))
        finals.append([final(each) for each in states])
    # The directions lie side by side, as the next layer wants them.
    y = permuted(tf.stack(outputs, 2), [1, 0, 2, 3] if layout else [0, 2, 1, 3])
    return y, *(tf.stack(each, layout) for each in zip(*finals, strict=True))


def _scan(step: Callable[..., list[Tensor]], x: Tensor, w: Tensor, b: Tensor, first: list) -> Any:
    projected = matmul(x, permuted(w, [1, 0])) + b
    return tf.scan(lambda states, x: step(x, *states), projected, first)


def _only(activations: Sequence[str] | None, *usual: str) -> None:
    check_attribute("activations", activations or list(usual), list(usual), list(usual) * 2)


@rule("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    c: Tensor = None,
    peepholes: Value = None,
    *,
    activations: Sequence[str] | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple:
    _only(activations, "Sigmoid", "Tanh", "Tanh")
    check_attribute("input_forget", input_forget, 0)
    if peepholes is not None:
        raise Unsupported("peepholes")
    cell = _fused_lstm if x.dtype == tf.float32 else _stepped_lstm
    return _layer(cell, (x, w, r, b, lengths), (h, c), direction, hidden_size, layout)


def _fused_lstm(x: Tensor, w: Tensor, r: Tensor, wb: Tensor, rb: Tensor, first: list) -> list:
    def reordered(weights: Tensor) -> Tensor:
        i, o, f, c = tf.split(weights, 4)
        return tf.concat([i, c, f, o], 0)

    none = tf.zeros([r.shape[-1]], x.dtype)
    # BlockLSTMV2 won't do: its gradient takes the gates in this one's order, and so is wrong.
    result = tf.raw_ops.BlockLSTM(
        forget_bias=0,
        cell_clip=-1,
        seq_len_max=tf.cast(dims(x)[0], tf.int64),
        x=x,
        h_prev=first[0],
        cs_prev=first[1],
        w=tf.transpose(reordered(tf.concat([w, r], 1))),
        b=reordered(wb + rb),
        wci=none,
        wcf=none,
        wco=none,
    )
    return [result.h, result.cs]


def _stepped_lstm(x: Tensor, w: Tensor, r: Tensor, wb: Tensor, rb: Tensor, first: list) -> list:
    def step(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, o, f, new = tf.split(x + tf.matmul(h, r, transpose_b=True), 4, 1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(new)
        return [tf.sigmoid(o) * tf.tanh(c), c]

    return _scan(step, x, w, wb + rb, first)


@rule("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    *,
    activations: Sequence[str] | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple:
    _only(activations, "Sigmoid", "Tanh")

    def cell(x: Tensor, w: Tensor, r: Tensor, wb: Tensor, rb: Tensor, first: list) -> list:
        width = r.shape[-1]
        r = tf.transpose(r)

        def step(x: Tensor, h: Tensor) -> list[Tensor]:
            x_gates, x_new = tf.split(x, [2 * width, width], 1)
            h_gates, h_new = tf.split(tf.nn.bias_add(h @ r, rb), [2 * width, width], 1)
            keep, reset = tf.split(tf.sigmoid(x_gates + h_gates), 2, 1)
            if linear_before_reset:
                new = tf.tanh(x_new + reset * h_new)
            else:
                new = tf.tanh(x_new + (reset * h) @ r[:, 2 * width :] + rb[2 * width :])
            return [new + keep * (h - new)]

        return _scan(step, x, w, wb, first)

    return _layer(cell, (x, w, r, b, lengths), (h,), direction, hidden_size, layout)


@rule("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    *,
    activations: Sequence[str] = ("Tanh",),
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple:
    check_attribute("activations", sorted(set(activations)), ["Tanh"], ["Relu"])
    activation = tf.tanh if activations[0] == "Tanh" else tf.nn.relu

    def cell(x: Tensor, w: Tensor, r: Tensor, wb: Tensor, rb: Tensor, first: list) -> list:
        r = tf.transpose(r)
        return _scan(lambda x, h: [activation(x + h @ r)], x, w, wb + rb, first)

    return _layer(cell, (x, w, r, b, lengths), (h,), direction, hidden_size, layout)
