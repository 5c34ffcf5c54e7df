"""Elementwise operators, products and reductions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from onnx import helper

from thinc_shims.exporting.exporter import check_attribute

from .rules import Function, elementwise, rule
from .values import Known, Permuted, Tensor, Value, dims, permuted, reshaped, tensor, unpermuted

_PLAIN: dict[str, Function] = {
    "Abs": lambda x: x if x.dtype.is_unsigned else tf.abs(x),
    "Add": lambda a, b: a + b,
    "And": lambda a, b: a & b,
    "Atan": lambda x: tf.atan(x),
    "BitwiseAnd": lambda a, b: tf.bitwise.bitwise_and(a, b),
    "BitwiseOr": lambda a, b: tf.bitwise.bitwise_or(a, b),
    "BitwiseXor": lambda a, b: tf.bitwise.bitwise_xor(a, b),
    "Ceil": lambda x: tf.math.ceil(x),
    "Cos": lambda x: tf.cos(x),
    "Cosh": lambda x: tf.cosh(x),
    "Equal": lambda a, b: tf.equal(a, b),
    "Erf": lambda x: tf.math.erf(x),
    "Exp": lambda x: tf.exp(x),
    "Floor": lambda x: tf.floor(x),
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "HardSwish": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "IsNaN": lambda x: tf.math.is_nan(x),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Log": lambda x: tf.math.log(x),
    "Max": lambda *xs: functools.reduce(tf.maximum, xs),
    "Mean": lambda *xs: functools.reduce(tf.add, xs) / len(xs),
    "Min": lambda *xs: functools.reduce(tf.minimum, xs),
    "Mish": lambda x: x * tf.tanh(tf.nn.softplus(x)),
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "Or": lambda a, b: a | b,
    "PRelu": lambda x, slope: tf.where(x > 0, x, x * slope),
    "Reciprocal": lambda x: tf.math.reciprocal(x),
    "Relu": lambda x: tf.nn.relu(x),
    "Round": lambda x: tf.round(x),
    "Sigmoid": lambda x: tf.sigmoid(x),
    "Sign": lambda x: tf.sign(x),
    "Sin": lambda x: tf.sin(x),
    "Sinh": lambda x: tf.sinh(x),
    "Softplus": lambda x: tf.nn.softplus(x),
    "Softsign": lambda x: tf.nn.softsign(x),
    "Sqrt": lambda x: tf.sqrt(x),
    "Sub": lambda a, b: a - b,
    "Sum": lambda *xs: functools.reduce(tf.add, xs),
    "Tan": lambda x: tf.tan(x),
    "Tanh": lambda x: tf.tanh(x),
    "Where": lambda test, a, b: tf.where(test, a, b),
    "Xor": lambda a, b: a ^ b,
}
for _name, _function in _PLAIN.items():
    elementwise(_name)(_function)


@elementwise("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return (tf.bitwise.left_shift if direction == "LEFT" else tf.bitwise.right_shift)(x, count)


@elementwise("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    """Convert to another type. `saturate` concerns only the 8-bit floats, which are refused."""
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype.name != "bfloat16" and (dtype.kind not in "biuf" or dtype.isbuiltin != 1):
        check_attribute("to", dtype.name)
    return tf.cast(x, dtype)


@elementwise("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_integer:
        return tf.truncatediv(a, b)
    # Grappler would multiply by a constant's reciprocal, and 41 * (1 / 41) is below 1.
    divisor = tf.get_static_value(b)
    return tf.math.divide_no_nan(a, b) if divisor is not None and divisor.all() else a / b


@elementwise("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if not len(y.shape) and tf.get_static_value(y) == 2:
        return tf.square(x)
    if x.dtype.is_integer and y.dtype.is_floating:
        return tf.cast(tf.cast(x, y.dtype) ** y, x.dtype)
    return x ** tf.cast(y, x.dtype)


@elementwise("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod:
        return a % b
    # TruncateMod has no gradient.
    return a - tf.truncatediv(a, b) * b if a.dtype.is_integer else tf.sign(a) * (abs(a) % abs(b))


@elementwise("Clip")
def clip(x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    x = x if low is None else tf.maximum(x, low)
    return x if high is None else tf.minimum(x, high)


@elementwise("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return tf.math.is_inf(x) & tf.where(x > 0, bool(detect_positive), bool(detect_negative))


@elementwise("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    check_attribute("approximate", approximate, "none", "tanh")
    if approximate == "tanh":
        return tf.nn.gelu(x, approximate=True)
    return 0.5 * x * (1.0 + tf.math.erf(x * math.sqrt(0.5)))


@elementwise("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return tf.where(x > 0, x, x * alpha)


@elementwise("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    return gamma * elu(x, alpha=alpha)


@elementwise("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tf.nn.elu(x) if alpha == 1 else tf.where(x > 0, x, alpha * tf.nn.elu(x))


@elementwise("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tf.nn.relu(x) + tf.minimum(alpha * tf.math.expm1(tf.minimum(x, 0) / alpha), 0)


@elementwise("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return tf.clip_by_value(alpha * x + beta, 0, 1)


@rule("Dropout")
def dropout(x: Value, ratio: Value = None, training: Known = False, *, seed: int = 0) -> Value:
    check_attribute("training_mode", bool(training), False)
    return x


@rule("MatMul")
def matmul(a: Value, b: Value) -> Tensor:
    if len(b.shape) == 1:
        return matmul(a, tensor(b)[:, None])[..., 0]
    if len(a.shape) == 1:
        return matmul(tensor(a)[None], b)[..., 0, :]
    if len(a.shape) > 2 and len(b.shape) == 2:
        # One large product is faster than many with the same weights.
        rows, perm = unpermuted(a)
        if perm[-1] != len(perm) - 1:
            rows, perm = unpermuted(tensor(a))
        *batch, width = dims(rows)
        product = matmul(reshaped(rows, [-1, width]), b)
        return permuted(reshaped(product, [*batch, dims(b)[1]]), perm)
    (a, flip_a), (b, flip_b) = _matrices(a), _matrices(b)
    return tf.matmul(a, b, transpose_a=flip_a, transpose_b=flip_b)


def _matrices(x: Value) -> tuple[Tensor, bool]:
    """Return the operand, transposed if it lies so in memory, and whether it is."""
    last = len(x.shape) - 1
    if isinstance(x, Permuted) and x.perm[-2] == last:
        return tensor(permuted(x, [*range(last - 1), last, last - 1])), True
    return tensor(x), False


@rule("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = matmul(permuted(a, [1, 0]) if transA else a, permuted(b, [1, 0]) if transB else b)
    y = y if alpha == 1 else alpha * y
    return y if c is None else y + (c if beta == 1 else beta * c)


@rule("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return tf.einsum(equation, *xs)


def _either(for_numbers: Function, for_booleans: Function) -> Function:
    return lambda x, *how: (for_booleans if x.dtype == tf.bool else for_numbers)(x, *how)


def _reduction(reduce: Function) -> Function:
    def lower(
        x: Value, axes: Known = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        x, perm = unpermuted(x)
        if not axes:
            axes = [] if noop_with_empty_axes else range(len(perm))
        inner = [perm[axis] for axis in axes]
        y = reduce(x, inner, bool(keepdims))
        kept = [axis for axis in perm if keepdims or axis not in inner]
        return permuted(y, [sorted(kept).index(axis) for axis in kept])

    return lower


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int], bool], Tensor]] = {
    "ReduceL1": lambda x, *how: tf.reduce_sum(abs(x), *how),
    "ReduceL2": lambda x, *how: tf.math.reduce_euclidean_norm(x, *how),
    "ReduceLogSumExp": tf.reduce_logsumexp,
    "ReduceMax": _either(tf.reduce_max, tf.reduce_any),
    "ReduceMean": tf.reduce_mean,
    "ReduceMin": _either(tf.reduce_min, tf.reduce_all),
    "ReduceProd": tf.reduce_prod,
    "ReduceSum": tf.reduce_sum,
    "ReduceSumSquare": lambda x, *how: tf.reduce_sum(tf.square(x), *how),
}
for _name, _function in _REDUCTIONS.items():
    rule(_name)(_reduction(_function))


def _position(find: Function) -> Function:
    def lower(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            y = dims(x)[axis] - 1 - find(tf.reverse(x, [axis]), axis)
        else:
            y = find(x, axis)
        return tf.expand_dims(y, axis) if keepdims else y

    return lower


rule("ArgMax")(_position(tf.argmax))
rule("ArgMin")(_position(tf.argmin))


@rule("CumSum")
def cumsum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return tf.cumsum(x, tf.reshape(axis, []), bool(exclusive), bool(reverse))
