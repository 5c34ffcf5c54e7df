"""Convolution, pooling and resizing."""

import functools
from typing import Any

import numpy

from thinc_shims.exporting.exporter import Unsupported, check_attribute
from thinc_shims.exporting.onnx_resizing import Axis, are_exact, resize_by, resize_to
from thinc_shims.exporting.onnx_rounding import without_unread_end

from .builder import Builder, known, rule

Ints = list[int]


def _padding(paddings: Ints, algorithm: str, rank: int) -> dict[str, Any]:
    if algorithm == "SAME":
        return {"auto_pad": "SAME_UPPER"}
    if algorithm == "VALID":
        return {"pads": [0] * 2 * rank}
    return {"pads": paddings * 2 if len(paddings) == rank else paddings[::2] + paddings[1::2]}


@rule("conv2d", "conv3d", "depthwise_conv2d")
def conv(
    g: Builder,
    x: Any,
    w: Any,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> str:
    padding = _padding(paddings, padding_algorithm, len(strides))
    x = g.channels_first(x, data_format)
    if padding_algorithm == "SAME":
        dilations = [1] * len(strides)  # Paddle drops the dilation.
        x = without_unread_end(g, x, w.shape[2:], strides)
    y = g.Conv(x, w, strides=strides, dilations=dilations, group=groups, **padding)
    return g.channels_back(y, data_format)


@rule("conv2d_transpose", "depthwise_conv2d_transpose")
def conv_transpose(
    g: Builder,
    x: Any,
    w: Any,
    output_size: Any,
    *,
    strides: Ints,
    paddings: Ints,
    output_padding: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> str:
    check_attribute("output_size", known(output_size), [])
    check_attribute("padding", padding_algorithm, "EXPLICIT", "VALID")
    how = _padding(paddings, padding_algorithm, len(strides))
    how.update(strides=strides, dilations=dilations, output_padding=output_padding or None)
    y = g.ConvTranspose(g.channels_first(x, data_format), w, group=groups, **how)
    return g.channels_back(y, data_format)


@rule("pool2d", "pool3d")
def pool(
    g: Builder,
    x: Any,
    kernel: Any = None,
    *,
    kernel_size: Ints | None = None,
    pooling_type: str,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    ceil_mode: bool,
    exclusive: bool,
    adaptive: bool,
    global_pooling: bool,
    data_format: str,
) -> str:
    check_attribute("pooling_type", pooling_type, "max", "avg")
    kernel, is_max = kernel_size or known(kernel), pooling_type == "max"
    y = g.channels_first(x, data_format)
    if adaptive or global_pooling:
        y = _adaptive(g, y, [1] * len(kernel) if global_pooling else kernel, is_max)
        return g.channels_back(y, data_format)
    rank = len(kernel)
    how = _padding(paddings, padding_algorithm, rank)
    pads = how.get("pads")
    if ceil_mode:
        check_attribute("ceil_mode and padding", padding_algorithm, "EXPLICIT", "VALID")
        ends = [pad + stride - 1 for pad, stride in zip(how["pads"][rank:], strides, strict=True)]
        if any(pad >= size for pad, size in zip(ends, kernel, strict=True)):
            raise Unsupported("ceil_mode and a last window that can lie wholly in the padding")
        how["pads"] = how["pads"][:rank] + ends
    elif pads is None:
        y = without_unread_end(g, y, kernel, strides)
    how.update(kernel_shape=kernel, strides=strides)
    if is_max:
        return g.channels_back(g.MaxPool(y, **how), data_format)
    means = g.AveragePool(y, **how)
    for i in () if exclusive or (pads and not any(pads)) else range(rank):
        share = _real_share(g, y, means, i + 2, kernel[i], strides[i], pads and pads[i])
        means = g.Mul(means, g.Reshape(share, [-1, *[1] * (rank - i - 1)]))
    return g.channels_back(means, data_format)


def _real_share(
    g: Builder, x: Any, pooled: Any, axis: int, kernel: int, stride: int, before: Any
) -> str:
    """Return, for each window along an axis, the share of Paddle's divisor that isn't padding.

    Paddle counts as much padding after the input as there is `before` it, which is None for "SAME".
    """
    size, count = (g.scalar(g.size(each, axis), "int64") for each in (x, pooled))
    if before is None:
        before = g.Div(g.Max(g.Sub(g.Add(g.Mul(g.Sub(count, 1), stride), kernel), size), 0), 2)
    starts = g.Sub(g.Mul(g.Range(0, count, 1), stride), before)
    ends = g.Add(starts, kernel)
    real = g.Sub(g.Min(ends, size), g.Max(starts, 0))
    return g.Div(g.cast(real), g.cast(g.Sub(g.Min(ends, g.Add(size, before)), starts)))


@rule("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(
    g: Builder,
    x: Any,
    *,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    ceil_mode: bool,
    global_pooling: bool,
    adaptive: bool,
) -> str:
    return pool(
        g,
        x,
        kernel_size=kernel_size,
        pooling_type="max",
        strides=strides,
        paddings=paddings,
        padding_algorithm="EXPLICIT",
        ceil_mode=ceil_mode,
        exclusive=True,
        adaptive=adaptive,
        global_pooling=global_pooling,
        data_format="NCHW",
    )


def _adaptive(g: Builder, x: Any, counts: Ints, is_max: bool) -> str:
    """Pool one axis at a time, with a mask that says which of its places each window has."""
    if max(counts) == 1:
        return g.GlobalMaxPool(x) if is_max else g.GlobalAveragePool(x)
    for axis, count in enumerate(counts, 2):
        size = g.Squeeze(g.size(x, axis), [0])
        windows = numpy.arange(count, dtype="int64")[:, None]
        starts = g.Div(g.Mul(windows, size), count)
        ends = g.Div(g.Add(g.Mul(windows + 1, size), count - 1), count)
        places = g.Range(0, size, 1)
        inside = g.And(g.GreaterOrEqual(places, starts), g.Less(places, ends))
        trailing = [1] * (len(counts) + 1 - axis)
        inside = g.Reshape(inside, [count, -1, *trailing])
        spread = g.Where(inside, g.Unsqueeze(x, [axis]), -numpy.inf if is_max else 0.0)
        x = g.node("ReduceMax" if is_max else "ReduceSum", spread, [axis + 1], keepdims=0)
        if not is_max:
            x = g.Div(x, g.Reshape(g.cast(g.Sub(ends, starts)), [count, *trailing]))
    return x


@rule("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp")
def interpolate(
    g: Builder,
    x: Any,
    size: Any,
    sizes: Any,
    scales: Any,
    *,
    data_format: str,
    out_d: int,
    out_h: int,
    out_w: int,
    scale: list[float],
    interp_method: str,
    align_corners: bool,
    align_mode: int,
) -> str:
    if scales is not None:
        raise Unsupported("a scale that is a tensor")
    is_nearest = interp_method == "nearest"
    half_pixel = not (is_nearest or align_corners or align_mode)
    how = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    if is_nearest:
        check_attribute("align_corners", align_corners, False)
        how.update(mode="nearest", nearest_mode="floor")
    elif align_corners:
        how["coordinate_transformation_mode"] = "align_corners"
    elif half_pixel:
        # Only in an image does an output of one place take the first, and not the middle.
        how["coordinate_transformation_mode"] = (
            "pytorch_half_pixel" if x.ndim == 4 else "half_pixel"
        )
    y, given, indices = g.channels_first(x, data_format), sizes or size, range(2, x.ndim)
    is_scaled = given is None and bool(scale)
    if is_scaled and are_exact(scale) and not align_corners:
        return g.channels_back(resize_by(g, y, scale, **how), data_format)
    if is_scaled:
        axes = [Axis(g, y, index, scale=scale[index - 2]) for index in indices]
    else:
        spatial = [out_d, out_h, out_w][2 - x.ndim :] if given is None else g.ints(given)
        axes = [Axis(g, y, index, g.Gather(spatial, index - 2)) for index in indices]
    if not is_nearest and (align_corners or not is_scaled):
        return g.channels_back(resize_to(g, y, axes, **how), data_format)
    is_copy = functools.reduce(g.And, [g.Equal(axis.new, axis.old) for axis in axes])
    for axis in axes:
        axis.set_ratio_where(is_copy, 1)
        if x.ndim == 4:
            axis.set_ratio_where(g.Equal(axis.new, 1), 0)
        y = axis.nearest(y) if is_nearest else axis.blend(y, x.ndim, half_pixel)
    return g.channels_back(y, data_format)
