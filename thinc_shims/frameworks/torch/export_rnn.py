"""torch's recurrent layers as ONNX's own operators.

`torch.export` unrolls them to the example's length, and can't trace a packed sequence. While it
traces, a `PackedSequence` here holds the padded data, with time first, and its true batch sizes.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import rnn

from thinc_shims.errors import ShimError

# The operator, and where ONNX's gates are among torch's.
_MODES = {
    "LSTM": ("LSTM", (0, 3, 1, 2)),
    "GRU": ("GRU", (1, 0, 2)),
    "RNN_TANH": ("RNN", (0,)),
    "RNN_RELU": ("RNN", (0,)),
}


@contextlib.contextmanager
def as_operators() -> Iterator[None]:
    packing = types.SimpleNamespace(_pack_padded_sequence=_pack, _pad_packed_sequence=_unpack)
    with contextlib.ExitStack() as stack:
        for owner, name, traced in (
            *((cls, "forward", _forward) for cls in (nn.LSTM, nn.GRU, nn.RNN)),
            *((rnn._VF, name, function) for name, function in vars(packing).items()),
        ):
            stack.enter_context(mock.patch.object(owner, name, traced))
        yield


def _counts(limits: torch.Tensor, size: int) -> torch.Tensor:
    """Turns lengths into batch sizes, and batch sizes into lengths."""
    return (torch.arange(size)[:, None] < limits).sum(1)


def _pack(X: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[Any, Any]:
    X = X.transpose(0, 1) if batch_first else X
    return X, _counts(lengths, X.shape[0])


def _unpack(
    X: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, padding: float, steps: int
) -> tuple[Any, Any]:
    real = torch.arange(X.shape[1]) < batch_sizes[:, None]
    X = torch.where(real.to(X.device).reshape(*real.shape, *[1] * (X.ndim - 2)), X, padding)
    return X.transpose(0, 1) if batch_first else X, real.sum(0)


def _forward(layer: Any, input: Any, hx: Any = None) -> tuple[Any, Any]:
    if layer.proj_size:
        raise ShimError("ONNX's LSTM has no proj_size. Put a Linear after an LSTM without it.")
    states = [] if hx is None else list(hx) if layer.mode == "LSTM" else [hx]
    if isinstance(input, rnn.PackedSequence):
        lengths = _counts(input.batch_sizes, input.data.shape[1]).to(torch.int32)
        states = [_in_order(state, input.sorted_indices) for state in states]
        Y, states = _layers(layer, input.data, lengths, states)
        Y, states = input._replace(data=Y), [_in_order(x, input.unsorted_indices) for x in states]
    elif input.ndim == 2:
        Y, states = _layers(layer, input[:, None], None, [state[:, None] for state in states])
        Y, states = Y[:, 0], [state[:, 0] for state in states]
    else:
        Y, states = _layers(layer, input.transpose(0, int(layer.batch_first)), None, states)
        Y = Y.transpose(0, int(layer.batch_first))
    return Y, tuple(states) if layer.mode == "LSTM" else states[0]


def _in_order(state: torch.Tensor, indices: torch.Tensor | None) -> torch.Tensor:
    return state if indices is None else state.index_select(1, indices)


def _layers(layer: Any, X: torch.Tensor, lengths: Any, states: list[Any]) -> tuple[Any, list[Any]]:
    operator = _MODES[layer.mode][0]
    steps, rows, width = X.shape[0], X.shape[1], layer.hidden_size
    ways = 1 + layer.bidirectional
    attributes = {"hidden_size": width, "direction": ("forward", "bidirectional")[ways - 1]}
    if operator == "GRU":
        attributes["linear_before_reset"] = 1
    if layer.mode == "RNN_RELU":
        attributes["activations"] = ["Relu"] * ways
    shapes = [(steps, ways, rows, width)] + [(ways, rows, width)] * (1 + (operator == "LSTM"))
    finals = []
    for depth in range(layer.num_layers):
        W, R = _gates(layer, "weight_ih", depth), _gates(layer, "weight_hh", depth)
        biases = [_gates(layer, name, depth) for name in ("bias_ih", "bias_hh") if layer.bias]
        initial = [state[depth * ways : (depth + 1) * ways] for state in states]
        inputs = [X, W, R, torch.cat(biases, 1) if biases else None, lengths, *initial]
        X, *final = torch.onnx.ops.symbolic_multi_out(
            operator, inputs, attributes, dtypes=[X.dtype] * len(shapes), shapes=shapes
        )
        X = torch.cat(X.unbind(1), 2)
        finals.append(final)
    return X, [torch.cat(each) for each in zip(*finals, strict=True)]


def _gates(layer: Any, name: str, depth: int) -> torch.Tensor:
    order = _MODES[layer.mode][1]
    stacked = []
    for suffix in ("", "_reverse")[: 1 + layer.bidirectional]:
        gates = getattr(layer, f"{name}_l{depth}{suffix}").chunk(len(order))
        stacked.append(torch.cat([gates[index] for index in order]))
    return torch.stack(stacked)
