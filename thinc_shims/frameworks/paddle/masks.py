"""The mask of a padded batch, in the form that each of Paddle's own layers takes."""

from typing import Any

import paddle
from paddle import nn

from thinc_shims.backend.masks import (
    DeclaredInput,
    call_masked,
    cannot_pass_mask,
    fitted_rank,
    mask_position,
)

from . import _compat

# LSTM, GRU and SimpleRNN have the same method.
_RECURRENT = (nn.LSTM.forward, nn.RNN.forward, nn.BiRNN.forward)
_ENCODERS = (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward)


def call_with_mask(layer: nn.Layer, padded: paddle.Tensor, mask: paddle.Tensor) -> Any:
    """Call a layer on a padded batch, whose mask is True for the real steps."""
    # Layers are told apart by the method, because a subclass with its own is the user's.
    forward = type(layer).forward
    if forward in _RECURRENT:
        steps = padded.transpose([1, 0, 2]) if layer.time_major else padded
        outputs, _ = layer(steps, None, mask.astype("int64").sum(axis=1))
        return outputs.transpose([1, 0, 2]) if layer.time_major else outputs
    if forward in _ENCODERS:
        return layer(padded, mask.unsqueeze([1, 2]))
    if forward is nn.MultiHeadAttention.forward:
        return layer(padded, None, None, mask.unsqueeze([1, 2]))
    if forward is nn.Sequential.forward:
        for inner in layer.sublayers():
            if type(inner).forward in (*_RECURRENT, nn.MultiHeadAttention.forward):
                raise cannot_pass_mask(layer, inner)
    if _compat.has_loaded_program([layer]):  # Its signature is (*input).
        return layer(*_for_program(_compat.input_specs(layer), padded, mask))
    signature_of = getattr(layer.forward, "dygraph_function", layer.forward)
    return call_masked(layer, signature_of, padded, mask)


def _for_program(specs: list[Any], padded: paddle.Tensor, mask: paddle.Tensor) -> list[Any]:
    """Arrange the batch and its mask as a program was saved for."""
    given = [padded]
    if len(specs) > 1:
        declared = [DeclaredInput(x.name or "", x.dtype, x.shape) for x in specs]
        slot = declared[position := mask_position(declared)]
        given.insert(position, fitted_rank(mask, slot).astype(slot.dtype))
    return given
