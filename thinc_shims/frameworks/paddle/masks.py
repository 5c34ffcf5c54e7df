"""The mask of a padded batch, in the form that each of Paddle's own layers takes."""

from typing import Any

import paddle
from paddle import nn
from paddle.jit.pir_translated_layer import PirTranslatedLayer
from paddle.nn.layer.rnn import RNNBase

from thinc_shims.backend.masks import call_masked, cannot_pass_mask

_RECURRENT = (RNNBase.forward, nn.RNN.forward, nn.BiRNN.forward)
_ENCODERS = (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward)


def call_with_mask(layer: nn.Layer, padded: paddle.Tensor, mask: paddle.Tensor) -> Any:
    # By the method, because a subclass that has its own forward is the user's.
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
    if isinstance(layer, PirTranslatedLayer):  # Its signature is (*input).
        return layer(*(padded, mask)[: len(layer._input_spec())])
    signature_of = getattr(layer.forward, "dygraph_function", layer.forward)
    return call_masked(layer, signature_of, padded, mask)
