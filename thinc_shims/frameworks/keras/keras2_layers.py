"""What Keras 2 computed under names that mean something else in Keras 3.

Most of it concerns masks. Those layers are subclasses with their parents' names, registered with
Keras, so that a converted model keeps its meaning when it is saved again or copied.
"""

from functools import reduce
from typing import Any

import keras
from keras import ops

from . import _compat

PACKAGE = "thinc_shims"

RECURRENT = ("RNN", "SimpleRNN", "GRU", "LSTM", "Bidirectional")
RECURRENT_CONVOLUTIONS = ("ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")


@keras.saving.register_keras_serializable(PACKAGE)
def keras2_hard_sigmoid(x: Any) -> Any:
    """Compute Keras 2's hard sigmoid, whose slope is 0.2 and not the 1/6 of Keras 3."""
    return ops.clip(0.2 * x + 0.5, 0.0, 1.0)


def _unmasked(x: Any) -> Any:
    """Return an equal tensor without the mask, which is attached to the tensor object."""
    return ops.multiply(x, ops.ones((), x.dtype))


class _PassesMask(keras.Layer):
    # This is a property, because the parent's constructor assigns its own answer.
    supports_masking = property(lambda self: True, lambda self, value: None)


class _DropsMask(keras.Layer):
    supports_masking = property(lambda self: False, lambda self, value: None)

    def call(self, inputs: Any) -> Any:
        return _unmasked(super().call(inputs))


class _Recurrent(_PassesMask):
    def compute_mask(self, inputs: Any, mask: Any) -> Any:
        if not self.return_sequences:
            return None
        mask = keras.tree.flatten(mask)[0]
        return mask if getattr(self, "merge_mode", True) else [mask, mask]


class _TimeDistributed(_PassesMask):
    def compute_mask(self, inputs: Any, mask: Any) -> Any:
        extra_axes = () if mask is None else tuple(range(2, len(mask.shape)))
        if isinstance(self.layer, keras.Model):
            outputs = getattr(self.layer, "outputs", ())
            if extra_axes or any(_compat.mask_of(x) is not None for x in outputs):
                raise ValueError("masks aren't converted through a model inside TimeDistributed.")
        elif self.layer.supports_masking:
            inner = self.layer.compute_mask(inputs, mask)
            if inner is not None:
                return inner
        return ops.any(mask, axis=extra_axes) if extra_axes else mask


class _Merge(_compat.MergeHook, _PassesMask):
    """A merging layer that treats masks as Keras 2 did.

    Keras 3 leaves masked values out of the result, and keeps a step if any input does.
    """

    before_merge = staticmethod(_unmasked)

    def compute_mask(self, inputs: list[Any], mask: Any = None) -> Any:
        present = [m for m in mask or () if m is not None]
        if not present:
            return None
        rank = len(inputs[0].shape)
        axis = getattr(self, "axis", -1) % rank
        return reduce(ops.logical_and, present) if axis == rank - 1 else ops.concatenate(mask, axis)


def _lower(scores: Any, mask: Any) -> Any:
    """Lower the masked scores, as Keras 2 did.

    A wholly masked row then gets equal weights, where Keras 3 gives zeros.
    """
    if mask is None:
        return scores
    lowest = -65504.0 if keras.backend.standardize_dtype(scores.dtype) == "float16" else -1e9
    return scores + (1.0 - ops.cast(mask, scores.dtype)) * lowest


class _Softmax(keras.Layer):
    def call(self, inputs: Any, mask: Any = None) -> Any:
        return super().call(_lower(inputs, mask))


class _Attention(_compat.AttentionHook):
    def mask_scores(self, scores: Any, mask: Any) -> Any:
        while mask is not None and len(mask.shape) < len(scores.shape):
            mask = ops.expand_dims(mask, -2 * len(self.attention_axes) - 1)
        return _lower(scores, mask)


_MERGES = ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract")
MASKING: dict[str, type] = {
    **dict.fromkeys(RECURRENT + RECURRENT_CONVOLUTIONS, _Recurrent),
    **dict.fromkeys(_MERGES, _Merge),
    **dict.fromkeys(("Identity", "Normalization", "Rescaling"), _DropsMask),
    "MultiHeadAttention": _Attention,
    "Softmax": _Softmax,
    "TimeDistributed": _TimeDistributed,
}

for _name, _changes in MASKING.items():
    _class = type(_name, (_changes, getattr(keras.layers, _name)), {"__module__": __name__})
    keras.saving.register_keras_serializable(PACKAGE)(_class)
