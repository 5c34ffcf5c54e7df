"""Convolution and pooling. TensorFlow's CPU kernels need the channels last."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from thinc_shims.exporting.exporter import check_attribute

from .rules import rule
from .values import Tensor, Value, channels_first, channels_last, dims, permuted, reshaped, tensor

Ints = Sequence[int] | None


class _Window:
    """A kernel's way over the spatial axes of `x`, which has its channels last."""

    def __init__(
        self,
        x: Tensor,
        kernel: Sequence[int],
        strides: Ints,
        dilations: Ints,
        pads: Ints,
        auto: str,
    ) -> None:
        self.rank = rank = len(kernel)
        check_attribute("spatial axes", rank, 1, 2, 3)
        check_attribute("auto_pad", auto, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        self.kernel = list(kernel)
        self.strides, self.dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
        self.spans = [(k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True)]
        pads = pads or [0] * 2 * rank
        self.pads: list[list[Any]] = [[pads[i], pads[rank + i]] for i in range(rank)]
        if auto.startswith("SAME"):
            for i, size in enumerate(dims(x)[1:-1]):
                stride = self.strides[i]
                total = self.spans[i] - 1 - (0 if stride == 1 else (size - 1) % stride)
                total = (total + abs(total)) // 2
                halves = [total // 2, total - total // 2]
                self.pads[i] = halves if auto == "SAME_UPPER" else halves[::-1]

    def overhang(self) -> list[list[Any]]:
        """Return the padding that `ceil_mode` adds. The last window may not start in padding."""
        steps = zip(self.pads, self.strides, self.spans, strict=True)
        return [[0, max(min(s - 1, span - 1 - after), 0)] for (_, after), s, span in steps]

    def shortfall(self, x: Tensor) -> list[list[Any]]:
        """Return the padding that gives one window to an input a little shorter than that.

        onnxruntime and Paddle pool so, because they round the number of strides towards zero.
        """
        widths = []
        for size, pads, stride, span in zip(
            dims(x)[1:-1], self.pads, self.strides, self.spans, strict=True
        ):
            if stride == 1 or not isinstance(pads[0], int) or span - sum(pads) <= 1:
                widths.append([0, 0])
            elif isinstance(missing := span - sum(pads) - size, int):
                widths.append([0, missing if 0 < missing < stride else 0])
            else:
                widths.append([0, tf.maximum(missing, 0) * tf.cast(missing < stride, tf.int64)])
        return widths

    def slide(self, operation: Any, x: Tensor) -> Tensor:
        """Run `operation(x, strides, dilations)`, which can't take both at once."""
        if max(self.dilations) == 1 or max(self.strides) == 1:
            return operation(x, self.strides, self.dilations)
        y = operation(x, [1] * self.rank, self.dilations)
        return y[(slice(None), *(slice(None, None, stride) for stride in self.strides))]


def _padded(x: Tensor, pads: Sequence[Sequence[Any]], value: float = 0) -> Tensor:
    if all(isinstance(n, int) and n == 0 for pair in pads for n in pair):
        return x
    widths = tf.convert_to_tensor([[0, 0], *pads, [0, 0]], tf.int64)
    # With oneDNN, TensorFlow aborts the process on int64 widths before a 3-d convolution.
    return tf.pad(x, tf.cast(widths, tf.int32), constant_values=value)


def _kernel_last(w: Value) -> Tensor:
    return tensor(permuted(w, [*range(2, len(w.shape)), 1, 0]))


@rule("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Tensor = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    x, w = channels_last(x), _kernel_last(w)
    *kernel, width, _ = w.shape
    check_attribute("kernel_shape", kernel_shape or kernel, kernel)
    window = _Window(x, kernel, strides, dilations, pads, auto_pad)

    def convolve(x: Tensor, strides: list[int], dilations: list[int]) -> Tensor:
        if group > 1 and width == 1 and window.rank < 3 and len(set(strides)) == 1:
            return _depthwise(x, reshaped(w, [*kernel, group, -1]), strides[0], dilations)
        # A group at a time, because the CPU has no gradient for a grouped convolution.
        pairs = zip(_split(x, group, -1), _split(w, group, -1), strict=True)
        parts = [tf.nn.convolution(x, w, strides, dilations=dilations) for x, w in pairs]
        return tf.concat(parts, -1)

    y = window.slide(convolve, _padded(x, window.pads))
    return channels_first(y if bias is None else tf.nn.bias_add(y, bias))


def _split(x: Tensor, groups: int, axis: int) -> list[Tensor]:
    return [x] if groups == 1 else tf.split(x, groups, axis)


def _depthwise(x: Tensor, w: Tensor, stride: int, dilations: list[int]) -> Tensor:
    if len(dilations) == 1:
        return tf.squeeze(_depthwise(tf.expand_dims(x, 1), w[None], stride, [1, *dilations]), 1)
    return tf.nn.depthwise_conv2d(x, w, [1, stride, stride, 1], "VALID", dilations=dilations)


@rule("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Tensor = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    check_attribute("auto_pad", auto_pad, "NOTSET", "VALID")
    x, w = channels_last(x), _kernel_last(w)
    *kernel, width, _ = w.shape
    check_attribute("kernel_shape", kernel_shape or kernel, kernel)
    window = _Window(x, kernel, strides, dilations, pads, auto_pad)
    for axis, (span, step) in enumerate(zip(window.spans, window.dilations, strict=True)):
        if step > 1:  # The CPU's kernel can't dilate, so put zeros between the weights.
            w = tf.concat([w, tf.zeros_like(w)], axis)
            places = [kernel[axis] if i % step else i // step for i in range(span)]
            w = tf.gather(w, places, axis=axis)
    batch, *sizes, _ = dims(x)
    full = [(n - 1) * s + k for n, s, k in zip(sizes, window.strides, window.spans, strict=True)]
    shape = [tf.cast(n, tf.int32) for n in (batch, *full, width)]
    pairs = zip(_split(x, group, -1), _split(w, group, -1), strict=True)
    parts = [tf.nn.conv_transpose(x, w, shape, window.strides, "VALID") for x, w in pairs]
    y = tf.ensure_shape(tf.concat(parts, -1), [x.shape[0], *[None] * window.rank, width * group])
    y = _padded(y, [[0, extra] for extra in output_padding or [0] * window.rank])
    y = y[(slice(None), *(slice(before, -after or None) for before, after in window.pads))]
    return channels_first(y if bias is None else y + bias)


def _pool(x: Tensor, window: _Window, kind: str) -> Tensor:
    def pool(x: Tensor, strides: list[int], dilations: list[int]) -> Tensor:
        if max(dilations) > 1:
            return tf.nn.pool(x, window.kernel, kind, dilations=dilations)
        function = tf.nn.max_pool if kind == "MAX" else tf.nn.avg_pool
        return function(x, window.kernel, strides, "VALID")

    return window.slide(pool, x)


@rule("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Value:
    """Take each window's maximum. `storage_order` bears only on the indices, which are refused."""
    x = channels_last(x)
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    lowest = -math.inf if x.dtype.is_floating else x.dtype.min
    extra = window.overhang() if ceil_mode and auto_pad == "NOTSET" else window.shortfall(x)
    x = _padded(_padded(x, window.pads, lowest), extra, lowest)
    return channels_first(_pool(x, window, "MAX"))


@rule("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    x = channels_last(x)
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    extra = window.overhang() if ceil_mode and auto_pad == "NOTSET" else window.shortfall(x)
    if count_include_pad:
        x = _padded(x, window.pads)
    uncounted = [extra] if count_include_pad else [window.pads, extra]
    padded, counted = x, tf.ones([1, *(tf.cast(n, tf.int32) for n in dims(x)[1:-1]), 1], x.dtype)
    for widths in uncounted:
        padded, counted = _padded(padded, widths), _padded(counted, widths)
    y = _pool(padded, window, "AVG")
    return channels_first(y if padded is x else y / _pool(counted, window, "AVG"))


@rule("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    x = channels_last(x)
    return channels_first(tf.reduce_mean(x, list(range(1, len(x.shape) - 1)), keepdims=True))


@rule("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    x = channels_last(x)
    return channels_first(tf.reduce_max(x, list(range(1, len(x.shape) - 1)), keepdims=True))
