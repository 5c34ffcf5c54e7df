"""Convolution, pooling and resizing."""

from typing import Any

import numpy

from thinc_shims.exporting.exporter import Unsupported, check_attribute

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
    if padding_algorithm == "SAME":  # Paddle then drops the dilation.
        dilations = [1] * len(strides)
    x = g.channels_first(x, data_format)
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
    how = _padding(paddings, padding_algorithm, len(kernel))
    if ceil_mode:
        check_attribute("ceil_mode and padding", padding_algorithm, "EXPLICIT", "VALID")
        ends = zip(how["pads"][len(kernel) :], strides, kernel, strict=True)
        if any(pad + stride > size for pad, stride, size in ends):
            raise Unsupported("ceil_mode and a last window that can lie wholly in the padding")
    how.update(kernel_shape=kernel, strides=strides, ceil_mode=int(ceil_mode))
    y = g.MaxPool(y, **how) if is_max else g.AveragePool(y, count_include_pad=1 - exclusive, **how)
    return g.channels_back(y, data_format)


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
    how = {"mode": "nearest", "nearest_mode": "floor"}
    source = "asymmetric"
    if interp_method == "nearest":
        check_attribute("align_corners", align_corners, False)
    else:
        how = {"mode": "linear"}
        source = "align_corners" if align_corners else source if align_mode else "half_pixel"
    y = g.channels_first(x, data_format)
    given = sizes or size
    if given is None and scale:
        target: list[Any] = [numpy.array([1, 1, *scale], "float32")]
    else:
        spatial = [out_d, out_h, out_w][2 - x.ndim :] if given is None else g.ints(given)
        target = [None, g.Concat(g.Shape(y, end=2), spatial, axis=0)]
    y = g.Resize(y, None, *target, coordinate_transformation_mode=source, **how)
    return g.channels_back(y, data_format)
