"""Resizing images and other grids."""

import functools
from collections.abc import Callable
from typing import Any

import numpy
import tensorflow as tf

from thinc_shims.exporting.exporter import check_attribute

from .rules import rule
from .values import Known, Sizes, Tensor, Value, dims, permuted, unpermuted


@rule("Resize")
def resize(
    x: Value,
    roi: Value = None,
    scales: Known = None,
    sizes: Sizes = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    """Resize one axis at a time. `roi` and `extrapolation_value` bear only on a refused mode."""
    check_attribute("mode", mode, "nearest", "linear", "cubic")
    check_attribute("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")
    check_attribute("coordinate_transformation_mode", coordinate_transformation_mode, *_SOURCES)
    kernel, reach = (functools.partial(_cubic, cubic_coeff_a), 2) if mode == "cubic" else (_tent, 1)
    x, perm = unpermuted(x)
    for i, axis in enumerate(perm if axes is None else [perm[axis] for axis in axes]):
        if not sizes and scales[i] == 1:
            continue
        size = dims(x)[axis]
        count = sizes[i] if sizes else _scaled(size, scales[i])
        if isinstance(count, int) and count == x.shape[axis] and sizes:
            continue
        old, new = tf.cast(size, tf.float32), tf.cast(count, tf.float32)
        places = tf.cast(tf.range(count, dtype=tf.int64), tf.float32)
        scale = new / old if sizes else scales[i]
        source = _SOURCES[coordinate_transformation_mode](places, scale, old, new)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](tf.clip_by_value(source, 0, old - 1))
            x = tf.gather(x, tf.cast(nearest, tf.int64), axis=axis)
        else:
            shrink = tf.minimum(scale, 1.0) if antialias else 1.0
            x = _blended(x, axis, source, kernel, reach, shrink, bool(exclude_outside))
    return permuted(x, perm)


def _blended(
    x: Tensor,
    axis: int,
    source: Tensor,
    kernel: Callable[[Tensor], Tensor],
    reach: int,
    shrink: Any,
    exclude_outside: bool,
) -> Tensor:
    """Give each place the mean of those around its source, under a kernel widened by `shrink`."""
    radius, last = tf.math.ceil(reach / shrink), tf.cast(dims(x)[axis] - 1, tf.float32)
    taps = tf.floor(source)[:, None] + tf.range(1 - radius, radius + 1)
    inside = tf.clip_by_value(taps, 0, last)
    weights = kernel(abs(taps - source[:, None]) * shrink)
    weights = tf.where(tf.equal(taps, inside), weights, 0) if exclude_outside else weights
    weights = tf.cast(weights / tf.reduce_sum(weights, 1, keepdims=True), x.dtype)
    terms = tf.gather(x, tf.cast(inside, tf.int64), axis=axis)
    return tf.reduce_sum(terms * weights[(..., *[None] * (len(x.shape) - axis - 1))], axis + 1)


def _tent(distance: Tensor) -> Tensor:
    return tf.maximum(1 - distance, 0)


def _cubic(a: float, t: Tensor) -> Tensor:
    near, far = ((a + 2) * t - a - 3) * t * t + 1, (((t - 5) * t + 8) * t - 4) * a
    return tf.where(t <= 1, near, tf.where(t < 2, far, 0))


def _scaled(size: Any, scale: float) -> Any:
    if isinstance(size, int):
        return int(numpy.float32(size * scale))
    return tf.cast(tf.cast(size, tf.float32) * scale, tf.int64)


_SOURCES = {
    "align_corners": lambda i, scale, old, new: tf.math.divide_no_nan(i * (old - 1), new - 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: tf.where(new >= 2, (i + 0.5) / scale - 0.5, 0),
}
_ROUNDINGS = {
    "ceil": tf.math.ceil,
    "floor": tf.floor,
    "round_prefer_ceil": lambda x: tf.floor(x + 0.5),
    "round_prefer_floor": lambda x: tf.math.ceil(x - 0.5),
}
