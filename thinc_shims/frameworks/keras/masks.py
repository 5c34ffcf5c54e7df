"""Handing the mask of a padded batch to a Keras model in the form that it expects."""

from typing import Any

import keras

from . import _compat, members
from .calling import declared, is_graph

_RECURRENT = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)


def call(model: keras.Layer, padded: Any, mask: Any, training: bool) -> Any:
    """Call a model on a padded batch, with the mask as a second input or attached to it."""
    if len(declared(model)) == 2:
        return model([padded, mask], training=training)
    if not is_graph(model) and _second_is_mask(model):
        return model(padded, mask, training=training)
    # Keras passes a tensor's mask to each layer that takes one, and on through the others.
    if keras.backend.is_float_dtype(padded.dtype):
        padded = keras.ops.cast(padded, model.input_dtype) if model.autocast else padded
    padded = _compat.with_mask(padded, mask)
    args = (padded, padded) if isinstance(model, keras.layers.MultiHeadAttention) else (padded,)
    # These compute their output's mask, but in Keras 3.16 don't hand it to the next layer.
    mute = [
        x for x in members.flatten(model) if isinstance(x, _RECURRENT) and not x.supports_masking
    ]
    # A model's own output mask isn't used, so Keras needn't warn that it is lost.
    if not model.supports_masking and "mask" in _compat.call_parameters(model):
        mute.append(model)
    try:
        for layer in mute:
            layer.supports_masking = True
        return model(*args, training=training)
    finally:
        for layer in mute:
            layer.supports_masking = False


def _second_is_mask(model: keras.Layer) -> bool:
    """Tell whether `call` requires a second argument, under a name that Keras doesn't fill."""
    first, *others = _compat.call_parameters(model).values()
    if first.kind is first.VAR_POSITIONAL:
        return True
    if not others or isinstance(model, keras.layers.MultiHeadAttention):
        return False
    second = others[0]
    is_plain = second.kind is second.POSITIONAL_OR_KEYWORD and second.name != "training"
    return is_plain and (second.default is second.empty or second.name.endswith("_mask"))
