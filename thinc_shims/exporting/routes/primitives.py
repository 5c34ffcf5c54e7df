"""Running a JAX program with other primitives in place of those that don't export."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal, Primitive, jaxpr_as_fun


def evaluate(
    program: Any, rewrites: Mapping[str, Callable[..., Any]], *arguments: Any
) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, Literal) else values[each] for each in variables]

    for step in jaxpr.eqns:
        name = step.primitive.name
        if name in ("jit", "pjit"):
            results = evaluate(step.params["jaxpr"], rewrites, *read(step.invars))
        elif name in rewrites:
            results = [rewrites[name](step.primitive, *read(step.invars), **step.params)]
        else:
            inputs = list({x: None for x in step.invars if not isinstance(x, Literal)})
            alone = jaxpr.replace(constvars=[], invars=inputs, outvars=step.outvars, eqns=[step])
            results = jaxpr_as_fun(ClosedJaxpr(alone, []))(*read(inputs))
        values.update(zip(step.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _padded(X: Any, axes: Sequence[int], windows: Any, padding: Any, fill: float) -> Any:
    """With a stride, "SAME" padding depends on a dynamic size, and can't be an attribute.

    So each amount that may come first is tried, with as much after it as the last window can need.
    """
    static = []
    for axis, window, (before, after) in zip(axes, windows, padding, strict=True):
        if isinstance(before, int) and isinstance(after, int):
            static.append((before, after))
            continue
        options = []
        for amount in range(window // 2 + 1):
            edges = [
                (amount, window - 1 - amount, 0) if i == axis else (0, 0, 0) for i in range(X.ndim)
            ]
            options.append(lax.pad(X, numpy.array(fill, X.dtype), edges))
        X = options[0]
        for amount, option in enumerate(options[1:], 1):
            X = lax.select(lax.eq(jnp.asarray(before), amount), option, X)
        static.append((0, 0))
    return X, tuple(static)


def _reach(sizes: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]


def _convolution(primitive: Primitive, X: Any, W: Any, *, padding: Any, **params: Any) -> Any:
    if set(params["lhs_dilation"]) == {1}:
        layout = params["dimension_numbers"]
        windows = _reach([W.shape[axis] for axis in layout.rhs_spec[2:]], params["rhs_dilation"])
        X, padding = _padded(X, layout.lhs_spec[2:], windows, padding, 0)
    return primitive.bind(X, W, padding=padding, **params)


def _pool(primitive: Primitive, X: Any, **params: Any) -> Any:
    """It pools over every axis, and onnxruntime over three at most, so the others are merged."""
    neutral = {name: (0, 0) if name == "padding" else 1 for name in params}
    pooled = [i for i in range(X.ndim) if any(params[x][i] != neutral[x] for x in params)]
    for axes in (pooled[start : start + 2] for start in range(0, len(pooled), 2)):
        order = [*(axis for axis in range(X.ndim) if axis not in axes), *axes]
        X = lax.transpose(X, order)
        kept, own = X.shape[: -len(axes)], X.shape[-len(axes) :]
        X = lax.reshape(X, (math.prod(kept), *own))
        merged = {x: (neutral[x], *(params[x][axis] for axis in axes)) for x in params}
        fill = 0 if primitive.name == "reduce_window_sum" else -jnp.inf
        windows = _reach(merged["window_dimensions"], merged["window_dilation"])
        X, merged["padding"] = _padded(X, range(X.ndim), windows, merged["padding"], fill)
        X = primitive.bind(X, **merged)
        X = lax.reshape(X, (*kept, *X.shape[1:]))
        X = lax.transpose(X, [order.index(axis) for axis in range(len(order))])
    return X


# JAX itself can't differentiate a convolution whose padding is dynamic.
FOR_TENSORFLOW = {"conv_general_dilated": _convolution}
FOR_ONNX = {**FOR_TENSORFLOW, "reduce_window_max": _pool, "reduce_window_sum": _pool}
