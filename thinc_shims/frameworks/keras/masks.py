"""Handing the mask of a padded batch to a Keras model in the form that it expects."""

from typing import Any

import keras
from thinc.types import ArgsKwargs

from thinc_shims.backend.masks import is_mask_name, masked_inputs
from thinc_shims.interrupts import interruptible

from . import _compat, members
from .calling import declared, is_graph, with_mask_input

_RECURRENT = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)
_ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)


def call(model: keras.Layer, padded: Any, mask: Any, training: bool) -> Any:
    """Call a model on a padded batch, with the mask as a second input or attached to it."""
    if len(declared(model)) == 2:
        with interruptible():
            return model(with_mask_input(model, padded, mask), training=training)
    if (inputs := _own_inputs(model, padded, mask)) is not None:
        with interruptible():
            return model(*inputs.args, **inputs.kwargs, training=training)
    # Keras passes a tensor's mask to each layer that takes one, and on through the others.
    if keras.backend.is_float_dtype(padded.dtype):
        padded = keras.ops.cast(padded, model.input_dtype) if model.autocast else padded
    padded = _compat.with_mask(padded, mask)
    args = (padded, padded) if isinstance(model, _ATTENTION) else (padded,)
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
        with interruptible():
            return model(*args, training=training)
    finally:
        for layer in mute:
            layer.supports_masking = False


def _own_inputs(model: keras.Layer, padded: Any, mask: Any) -> ArgsKwargs | None:
    """Arrange the inputs of a `call` that asks for the mask in a place that Keras doesn't fill."""
    if is_graph(model) or isinstance(model, _ATTENTION):
        return None
    first, *others = _compat.call_parameters(model).values()
    if first.kind is first.VAR_POSITIONAL:
        return ArgsKwargs((padded, mask), {})
    # Keras fills `mask`, and any other optional argument is not a mask unless it says so.
    unfilled = [
        x.name
        for x in others
        if x.kind is x.VAR_POSITIONAL
        or (x.default is not x.empty and (x.name == "mask" or not is_mask_name(x.name)))
    ]
    if "mask" in unfilled:  # Then only the second argument can be meant.
        others = others[:1]
    inputs = masked_inputs([first, *others], padded, mask, unfilled)
    return inputs if inputs.args[1:] or inputs.kwargs else None
