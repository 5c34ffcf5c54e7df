"""Operators that make tensors, measure them, or give them another shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
import tensorflow as tf
from onnx.helper import np_dtype_to_tensor_dtype

from thinc_shims.exporting.exporter import Unsupported, check_attribute

from . import values
from .rules import RULES, moving, rule
from .values import Known, Permuted, Sizes, Tensor, Value, dims, is_few, reshaped, tensor, vector


@rule("Constant")
def constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    for floats in (value_float, value_floats):
        if floats is not None:
            return numpy.array(floats, "float32")
    for ints in (value_int, value_ints):
        if ints is not None:
            return numpy.array(ints, "int64")
    return value


@rule("Identity")
def identity(x: Value) -> Value:
    return x


@rule("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1) -> Value:
    dtype = tf.as_dtype((like.base if isinstance(like, Permuted) else tensor(like)).dtype)
    return RULES["Cast"]([x], {"to": np_dtype_to_tensor_dtype(numpy.dtype(dtype.as_numpy_dtype))})


def _as_shape(sizes: Sequence[Any]) -> list[Any]:
    return [numpy.int64(n) if isinstance(n, int) else n for n in sizes]


@rule("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = dims(x)[start:end]
    return values.partial(_as_shape(sizes), [len(sizes)])


@rule("Size")
def size_of(x: Value) -> Value:
    return values.partial(_as_shape([math.prod(dims(x))]), [])


@rule("ConstantOfShape")
def filled(shape: Sizes, *, value: Any = None) -> Tensor:
    return tf.fill(vector(shape), numpy.float32(0) if value is None else value.reshape(()))


@rule("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start, limit, delta = (tf.reshape(each, []) for each in (start, limit, delta))
    # TensorFlow refuses a range that runs the wrong way, which in ONNX is empty.
    limit = tf.where(delta > 0, tf.maximum(start, limit), tf.minimum(start, limit))
    return tf.range(start, limit, delta)


@moving("Reshape")
def reshape(x: Value, shape: Sizes, *, allowzero: int = 0) -> Value:
    before = dims(x)
    for axis, (old, new) in enumerate(zip(before, shape, strict=False)):
        if isinstance(new, int) and not allowzero:
            shape[axis] = new or old
        elif not allowzero:
            shape[axis] = tf.where(tf.equal(new, 0), tf.cast(old, tf.int64), new)
    return reshaped(tensor(x), shape)


@rule("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    sizes = dims(x)
    return reshaped(x, [math.prod(sizes[:axis]), math.prod(sizes[axis:])])


@moving("Squeeze")
def squeeze(x: Value, axes: Known = None) -> Value:
    if axes is None:
        if None in list(x.shape):
            raise Unsupported("no axes, on a tensor whose shape is dynamic")
        axes = [axis for axis, n in enumerate(x.shape) if n == 1]
    base, perm = values.unpermuted(x)
    inner = [perm[axis] for axis in numpy.ravel(axes)]
    kept = [axis for axis in perm if axis not in inner]
    base = tf.squeeze(base, inner) if inner else base
    return values.permuted(base, [sorted(kept).index(axis) for axis in kept])


@moving("Unsqueeze")
def unsqueeze(x: Tensor, axes: Known) -> Tensor:
    rank = len(x.shape) + numpy.size(axes)
    for axis in sorted(numpy.ravel(axes) % rank):
        x = tf.expand_dims(x, axis)
    return x


@rule("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return values.permuted(x, range(len(x.shape))[::-1] if perm is None else perm)


@rule("Expand")
def expand(x: Tensor, shape: Sizes) -> Tensor:
    rank = max(len(x.shape), len(shape))
    pairs = zip(([1] * rank + dims(x))[-rank:], ([1] * rank + shape)[-rank:], strict=False)
    return tf.broadcast_to(x, vector([_broadcast(a, b) for a, b in pairs])) if rank else x


def _broadcast(a: Any, b: Any) -> Any:
    for one, other in ((a, b), (b, a)):
        if isinstance(one, int):
            return other if one == 1 else one
    return tf.where(tf.equal(a, 1), b, a)


@rule("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = dims(x)
    channels, block = channels // blocksize**2, [blocksize, blocksize]
    parts = [*block, channels] if mode == "DCR" else [channels, *block]
    order = [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3]
    blocks = tf.transpose(reshaped(x, [batch, *parts, height, width]), order)
    return reshaped(blocks, [batch, channels, height * blocksize, width * blocksize])


@rule("Tile")
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    return tf.tile(x, vector(repeats))


@rule("Concat")
def concat(*xs: Value, axis: int) -> Value:
    if any(map(values.is_partial, xs)) and all(map(is_few, (x for x in xs if 0 not in x.shape))):
        items = [item for x in xs if 0 not in x.shape for item in values.elements(x)]
        return values.partial(items, [len(items)])
    perm = values.unpermuted(xs[0])[1]
    parts = [tensor(values.permuted(x, values.inverse(perm))) for x in xs]
    return values.permuted(tf.concat(parts, perm[axis]), perm)


@rule("Split")
def split(x: Tensor, parts: Sizes = None, *, axis: int = 0, num_outputs: int = 0) -> tuple:
    if parts is None:
        size = dims(x)[axis]
        each = (size + num_outputs - 1) // num_outputs
        parts = [each] * (num_outputs - 1) + [size - each * (num_outputs - 1)]
    return tuple(tf.split(x, vector(parts), axis, num=len(parts)))


@rule("SplitToSequence")
def split_to_sequence(x: Tensor, parts: Value = None, *, axis: int = 0, keepdims: int = 1) -> list:
    if parts is not None and len(parts.shape):
        return list(split(x, values.sizes(parts), axis=axis))
    size, each = x.shape[axis], 1 if parts is None else values.known(parts)
    if size is None:
        raise Unsupported("a number of parts that is only known at run time")
    if parts is None and not keepdims:
        return tf.unstack(x, axis=axis)
    return list(split(x, [min(each, size - start) for start in range(0, size, each)], axis=axis))


@rule("SequenceAt")
def sequence_at(sequence: Value, position: Known) -> Value:
    return sequence[position]


@rule("Pad")
def pad(
    x: Value, pads: Sizes, value: Tensor = None, axes: Known = None, *, mode: str = "constant"
) -> Value:
    check_attribute("mode", mode, "constant", "edge", "reflect", "wrap")
    x, perm = values.unpermuted(x)
    inner = list(perm) if axes is None else [perm[axis] for axis in axes]
    widths = [[0, 0] for _ in perm]
    for axis, before, after in zip(inner, pads, pads[len(inner) :], strict=False):
        widths[axis] = [before, after]
    if mode == "constant" and all(isinstance(n, int) and n >= 0 for n in pads):
        value = tf.zeros([], x.dtype) if value is None else tf.reshape(value, [])
        return values.permuted(tf.pad(x, widths, constant_values=value), perm)
    for axis, (before, after) in enumerate(widths):
        if not all(isinstance(n, int) and n == 0 for n in (before, after)):
            x = _pad_axis(x, axis, before, after, value, mode)
    return values.permuted(x, perm)


def _pad_axis(x: Tensor, axis: int, before: Any, after: Any, value: Tensor, mode: str) -> Tensor:
    """Pad one axis by gathering, which serves every mode and negative widths too."""
    # A negative width cuts, and does so before the other side is padded.
    first, cut = (tf.maximum(tf.cast(-n, tf.int64), 0) for n in (before, after))
    size = dims(x)[axis] - first - cut
    places = tf.range(-before - first, size + after + cut)
    if mode == "edge":
        places = tf.clip_by_value(places, 0, size - 1)
    elif mode == "wrap":
        places %= size
    elif mode == "reflect":
        places = size - 1 - abs(places % tf.maximum(2 * size - 2, 1) - (size - 1))
    else:
        value = tf.zeros([], x.dtype) if value is None else tf.reshape(value, [])
        widths = [[0, int(each == axis)] for each in range(len(x.shape))]
        x = tf.pad(x, widths, constant_values=value)
        places = tf.where((places < 0) | (places >= size), size + cut, places)
    return tf.gather(x, places + first, axis=axis)
