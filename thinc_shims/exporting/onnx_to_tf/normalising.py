"""Normalisations, and the softmax."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from thinc_shims.exporting.exporter import check_attribute

from .rules import Function, rule
from .values import Tensor, Value, channels_first, channels_last, permuted, unpermuted


def _standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    upcast = tf.cast(x, tf.float32) if x.dtype.size < 4 else x
    centred = upcast - tf.reduce_mean(upcast, axes, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), axes, keepdims=True)
    return tf.cast(centred * tf.math.rsqrt(variance + epsilon), x.dtype)


@rule("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    check_attribute("stash_type", stash_type, 1)
    y = _standardised(x, list(range(len(x.shape)))[axis:], epsilon) * scale
    return y if bias is None else y + bias


@rule("InstanceNormalization")
def instance_norm(x: Value, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Value:
    x, perm = unpermuted(x)
    along_channels = (..., *[None] * (len(perm) - perm[1] - 1))
    y = _standardised(x, list(perm[2:]), epsilon)
    return permuted(y * scale[along_channels] + bias[along_channels], perm)


@rule("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    check_attribute("training_mode", training_mode, 0)
    x = channels_last(x)
    # The statistics are not parameters, whoever asks for their gradient.
    mean, variance = tf.stop_gradient(mean), tf.stop_gradient(variance)
    return channels_first(tf.nn.batch_normalization(x, mean, variance, bias, scale, epsilon))


def _along_axis(function: Function) -> Function:
    def lower(x: Value, *, axis: int = -1) -> Any:
        x, perm = unpermuted(x)
        return permuted(function(x, axis=perm[axis]), perm)

    return lower


rule("Softmax")(_along_axis(tf.nn.softmax))
rule("LogSoftmax")(_along_axis(tf.nn.log_softmax))
