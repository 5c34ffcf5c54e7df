"""Operators that make tensors, rearrange them, or pick from them."""

import functools
from typing import Any

import numpy

from thinc_shims.exporting.exporter import Unsupported, check_attribute
from thinc_shims.exporting.onnx_rounding import arange, slice_ends

from .builder import Builder, Function, known, rule

_PLAIN: dict[str, Function] = {
    "assign": lambda g, x: x,
    "builtin.combine": lambda g, *xs: list(xs),
    "builtin.split": lambda g, xs: tuple(xs),
    "concat": lambda g, xs, axis: g.Concat(*xs, axis=known(axis)[0]),
    "flip": lambda g, x, *, axis: g.Slice(x, *_each(axis, -1, -(2**62)), axis, *_each(axis, -1)),
    "gather_nd": lambda g, x, index: g.GatherND(x, g.cast(index, "int64")),
    "index_select": lambda g, x, index, *, axis: g.Gather(x, index, axis=axis),
    "numel": lambda g, x: g.Size(x),
    "reshape": lambda g, x, shape: g.Reshape(x, g.ints(shape)),
    "shape64": lambda g, x: g.Shape(x),
    "stack": lambda g, xs, *, axis: g.Concat(*(g.Unsqueeze(x, [axis]) for x in xs), axis=axis),
    "take_along_axis": lambda g, x, index, *, axis: g.GatherElements(x, index, axis=axis),
    "transpose": lambda g, x, *, perm: g.Transpose(x, perm=[axis % x.ndim for axis in perm]),
    "tril": lambda g, x, *, diagonal: g.Trilu(x, diagonal, upper=0),
    "triu": lambda g, x, *, diagonal: g.Trilu(x, diagonal, upper=1),
}
# Their dtype is that of their result, which the builder has.
_MAKING: dict[str, Function] = {
    "arange": lambda g, *bounds: arange(g, *map(g.scalar, bounds)),
    "assign_value_": lambda g, _, *, shape, values: numpy.array(values, g.dtype).reshape(shape),
    "full": lambda g, *, shape, value: numpy.full(shape, value, g.dtype),
    "full_int_array": lambda g, *, value: numpy.array(value, g.dtype),
    "full_like": lambda g, x, value: g.Expand(g.scalar(value), g.Shape(x)),
    "full_with_tensor": lambda g, value, shape: g.Expand(g.scalar(value), g.ints(shape)),
}
for _name, _function in _PLAIN.items():
    rule(_name)(_function)
for _name, _function in _MAKING.items():
    rule(_name, inert="dtype")(_function)


def _each(axes: list[int], *values: int) -> list[list[int]]:
    return [[value] * len(axes) for value in values]


@rule("full_batch_size_like", inert="dtype")
def full_batch_size_like(
    g: Builder, x: Any, *, shape: list[int], value: float, input_dim_idx: int, output_dim_idx: int
) -> str:
    sizes: list[Any] = [[size] for size in shape]
    sizes[output_dim_idx] = g.size(x, input_dim_idx)
    return g.Expand(numpy.array(value, g.dtype), g.Concat(*sizes, axis=0))


@rule("flatten")
def flatten(g: Builder, x: Any, *, start_axis: int, stop_axis: int) -> str:
    if not x.ndim:
        return g.Reshape(x, [1])
    start, stop = start_axis % x.ndim, stop_axis % x.ndim + 1
    merged = g.shape[start]
    middle = [merged] if merged >= 0 else g.ReduceProd(g.Shape(x, start=start, end=stop))
    shape = g.Concat(g.Shape(x, end=start), middle, g.Shape(x, start=stop), axis=0)
    return g.Reshape(x, shape, allowzero=1)


@rule("squeeze")
def squeeze(g: Builder, x: Any, axes: Any) -> Any:
    """Drop the axes of size 1.

    Paddle leaves an axis whose size is not 1, so a dynamic one would make the rank dynamic.
    """
    asked = {axis % x.ndim for axis in known(axes)} or set(range(x.ndim))
    if any(x.shape[axis] < 0 for axis in asked) and not known(axes):
        raise Unsupported("no axis, on a tensor whose shape is dynamic")
    dropped = sorted(axis for axis in asked if x.shape[axis] in (1, -1))
    return g.Squeeze(x, dropped) if dropped else x


@rule("unsqueeze")
def unsqueeze(g: Builder, x: Any, axes: Any) -> Any:
    """Add the axes in turn, as each counts in the result of the one before."""
    return functools.reduce(lambda x, axis: g.Unsqueeze(x, [axis]), known(axes), x)


@rule("expand")
def expand(g: Builder, x: Any, shape: Any) -> str:
    """Broadcast to a shape, in which Paddle's -1 for "as it is" becomes ONNX's 1."""
    return g.Expand(x, g.Abs(g.ints(shape)))


@rule("expand_as")
def expand_as(g: Builder, x: Any, like: Any, *, target_shape: list[int]) -> str:
    return g.Expand(x, target_shape if like is None else g.Shape(like))


@rule("broadcast_tensors")
def broadcast_tensors(g: Builder, xs: list[Any]) -> list[str]:
    shape = g.Shape(functools.reduce(lambda x, y: g.Expand(x, g.Shape(y)), xs))
    return [g.Expand(x, shape) for x in xs]


@rule("tile")
def tile(g: Builder, x: Any, repeats: Any) -> str:
    count, rank = len(repeats) if isinstance(repeats, list) else repeats.shape[0], len(g.shape)
    x = g.Unsqueeze(x, list(range(rank - x.ndim))) if rank > x.ndim else x
    return g.Tile(x, g.Concat([1] * (rank - count), g.ints(repeats), axis=0))


@rule("slice", inert="infer_flags")
def slice_(g: Builder, x: Any, starts: Any, ends: Any, *, axes: list, decrease_axis: list) -> str:
    starts, ends = g.ints(starts), g.ints(ends)
    if not decrease_axis:
        return g.Slice(x, starts, ends, axes)
    # A single index of -1 that is computed at run time comes as the range from -1 to 0.
    is_last = g.And(g.Equal(starts, -1), numpy.isin(axes, decrease_axis))
    return g.Squeeze(g.Slice(x, starts, g.Where(is_last, 2**62, ends), axes), decrease_axis)


@rule("strided_slice")
def strided_slice(g: Builder, x: Any, starts: Any, ends: Any, steps: Any, *, axes: list) -> str:
    starts, ends, steps = map(g.ints, (starts, ends, steps))
    if not isinstance(steps, numpy.ndarray) or (steps < 0).any():
        ends = slice_ends(g, x, starts, ends, axes, steps)
    return g.Slice(x, starts, ends, axes, steps)


@rule("repeat_interleave", inert="output_size")
def repeat_interleave(g: Builder, x: Any, *, repeats: int, axis: int) -> str:
    count = g.Mul(g.scalar(g.size(x, axis % x.ndim), "int64"), repeats)
    return g.Gather(x, g.Div(g.Range(0, count, 1), repeats), axis=axis)


@rule("repeat_interleave_with_tensor_index", inert="output_size")
def repeat_each(g: Builder, x: Any, repeats: Any, *, axis: int) -> str:
    """Give each place the item whose run of repeats it lies in."""
    ends = g.CumSum(g.ints(repeats), 0)
    places = g.Unsqueeze(g.Range(0, g.Gather(ends, -1), 1), [1])
    items = g.ReduceSum(g.cast(g.GreaterOrEqual(places, ends), "int64"), [1], keepdims=0)
    return g.Gather(x, items, axis=axis)


@rule("roll")
def roll(g: Builder, x: Any, shifts: Any, *, axis: list[int]) -> str:
    y = x if axis else g.Reshape(x, [-1])
    for shift, each in zip(known(shifts), axis or [0], strict=True):
        size = g.scalar(g.size(y, each % x.ndim), "int64")
        y = g.Gather(y, g.Mod(g.Sub(g.Range(0, size, 1), shift), size), axis=each)
    return y if axis else g.Reshape(y, g.Shape(x))


@rule("channel_shuffle")
def channel_shuffle(g: Builder, x: Any, *, groups: int, data_format: str) -> str:
    axis = x.ndim - 1 if data_format.endswith("C") else 1
    order = numpy.arange(x.shape[axis], dtype="int64").reshape(groups, -1).T.ravel()
    return g.Gather(x, order, axis=axis)


@rule("pixel_shuffle")
def pixel_shuffle(g: Builder, x: Any, *, upscale_factor: int, data_format: str) -> str:
    y = g.DepthToSpace(g.channels_first(x, data_format), blocksize=upscale_factor, mode="CRD")
    return g.channels_back(y, data_format)


@rule("gather")
def gather(g: Builder, x: Any, index: Any, axis: Any) -> str:
    return g.Gather(x, g.ints(index) if index.ndim else index, axis=known(axis)[0])


@rule("split_with_num")
def split_with_num(g: Builder, x: Any, axis: Any, *, num: int) -> list[str]:
    return g.Split(x, axis=known(axis)[0], num_outputs=num, outputs=num)


@rule("split")
def split(g: Builder, x: Any, sections: Any, axis: Any) -> list[str]:
    sizes, (axis,) = known(sections), known(axis)
    rest = g.Sub(g.size(x, axis), sum(sizes) + 1)
    parts = g.Concat(*([size] if size >= 0 else rest for size in sizes), axis=0)
    return g.Split(x, parts, axis=axis, outputs=len(sizes))


@rule("unbind")
def unbind(g: Builder, x: Any, *, axis: int) -> list[str]:
    return [g.Gather(x, index, axis=axis) for index in range(x.shape[axis])]


@rule("one_hot")
def one_hot(g: Builder, x: Any, classes: Any) -> str:
    places = g.Range(0, g.scalar(classes, "int64"), 1)
    return g.cast(g.Equal(g.Unsqueeze(g.cast(x, "int64"), [-1]), places))


@rule("sequence_mask", inert="out_dtype")
def sequence_mask(g: Builder, lengths: Any, most: Any) -> str:
    lengths = g.cast(lengths, "int64")
    is_open = isinstance(most, numpy.ndarray) and most.item() < 0
    most = g.ReduceMax(lengths, keepdims=0) if is_open else g.scalar(most, "int64")
    return g.cast(g.Less(g.Range(0, most, 1), g.Unsqueeze(lengths, [-1])))


@rule("pad")
def pad(g: Builder, x: Any, value: Any, *, paddings: list[int]) -> str:
    return g.Pad(x, paddings[::2] + paddings[1::2], g.scalar(value))


_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@rule("pad3d")
def pad3d(g: Builder, x: Any, pads: Any, *, mode: str, pad_value: float, data_format: str) -> str:
    """Pad the spatial axes, whose pads come in pairs from the last axis to the first."""
    check_attribute("mode", mode, *_MODES)
    axes = [4, 3, 2] if data_format == "NCDHW" else [3, 2, 1]
    order = [0, 2, 4, 1, 3, 5]
    pads = g.ints(pads)
    pads = pads[order] if isinstance(pads, numpy.ndarray) else g.Gather(pads, order)
    return g.Pad(x, pads, pad_value, axes, mode=_MODES[mode])
