"""torch's recurrent layers as ONNX's own operators.

`torch.export` unrolls them to the example's length, and can't trace a packed sequence. While it
traces, a `PackedSequence` here holds the padded data, with time first, and its true batch sizes.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn

from thinc_shims.errors import ShimError

from . import _compat

# Each mode has an operator, and the positions of ONNX's gates among torch's.
_MODES = {
    "LSTM": ("LSTM", (0, 3, 1, 2)),
    "GRU": ("GRU", (1, 0, 2)),
    "RNN_TANH": ("RNN", (0,)),
    "RNN_RELU": ("RNN", (0,)),
}
_RECURRENT = (nn.LSTM, nn.GRU, nn.RNN)

# Exports take turns, so that each puts back the kernels that it found.
_lock = threading.RLock()


class PackedSequences:
    has_unpacked = False
    """Whether the model unpacked a sequence, which then has its input's length."""

    def unpack(self, *args: Any) -> tuple[Any, Any]:
        self.has_unpacked = True
        return _unpack(*args)


@contextlib.contextmanager
def as_operators(module: nn.Module) -> Iterator[PackedSequences]:
    """Make the recurrent layers of `module`, and packing in this thread, trace as operators."""
    packing = PackedSequences()
    with _lock, contextlib.ExitStack() as stack:
        for layer in _recurrent_layers(module):
            stack.callback(setattr, layer, "__class__", type(layer))
            layer.__class__ = _traced_class(type(layer))
        # Only a model that packs needs the kernels, and `_forward` refuses it if they are gone.
        with contextlib.suppress(ShimError):
            pack, unpack = _compat.packing_kernels()
            replacements = _in_this_thread(_pack, pack), _in_this_thread(packing.unpack, unpack)
            stack.enter_context(_compat.replaced_packing_kernels(replacements))
        yield packing


def _recurrent_layers(module: nn.Module) -> list[nn.Module]:
    """Find those in plain containers too, where Keras keeps its layers."""
    found: dict[int, Any] = {}
    pending: list[Any] = [module]
    while pending:
        obj = pending.pop()
        if isinstance(obj, nn.Module | dict | list | tuple) and id(obj) not in found:
            found[id(obj)] = obj
            held = vars(obj) if isinstance(obj, nn.Module) else obj
            pending.extend(held.values() if isinstance(held, dict) else held)
    return [obj for obj in found.values() if isinstance(obj, _RECURRENT)]


def _traced_class(cls: type) -> type:
    """Derive a class in which `_forward` takes the place of torch's own `forward`.

    A subclass's `super().forward` would pass over an attribute of the instance.
    """
    stock = next(each for each in _RECURRENT if issubclass(cls, each))
    traced = type(stock.__name__, (stock,), {"forward": _forward, "__module__": stock.__module__})
    if cls is stock:
        return traced
    return type(cls.__name__, (cls, traced), {"__module__": cls.__module__})


def _in_this_thread(ours: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function that calls `ours` in this thread, and `usual` in any other."""
    thread = threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() == thread else usual)(*args, **kwargs)

    return dispatch


def _counts(limits: torch.Tensor, size: int) -> torch.Tensor:
    """Turn lengths into batch sizes, or batch sizes into lengths."""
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
        _compat.packing_kernels()  # Unless these were replaced, the data is packed and not padded.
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
        cells = layer.all_weights[depth * ways : (depth + 1) * ways]
        W, R, *biases = [_gates(layer.mode, weights) for weights in zip(*cells, strict=True)]
        initial = [state[depth * ways : (depth + 1) * ways] for state in states]
        inputs = [X, W, R, torch.cat(biases, 1) if biases else None, lengths, *initial]
        X, *final = torch.onnx.ops.symbolic_multi_out(
            operator, inputs, attributes, dtypes=[X.dtype] * len(shapes), shapes=shapes
        )
        X = torch.cat(X.unbind(1), 2)
        finals.append(final)
    return X, [torch.cat(each) for each in zip(*finals, strict=True)]


def _gates(mode: str, directions: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Stack one weight of each direction, with the gates in ONNX's order."""
    order = _MODES[mode][1]
    stacked = []
    for weight in directions:
        gates = weight.unflatten(0, (len(order), -1))  # onnxruntime can fold this, but no chunk.
        stacked.append(torch.cat([gates[index] for index in order]))
    return torch.stack(stacked)
