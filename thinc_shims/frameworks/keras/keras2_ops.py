"""The TensorFlow functions that Keras 2 saved as TFOpLambda layers, in Keras 3's ops.

The parameters have TensorFlow's names, so an option that isn't handled raises a TypeError.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy
from keras import ops

from . import keras2_sizes as sizes

Op = Callable[..., Any]


def _like(value: Any, *others: Any) -> Any:
    """Give a constant the type of the tensor that it meets, as TensorFlow does."""
    if not isinstance(value, list | tuple):
        return value
    return numpy.array(value, next(x.dtype for x in others if isinstance(x, keras.KerasTensor)))


def _axes(axis: Any) -> Any:
    return tuple(axis) if isinstance(axis, list) else axis


def _unary(op: Op) -> Op:
    return lambda x: op(x)


def _binary(op: Op) -> Op:
    return lambda x, y: op(_like(x, y), _like(y, x))


def _reduction(op: Op) -> Op:
    def reduce(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        if op is ops.mean and "float" not in x.dtype:
            raise ValueError("TensorFlow's mean of integers is an integer. Cast them first.")
        return op(x, axis=_axes(axis), keepdims=bool(keepdims))

    return reduce


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    a, b = _like(a, b), _like(b, a)
    return ops.matmul(
        ops.swapaxes(a, -1, -2) if transpose_a else a, ops.swapaxes(b, -1, -2) if transpose_b else b
    )


def _transpose(x: Any, perm: Any = None, conjugate: bool = False) -> Any:
    return ops.transpose(ops.conj(x) if conjugate else x, perm)


def _split(x: Any, num_or_size_splits: Any, axis: int = 0) -> Any:
    if isinstance(num_or_size_splits, int):
        return ops.split(x, num_or_size_splits, axis)
    parts = [
        x.shape[axis] - sum(num_or_size_splits) - 1 if n < 0 else n for n in num_or_size_splits
    ]
    return ops.split(x, numpy.cumsum(parts)[:-1].tolist(), axis)


def _l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12) -> Any:
    return x * ops.rsqrt(ops.maximum(ops.sum(x * x, _axes(axis), keepdims=True), epsilon))


def _pad(x: Any, paddings: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    value = constant_values if mode.lower() == "constant" else None
    return ops.pad(x, paddings, mode.lower(), value)


def _getitem(x: Any, slice_spec: Any) -> Any:
    index = sizes.index_of(slice_spec)
    for item in index if isinstance(index, tuple) else (index,):
        bounds = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        if not all(b is None or b is ... or isinstance(b, int) for b in bounds):
            raise ValueError("only constant indices are converted. Write it as a layer class.")
    return x[index]


def _gather(
    params: Any, indices: Any, validate_indices: Any = None, axis: Any = None, batch_dims: int = 0
) -> Any:
    if batch_dims:
        raise ValueError("batch_dims isn't converted. Write it as a layer class.")
    indices = numpy.array(indices) if isinstance(indices, list | tuple) else indices
    return ops.take(params, indices, axis or 0)


def _norm(x: Any, ord: Any = "euclidean", axis: Any = None, keepdims: Any = None) -> Any:
    if ord not in ("euclidean", 1, 2) or (ord != "euclidean" and not isinstance(axis, int | None)):
        raise ValueError(f"ord={ord!r} over these axes isn't converted. Write it with reductions.")
    total = ops.sum(ops.abs(x) if ord == 1 else x * x, _axes(axis), bool(keepdims))
    return total if ord == 1 else ops.sqrt(total)


def _position(op: Op) -> Op:
    return lambda x, axis=None, output_type="int64": ops.cast(op(x, axis or 0), output_type)


def _pool(op: Op) -> Op:
    def pool(x: Any, ksize: Any, strides: Any, padding: str, data_format: Any = None) -> Any:
        if data_format not in (None, "NHWC", "NWC", "NDHWC"):
            raise ValueError(f"data_format={data_format!r} isn't converted. Put the channels last.")
        rank = len(x.shape)
        ksize, strides = (
            n if isinstance(n, int) else n[0] if len(n) == 1 else n[1:-1] if len(n) == rank else n
            for n in (ksize, strides)
        )
        return op(x, ksize, strides, padding.lower(), "channels_last")

    return pool


_UNARY = (
    "abs ceil cos cosh elu erf exp expm1 floor log log1p logical_not negative reciprocal relu "
    "relu6 round rsqrt selu sigmoid sign silu sin sinh softplus softsign sqrt square "
    "stop_gradient tan tanh"
)
_BINARY = (
    "add divide divide_no_nan equal greater greater_equal less less_equal logical_and logical_or "
    "logical_xor maximum minimum multiply not_equal subtract"
)
_REDUCTIONS = "all any logsumexp max mean min prod std sum"
_POOLS = {"avg": ops.average_pool, "max": ops.max_pool}
_ALWAYS_SIZED = (
    "broadcast_to",
    "depth_to_space",
    "fill",
    "ones",
    "range",
    "slice",
    "space_to_depth",
    "zeros",
)

# What rearranges the sizes in a shape, and so gives sizes again.
_ON_SHAPES: dict[str, Op] = {
    **{name: functools.partial(sizes.computed, name) for name in sizes.ARITHMETIC},
    "concat": lambda xs, axis: numpy.concatenate([numpy.array(x, object) for x in xs]),
    "convert_to_tensor": lambda x, dtype=None, dtype_hint=None: numpy.array(x, object),
    "getitem": _getitem,
    "reduce_prod": lambda x, axis=None: functools.reduce(_ON_SHAPES["multiply"], x),
    "stack": lambda xs, axis=0: numpy.array(xs, object),
    "unstack": lambda x, num=None, axis=0: list(x),
}

# A key is a name's last part, since "math.add", "compat.v1.add" and "__operators__.add" are one op.
OPS: dict[str, Op] = {
    **{name: _unary(getattr(ops, name)) for name in _UNARY.split()},
    **{name: _binary(getattr(ops, name)) for name in _BINARY.split()},
    **{f"reduce_{name}": _reduction(getattr(ops, name)) for name in _REDUCTIONS.split()},
    **{name: functools.partial(sizes.call, name) for name in _ALWAYS_SIZED},
    **{f"{kind}_pool{rank}": _pool(op) for kind, op in _POOLS.items() for rank in ("", "1d", "2d")},
    "add_n": lambda xs: functools.reduce(ops.add, xs),
    "argmax": _position(ops.argmax),
    "argmin": _position(ops.argmin),
    "convert_to_tensor": lambda x, dtype=None, dtype_hint=None: ops.cast(x, dtype or x.dtype),
    "cumsum": lambda x, axis=0: ops.cumsum(x, axis),
    "floor_div": _binary(ops.floor_divide),
    "floordiv": _binary(ops.floor_divide),
    "floormod": _binary(ops.mod),
    "gather": _gather,
    "norm": _norm,
    "one_hot": lambda x, depth, axis=None: ops.one_hot(x, depth, -1 if axis is None else axis),
    "ones_like": lambda x, dtype=None: ops.ones_like(x, dtype),
    "repeat": lambda x, repeats, axis=None: ops.repeat(x, repeats, axis),
    "resize": sizes.resize,
    "reverse": lambda x, axis: functools.reduce(ops.flip, axis, x),
    "roll": lambda x, shift, axis: ops.roll(x, _axes(shift), _axes(axis)),
    "shape": sizes.shape_of,
    "swish": _unary(ops.silu),
    "tensordot": lambda a, b, axes: ops.tensordot(_like(a, b), _like(b, a), axes),
    "unstack": lambda x, num=None, axis=0: ops.unstack(x, num, axis),
    "zeros_like": lambda x, dtype=None: ops.zeros_like(x, dtype),
    "pow": _binary(ops.power),
    "truediv": _binary(ops.divide),
    "squared_difference": _binary(lambda x, y: ops.square(x - y)),
    "reduce_variance": _reduction(ops.var),
    "cast": lambda x, dtype: ops.cast(x, dtype),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.minimum(
        ops.maximum(x, _like(clip_value_min, x)), _like(clip_value_max, x)
    ),
    "concat": lambda xs, axis: ops.concatenate([_like(x, *xs) for x in xs], axis),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "getitem": _getitem,
    "identity": _unary(ops.copy),
    "l2_normalize": _l2_normalize,
    "leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "log_softmax": lambda x, axis=None: ops.log_softmax(x, -1 if axis is None else axis),
    "matmul": _matmul,
    "pad": _pad,
    "reshape": lambda x, shape: ops.reshape(x, tuple(shape)),
    "softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "split": _split,
    "squeeze": lambda x, axis: ops.squeeze(x, _axes(axis)),
    "stack": lambda xs, axis=0: ops.stack(list(xs), axis),
    "tile": lambda x, multiples: ops.tile(x, multiples),
    "transpose": _transpose,
    "where": lambda condition, x, y: ops.where(condition, _like(x, y), _like(y, x)),
}
_NAMESPACES = ("", "math", "nn", "linalg", "image", "__operators__", "compat.v1", "compat.v1.nn")


def convert_op(function: str) -> Op:
    """Return the Keras 3 form of the TensorFlow function with this saved name."""
    namespace, _, key = function.rpartition(".")
    # The first `where` chooses whole rows where the second broadcasts.
    if namespace not in _NAMESPACES or key not in OPS or function == "compat.v1.where":
        raise ValueError(
            f"tf.{function} has no conversion to Keras 3. Build the model in Keras 3 and load "
            "the weights into it."
        )

    def call(*args: Any, name: Any = None, **kwargs: Any) -> Any:
        if not sizes.has_sizes([args, kwargs]):
            return OPS[key](*args, **kwargs)
        operands = [args[0], kwargs.get("y", args[-1])] if key in sizes.ARITHMETIC else args[:1]
        if key == "cast" and "int" in kwargs.get("dtype", args[-1]):
            return args[0]
        if key in _ON_SHAPES and sizes.are_sizes(operands):
            return _ON_SHAPES[key](*args, **kwargs)
        if key in sizes.FUNCTIONS:
            return sizes.call(key, *args, **kwargs)
        return OPS[key](*map(sizes.as_tensors, args), **sizes.as_tensors(kwargs))

    return call
