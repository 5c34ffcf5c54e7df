"""Elementwise operators, activations, products and reductions."""

from typing import Any

import numpy

from thinc_shims.exporting.exporter import check_attribute
from thinc_shims.exporting.onnx_rounding import floor_divide, remainder

from .builder import Builder, Function, known, rule

_SAME = {
    **{name.lower(): name for name in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Relu")},
    **{name.lower(): name for name in ("Sigmoid", "Sign", "Sin", "Softsign", "Sqrt", "Tanh")},
    "add": "Add",
    "divide": "Div",
    "elementwise_pow": "Pow",
    "hardswish": "HardSwish",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "reciprocal": "Reciprocal",
    "subtract": "Sub",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "logical_xor": "Xor",
}
_TESTS = {
    "equal": "Equal",
    "greater_equal": "GreaterOrEqual",
    "greater_than": "Greater",
    "isinf": "IsInf",
    "isnan": "IsNaN",
    "less_equal": "LessOrEqual",
    "less_than": "Less",
}


def _same(operator: str) -> Function:
    return lambda g, *xs: g.node(operator, *map(g.cast, xs))


def _test(operator: str) -> Function:
    return lambda g, *xs: g.node(operator, *xs)


def _bitwise(operator: str) -> Function:
    def translate(g: Builder, *xs: Any) -> str:
        check_attribute("dtype", g.dtype.name, "bool")
        return g.node(operator, *xs)

    return translate


_COMPOSED: dict[str, Function] = {
    **{name: _same(operator) for name, operator in _SAME.items()},
    **{name: _test(operator) for name, operator in _TESTS.items()},
    **{f"bitwise_{name.lower()}": _bitwise(name) for name in ("And", "Not", "Or", "Xor")},
    "clip": lambda g, x, low, high: g.Clip(x, _bound(g, low), _bound(g, high)),
    "elu": lambda g, x, *, alpha: g.Elu(x, alpha=alpha),
    "celu": lambda g, x, *, alpha: g.Celu(x, alpha=alpha),
    "floor_divide": floor_divide,
    "gelu": lambda g, x, *, approximate: g.Gelu(x, approximate="tanh" if approximate else "none"),
    "hardsigmoid": lambda g, x, *, slope, offset: g.HardSigmoid(x, alpha=slope, beta=offset),
    "hardtanh": lambda g, x, *, t_min, t_max: g.Clip(x, t_min, t_max),
    "leaky_relu": lambda g, x, *, negative_slope: g.LeakyRelu(x, alpha=negative_slope),
    "log1p": lambda g, x: g.Log(g.Add(x, 1.0)),
    "log_softmax": lambda g, x, *, axis: g.LogSoftmax(x, axis=axis),
    "logsigmoid": lambda g, x: g.Neg(g.Softplus(g.Neg(x))),
    "masked_fill": lambda g, x, mask, value: _where(g, mask, g.cast(value), x),
    "mish": lambda g, x, *, lambda_: g.Mul(x, g.Tanh(softplus(g, x, beta=1.0, threshold=lambda_))),
    "not_equal": lambda g, x, y: g.Not(g.Equal(x, y)),
    "pow": lambda g, x, *, y: g.Pow(x, float(y)),
    "relu6": lambda g, x: g.Clip(x, 0.0, 6.0),
    "remainder": remainder,
    "rsqrt": lambda g, x: g.Reciprocal(g.Sqrt(x)),
    "selu": lambda g, x, *, scale, alpha: g.Selu(x, alpha=alpha, gamma=scale),
    "silu": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "softmax": lambda g, x, *, axis: g.Softmax(x, axis=axis),
    "square": lambda g, x: g.Mul(x, x),
    "swish": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "tanh_shrink": lambda g, x: g.Sub(x, g.Tanh(x)),
    "where": lambda g, test, x, y: _where(g, test, x, y),
}
for _name, _function in _COMPOSED.items():
    rule(_name)(_function)


def _where(g: Builder, test: Any, x: Any, y: Any) -> str:
    if g.dtype == bool:  # onnxruntime has no such kernel.
        return g.Or(g.And(test, x), g.And(g.Not(test), y))
    return g.Where(test, x, y)


def _bound(g: Builder, bound: Any) -> Any:
    if isinstance(bound, numpy.ndarray) and g.dtype.kind == "i":
        # A missing bound comes as a float that may lie just outside the integers.
        limits = numpy.iinfo(g.dtype.name)
        return numpy.array(min(max(int(bound.item()), limits.min), limits.max), g.dtype)
    return g.scalar(bound)


@rule("softplus")
def softplus(g: Builder, x: Any, *, beta: float, threshold: float) -> str:
    scaled = g.Mul(x, beta)
    return g.Where(g.Greater(scaled, threshold), x, g.Div(g.Softplus(scaled), beta))


@rule("cast", inert="dtype")
def cast(g: Builder, x: Any) -> Any:
    return g.cast(x)


@rule("scale")
def scale(g: Builder, x: Any, factor: Any, *, bias: float, bias_after_scale: bool) -> Any:
    if bias and not bias_after_scale:
        x = g.Add(x, bias)
    if not isinstance(factor, numpy.ndarray) or factor.item() != 1:
        x = g.Mul(x, g.scalar(factor))
    return g.Add(x, bias) if bias and bias_after_scale else x


@rule("matmul")
def matmul(g: Builder, x: Any, y: Any, *, transpose_x: bool, transpose_y: bool) -> str:
    def flipped(x: Any, flip: bool) -> Any:
        last = x.ndim - 1
        return g.Transpose(x, perm=[*range(last - 1), last, last - 1]) if flip and last else x

    return g.MatMul(flipped(x, transpose_x), flipped(y, transpose_y))


rule("bmm")(lambda g, x, y: g.MatMul(x, y))
rule("einsum")(lambda g, xs, *, equation: g.Einsum(*xs, equation=equation))


def _reduction(operator: str) -> Function:
    def translate(g: Builder, x: Any, axes: Any, *, keepdim: bool) -> str:
        return g.node(operator, g.cast(x), known(axes) or None, keepdims=int(keepdim))

    return translate


def _truth(operator: str) -> Function:
    def translate(g: Builder, x: Any, *, axis: list[int], keepdim: bool) -> str:
        x = g.cast(g.cast(x), "int32")
        return g.cast(g.node(operator, x, axis or None, keepdims=int(keepdim)))

    return translate


def _position(operator: str) -> Function:
    def translate(g: Builder, x: Any, axis: Any, *, keepdims: bool, flatten: bool) -> str:
        if flatten:
            return g.Reshape(g.cast(g.node(operator, g.Reshape(x, [-1]))), list(g.shape))
        return g.cast(g.node(operator, x, axis=known(axis)[0], keepdims=int(keepdims)))

    return translate


for _name in ("Max", "Mean", "Min", "Sum"):
    rule(_name.lower(), inert="dtype")(_reduction(f"Reduce{_name}"))
rule("all")(_truth("ReduceMin"))
rule("any")(_truth("ReduceMax"))
rule("argmax", inert="dtype")(_position("ArgMax"))
rule("argmin", inert="dtype")(_position("ArgMin"))


@rule("logsumexp")
def logsumexp(g: Builder, x: Any, *, axis: list[int], keepdim: bool, reduce_all: bool) -> str:
    return g.ReduceLogSumExp(x, None if reduce_all else axis or None, keepdims=int(keepdim))


@rule("p_norm", inert="epsilon")  # Only the gradient uses it.
def p_norm(g: Builder, x: Any, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> str:
    check_attribute("p", porder, 1, 2)
    return g.node(f"ReduceL{porder:.0f}", x, None if asvector else [axis], keepdims=int(keepdim))


@rule("cumsum")
def cumsum(g: Builder, x: Any, axis: Any, *, flatten: bool, exclusive: bool, reverse: bool) -> str:
    x = g.Reshape(g.cast(x), [-1]) if flatten else g.cast(x)
    return g.CumSum(x, g.scalar(axis, "int64"), exclusive=int(exclusive), reverse=int(reverse))
