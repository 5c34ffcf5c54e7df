"""Finding a layer's tensors and dropout rates by position, as Paddle's own names are global."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import paddle
from paddle import nn
from paddle.nn.layer.norm import _BatchNormBase
from paddle.nn.layer.rnn import RNNBase

from thinc_shims.backend.contract import Kind
from thinc_shims.backend.modes import dropout_attributes

BATCH_NORMS = (_BatchNormBase, nn.BatchNorm)

# Paddle lists these as parameters, but it is the forward pass that updates them.
_STATISTICS = ((BATCH_NORMS, ("_mean", "_variance")), (nn.SpectralNorm, ("weight_u", "weight_v")))


class NamedTensor(NamedTuple):
    path: str
    tensor: paddle.Tensor
    kind: Kind


def named_tensors(module: nn.Layer) -> Iterator[NamedTensor]:
    for prefix, layer in module.named_sublayers(include_self=True, remove_duplicate=False):
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if tensor is None:
                continue
            path = f"{prefix}.{name}" if prefix else name
            if not tensor._is_initialized():
                if getattr(tensor, "_init_func", None) is not None:
                    tensor.initialize()  # Made under LazyGuard, with its shape known already.
                elif 0 not in tensor.shape:
                    continue
            yield NamedTensor(path, tensor, _kind(layer, name, tensor))


def _kind(layer: nn.Layer, name: str, tensor: paddle.Tensor) -> Kind:
    if name not in layer._parameters:
        return "transient" if name in layer._non_persistable_buffer_names_set else "buffer"
    if any(name in names and isinstance(layer, kind) for kind, names in _STATISTICS):
        return "buffer"
    return "frozen" if tensor.stop_gradient else "trainable"


def replace(module: nn.Layer, path: str, tensor: paddle.Tensor) -> None:
    *steps, name = path.split(".")
    layer = module
    for step in steps:
        layer = layer._sub_layers[step]
    table = layer._parameters if name in layer._parameters else layer._buffers
    old, table[name] = table[name], tensor
    for each in module.sublayers(include_self=True):
        if weights := vars(each).get("_all_weights"):  # What an RNN's fused kernel reads.
            weights[:] = [tensor if weight is old else weight for weight in weights]


_RATES = (
    ((nn.Dropout, nn.Dropout2D, nn.Dropout3D, nn.AlphaDropout, nn.FeatureAlphaDropout), "p"),
    ((nn.MultiHeadAttention, RNNBase), "dropout"),
)


def dropout_rates(layers: Sequence[nn.Layer]) -> list[tuple[nn.Layer, str]]:
    """Each layer that has a rate, and the name of the attribute."""
    return dropout_attributes(layers, _RATES)
