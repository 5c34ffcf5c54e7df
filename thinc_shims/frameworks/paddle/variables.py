"""Finding a layer's tensors and dropout rates by position, as Paddle's own names are global."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import nn

from thinc_shims.backend.contract import Kind
from thinc_shims.backend.modes import dropout_attributes

from . import _compat


class NamedTensor(NamedTuple):
    path: str
    tensor: paddle.Tensor
    kind: Kind


def batch_norms() -> tuple[Any, ...]:
    """Return, for `isinstance`, the classes that keep statistics of their batches."""
    return _compat.BATCH_NORM.value, nn.BatchNorm


def named_tensors(module: nn.Layer) -> Iterator[NamedTensor]:
    """Yield the parameters and buffers that have a value, under each of their paths."""
    named = module.named_sublayers(include_self=True, remove_duplicate=False)
    prefixes, layers = zip(*named, strict=True)
    tables = _compat.tensor_tables(layers)
    for prefix, layer, (parameters, buffers) in zip(prefixes, layers, tables, strict=True):
        for name, tensor in (*parameters.items(), *buffers.items()):
            if tensor is None:
                continue
            path = f"{prefix}.{name}" if prefix else name
            if not _compat.IS_INITIALIZED.value(tensor):
                if _compat.awaits_initializer(tensor):
                    tensor.initialize()  # Its shape is known already.
                elif 0 not in tensor.shape:
                    continue
            yield NamedTensor(path, tensor, _kind(layer, name, tensor, name in parameters))


def _kind(layer: nn.Layer, name: str, tensor: paddle.Tensor, is_parameter: bool) -> Kind:
    if not is_parameter:
        return "transient" if _compat.is_transient(layer, name) else "buffer"
    # Paddle lists these as parameters, but it is the forward pass that updates them.
    if name in _compat.BATCH_STATISTICS and isinstance(layer, batch_norms()):
        return "buffer"
    if name in ("weight_u", "weight_v") and isinstance(layer, nn.SpectralNorm):
        return "buffer"
    return "frozen" if tensor.stop_gradient else "trainable"


def replace(module: nn.Layer, path: str, tensor: paddle.Tensor) -> None:
    """Put `tensor` in the place of the variable at `path`."""
    prefix, _, name = path.rpartition(".")
    layers = dict(module.named_sublayers(include_self=True, remove_duplicate=False))
    ((parameters, buffers),) = _compat.tensor_tables([layers[prefix]])
    old = {**buffers, **parameters}[name]
    _compat.set_tensor(layers[prefix], name, tensor)
    for each in layers.values():
        if weights := vars(each).get(_compat.FUSED_WEIGHTS):
            weights[:] = [tensor if weight is old else weight for weight in weights]


_DROPOUTS = (nn.Dropout, nn.Dropout2D, nn.Dropout3D, nn.AlphaDropout, nn.FeatureAlphaDropout)


def dropout_rates(layers: Sequence[nn.Layer]) -> list[tuple[nn.Layer, str]]:
    """Pair each layer that has a dropout rate with the name of that attribute."""
    others = (nn.MultiHeadAttention, _compat.RECURRENT.value)
    return dropout_attributes(layers, ((_DROPOUTS, "p"), (others, "dropout")))
