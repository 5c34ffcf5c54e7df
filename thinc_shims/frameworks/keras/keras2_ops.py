"""The TensorFlow functions that Keras 2 saved as TFOpLambda layers, in Keras 3's ops.

The parameters have TensorFlow's names, so an option that isn't handled raises a TypeError.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy
from keras import ops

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
    sizes = [
        x.shape[axis] - sum(num_or_size_splits) - 1 if n < 0 else n for n in num_or_size_splits
    ]
    return ops.split(x, numpy.cumsum(sizes)[:-1].tolist(), axis)


def _l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12) -> Any:
    return x * ops.rsqrt(ops.maximum(ops.sum(x * x, _axes(axis), keepdims=True), epsilon))


def _pad(x: Any, paddings: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    value = constant_values if mode.lower() == "constant" else None
    return ops.pad(x, paddings, mode.lower(), value)


def _getitem(x: Any, slice_spec: Any) -> Any:
    def part(item: Any) -> Any:
        if isinstance(item, dict):
            item = slice(item["start"], item["stop"], item["step"])
        bounds = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        if not all(b is None or b is ... or isinstance(b, int) for b in bounds):
            raise ValueError("only constant indices are converted. Write it as a layer class.")
        return item

    many = isinstance(slice_spec, list | tuple)
    return x[tuple(map(part, slice_spec)) if many else part(slice_spec)]


_UNARY = "abs ceil cos erf exp floor log log1p negative rsqrt sigmoid sign sin softplus sqrt square"
_BINARY = "add equal greater greater_equal less less_equal maximum minimum multiply not_equal"
_REDUCTIONS = "all any logsumexp max mean min prod std sum"

# A key is a name's last part, since "math.add", "compat.v1.add" and "__operators__.add" are one op.
OPS: dict[str, Op] = {
    **{
        name: _unary(getattr(ops, name))
        for name in f"{_UNARY} elu relu relu6 selu silu softsign stop_gradient tanh".split()
    },
    **{name: _binary(getattr(ops, name)) for name in f"{_BINARY} divide subtract".split()},
    **{f"reduce_{name}": _reduction(getattr(ops, name)) for name in _REDUCTIONS.split()},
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
_NAMESPACES = ("", "math", "nn", "linalg", "__operators__", "compat.v1", "compat.v1.nn")


def convert_op(function: str) -> Op:
    """Return the Keras 3 form of the TensorFlow function with this saved name."""
    namespace, _, name = function.rpartition(".")
    # The first `where` chooses whole rows where the second broadcasts.
    if namespace not in _NAMESPACES or name not in OPS or function == "compat.v1.where":
        raise ValueError(
            f"tf.{function} has no conversion to Keras 3. Build the model in Keras 3 and load "
            "the weights into it."
        )

    op = OPS[name]

    def call(*args: Any, name: Any = None, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    return call
