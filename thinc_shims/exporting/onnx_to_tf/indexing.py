"""Operators that pick elements out of a tensor, or put them in."""

from typing import Any

import tensorflow as tf

from thinc_shims.exporting.exporter import Unsupported, check_attribute

from . import values
from .rules import moving, rule
from .values import Known, Sizes, Tensor, Value, dims, permuted, tensor, unpermuted, vector


def _counted_up(indices: Value, size: Any) -> Tensor:
    """Count negative indices from the end, as ONNX does. TensorFlow refuses them."""
    if values.is_constant(indices) and (indices >= 0).all():
        return tensor(indices.astype("int64"))
    indices = tf.cast(tensor(indices), tf.int64)
    return tf.where(indices < 0, indices + size, indices)


@moving("Slice")
def slice_(x: Value, starts: Sizes, ends: Sizes, axes: Known = None, steps: Sizes = None) -> Value:
    x, perm = unpermuted(x)
    whole = (1 << len(perm)) - 1
    begin, end, strides = ([n] * len(perm) for n in (0, 0, 1))
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        axis = perm[axis]
        whole -= 1 << axis
        begin[axis], end[axis], strides[axis] = starts[i], ends[i], steps[i] if steps else 1
    bounds = map(vector, (begin, end, strides))
    return permuted(tf.strided_slice(x, *bounds, begin_mask=whole, end_mask=whole), perm)


@moving("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    if values.is_constant(indices) and not indices.ndim:
        # Slice the tensor as it lies in memory, because a slice's gradient is dense.
        x, perm = unpermuted(x)
        y = x[(slice(None),) * perm[axis] + (int(indices),)]
        return permuted(y, [a - (a > perm[axis]) for a in perm if a != perm[axis]])
    axis %= len(x.shape)
    return tf.gather(tensor(x), _counted_up(indices, dims(x)[axis]), axis=axis)


def _coordinates(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Return, for each index, the whole position that it stands for."""
    shape = dims(indices)
    columns = []
    for each, size in enumerate(shape):
        column = tf.range(size, dtype=tf.int64)[(..., *[None] * (len(shape) - each - 1))]
        columns.append(tf.broadcast_to(column, vector(shape)))
    columns[axis] = _counted_up(indices, dims(x)[axis])
    return tf.stack(columns, -1)


@rule("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return tf.gather_nd(x, _coordinates(x, indices, axis))


def _positions(x: Tensor, indices: Tensor, skipped: int = 0) -> Tensor:
    if indices.shape[-1] is None:
        raise Unsupported("a number of axes that is only known at run time")
    return _counted_up(indices, vector(dims(x)[skipped : skipped + indices.shape[-1]]))


@rule("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return tf.gather_nd(x, _positions(x, indices, batch_dims), batch_dims=batch_dims)


_SCATTERS = {
    "none": tf.tensor_scatter_nd_update,
    "add": tf.tensor_scatter_nd_add,
    "max": tf.tensor_scatter_nd_max,
    "min": tf.tensor_scatter_nd_min,
}


@rule("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    check_attribute("reduction", reduction, *_SCATTERS)
    return _SCATTERS[reduction](x, _positions(x, indices), updates)


@rule("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return scatter_nd(x, _coordinates(x, indices, axis), updates, reduction=reduction)


@rule("Trilu")
def triangle(x: Tensor, k: Tensor = None, *, upper: int = 1) -> Tensor:
    rows, columns = (tf.range(size, dtype=tf.int64) for size in dims(x)[-2:])
    above = columns - rows[:, None] - (0 if k is None else k)
    return tf.where(above >= 0 if upper else above <= 0, x, tf.zeros([], x.dtype))


@rule("TopK")
def top_k(x: Value, k: Sizes, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple:
    """Return the top values and their indices, always sorted, which `sorted=0` allows too."""
    perm = list(range(len(x.shape)))
    perm.append(perm.pop(axis))
    x = tensor(permuted(x, perm))
    keys = x if largest else tf.bitwise.invert(x) if x.dtype.is_integer else -x
    indices = tf.cast(tf.math.top_k(keys, tf.cast(k[0], tf.int32)).indices, tf.int64)
    found = tf.gather(x, indices, batch_dims=len(perm) - 1)
    return permuted(found, values.inverse(perm)), permuted(indices, values.inverse(perm))
