"""Fourier transforms. ONNX keeps a complex number as a last axis of two."""

import math
from typing import Any

import tensorflow as tf
from onnx import TensorProto, helper

from . import values
from .rules import rule
from .values import Known, Sizes, Tensor, Value, dims, permuted, tensor


def _complex(x: Tensor) -> Tensor:
    return tf.complex(x[..., 0], x[..., 1] if x.shape[-1] == 2 else tf.zeros_like(x[..., 0]))


def _pairs(z: Tensor) -> Tensor:
    return tf.stack([tf.math.real(z), tf.math.imag(z)], -1)


def _fitted(z: Tensor, length: Any) -> Tensor:
    """Cut the last axis to a length, or pad it with zeros."""
    missing = tf.maximum(tf.cast(length, tf.int64) - dims(z)[-1], 0)
    return tf.pad(z, [[0, 0]] * (len(z.shape) - 1) + [[0, missing]])[..., :length]


def _transform(z: Tensor, is_inverse: bool, is_onesided: bool, length: Any) -> Tensor:
    """Transform the last axis. Only the complex transforms have a gradient at every length."""
    if is_inverse and is_onesided:  # It takes half of a spectrum, and gives real numbers.
        length = 2 * (dims(z)[-1] - 1) if length is None else length
        half = _fitted(z, length // 2 + 1)
        mirrored = tf.math.conj(tf.reverse(half[..., 1 : (length + 1) // 2], [-1]))
        return tf.math.real(tf.signal.ifft(tf.concat([half, mirrored], -1)))[..., None]
    z = z if length is None else _fitted(z, length)
    result = tf.signal.ifft(z) if is_inverse else tf.signal.fft(z)
    return _pairs(result[..., : dims(z)[-1] // 2 + 1] if is_onesided else result)


@rule("DFT")
def dft(
    x: Value, length: Sizes = None, axis: Known = -2, *, inverse: int = 0, onesided: int = 0
) -> Value:
    rank = len(x.shape)
    axis = (axis[0] if isinstance(axis, list) else axis) % rank
    order = [*(each for each in range(rank - 1) if each != axis), axis, rank - 1]
    z = _complex(tensor(permuted(x, order)))
    result = _transform(z, bool(inverse), bool(onesided), length and length[0])
    return permuted(result, values.inverse(order))


@rule("STFT")
def stft(
    signal: Tensor, step: Sizes, window: Tensor = None, length: Sizes = None, *, onesided: int = 1
) -> Tensor:
    size = dims(window)[0] if window is not None else length[0]
    signal = signal if len(signal.shape) == 3 else signal[..., None]
    starts = tf.range(0, dims(signal)[1] - size + 1, step[0], dtype=tf.int64)
    frames = tf.gather(signal, starts[:, None] + tf.range(size, dtype=tf.int64), axis=1)
    frames = frames if window is None else frames * window[:, None]
    return _transform(_complex(frames), False, bool(onesided), None)


def _add_window(name: str, *weights: float) -> None:
    """Add the rule for a window that is a sum of cosines with these weights."""

    @rule(name)
    def window(
        size: Tensor, *, periodic: int = 1, output_datatype: int = TensorProto.FLOAT
    ) -> Tensor:
        count = tf.cast(tf.reshape(size, []), tf.float64)
        angles = 2 * math.pi * tf.range(count) / (count if periodic else count - 1)
        total = tf.add_n([weight * tf.cos(k * angles) for k, weight in enumerate(weights)])
        return tf.cast(total, helper.tensor_dtype_to_np_dtype(output_datatype))


# ONNX's own test cases disagree on the weights of HammingWindow, so that is refused.
_add_window("HannWindow", 0.5, -0.5)
_add_window("BlackmanWindow", 0.42, -0.5, 0.08)
