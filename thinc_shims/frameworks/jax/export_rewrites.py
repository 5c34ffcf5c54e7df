"""Running a JAX program with other primitives in place of those that don't export."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import ClosedJaxpr, Literal, Primitive, jaxpr_as_fun

# This names a gather whose indices come from sizes alone, as those into a table of positions do.
_GATHER_AT_POSITIONS = "gather at positions"


def evaluate(
    program: Any, rewrites: Mapping[str, Callable[..., Any]], *arguments: Any
) -> list[Any]:
    """Run a closed jaxpr, calling `rewrites[name]` in place of each primitive of that name."""
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, Literal) else values[each] for each in variables]

    from_arguments = set(jaxpr.invars)
    for step in jaxpr.eqns:
        name = step.primitive.name
        varying = [not isinstance(x, Literal) and x in from_arguments for x in step.invars]
        if any(varying):
            from_arguments.update(step.outvars)
        if name == "gather" and not varying[1]:
            name = _GATHER_AT_POSITIONS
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


def _padded(
    X: Any, axes: Sequence[int], windows: Any, strides: Any, padding: Any, fill: float
) -> tuple[Any, Any]:
    """Pad `X` where the padding is dynamic, and return it with the static padding that is left.

    With a stride, "SAME" padding depends on a dynamic size, and can't be an attribute. So the
    size's remainder chooses among fixed paddings, each as long as any can need.
    """
    static = []
    for axis, window, stride, pair in zip(axes, windows, strides, padding, strict=True):
        if all(isinstance(amount, int) for amount in pair):
            static.append(pair)
            continue
        static.append((0, 0))
        edges, value = [(0, 0, 0)] * X.ndim, numpy.array(fill, X.dtype)
        kinds = [
            lax.padtype_to_pads([X.shape[axis]], [window], [stride], kind)[0]
            for kind in ("SAME", "SAME_LOWER")
        ]
        if tuple(pair) not in kinds:
            edges[axis] = (pair[0], pair[1], 0)
            X = lax.pad(X, value, edges)
            continue
        is_lower = kinds.index(tuple(pair))
        remainder = lax.rem(lax.sub(jnp.asarray(X.shape[axis], "int32"), 1), stride)
        options = []
        for before in ((max(window - 1 - each, 0) + is_lower) // 2 for each in range(stride)):
            edges[axis] = (before, window - 1 - before, 0)
            options.append(lax.pad(X, value, edges))
        X = options[0]
        for each, option in enumerate(options[1:], 1):
            X = lax.select(lax.eq(remainder, each), option, X)
    return X, tuple(static)


def _reach(sizes: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]


def _with_static_padding(X: Any, W: Any, params: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    layout, strides = params["dimension_numbers"], params["window_strides"]
    windows = _reach([W.shape[axis] for axis in layout.rhs_spec[2:]], params["rhs_dilation"])
    X, padding = _padded(X, layout.lhs_spec[2:], windows, strides, params["padding"], 0)
    return X, params | {"padding": padding}


def _convolution(primitive: Primitive, X: Any, W: Any, **params: Any) -> Any:
    X, params = _with_static_padding(X, W, params)
    return primitive.bind(X, W, **params)


def _differentiable_convolution(primitive: Primitive, X: Any, W: Any, **params: Any) -> Any:
    """Convolve without a stride along a dynamic length, and then slice the result.

    JAX has no gradient for such a stride, but has one for a slice.
    """
    layout, strides = params["dimension_numbers"], params["window_strides"]
    # For images the work would grow with the stride's square, so their size is fixed instead.
    if len(strides) > 1 or strides == (1,) or isinstance(X.shape[layout.lhs_spec[2]], int):
        return primitive.bind(X, W, **params)
    X, params = _with_static_padding(X, W, params)
    Y = primitive.bind(X, W, **params | {"window_strides": (1,)})
    return lax.slice_in_dim(Y, 0, None, strides[0], layout.out_spec[2])


def _pool(primitive: Primitive, X: Any, **params: Any) -> Any:
    """Pool over two axes at a time, with the others merged into one.

    The primitive pools over every axis, and onnxruntime over three at most.
    """
    neutral = {name: (0, 0) if name == "padding" else 1 for name in params}
    pooled = [i for i in range(X.ndim) if any(params[x][i] != neutral[x] for x in params)]
    for axes in (pooled[start : start + 2] for start in range(0, len(pooled), 2)):
        order = [*(axis for axis in range(X.ndim) if axis not in axes), *axes]
        X = lax.transpose(X, order)
        kept, own = X.shape[: -len(axes)], X.shape[-len(axes) :]
        X = lax.reshape(X, (math.prod(kept), *own))
        merged: dict[str, Any] = {
            x: (neutral[x], *(params[x][axis] for axis in axes)) for x in params
        }
        fill = 0 if primitive.name == "reduce_window_sum" else -jnp.inf
        windows = _reach(merged["window_dimensions"], merged["window_dilation"])
        strides = merged["window_strides"]
        X, merged["padding"] = _padded(X, range(X.ndim), windows, strides, merged["padding"], fill)
        X = primitive.bind(X, **merged)
        X = lax.reshape(X, (*kept, *X.shape[1:]))
        X = lax.transpose(X, [order.index(axis) for axis in range(len(order))])
    return X


def _gather(primitive: Primitive, table: Any, indices: Any, **params: Any) -> Any:
    """Drop the indices of axes that are taken whole, which jax2onnx would take for more rows.

    A lookup of one id has them under `vmap`, as in Equinox's `Embedding`.
    """
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    kept = {i: x for i, x in enumerate(numbers.start_index_map) if sizes[x] != table.shape[x]}
    is_partial = 0 < len(kept) < len(numbers.start_index_map)
    if is_partial and params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        columns = [lax.slice_in_dim(indices, i, i + 1, axis=indices.ndim - 1) for i in kept]
        indices = lax.concatenate(columns, indices.ndim - 1)
        params["dimension_numbers"] = numbers._replace(start_index_map=tuple(kept.values()))
    return primitive.bind(table, indices, **params)


def _gather_at_positions(primitive: Primitive, table: Any, indices: Any, **params: Any) -> Any:
    """Clamp positions beyond a table's end, as JAX does. ONNX would fail on them."""
    axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
    last = [table.shape[axis] - sizes[axis] for axis in axes]
    is_dynamic = any(map(is_symbolic_dim, indices.shape)) and not any(map(is_symbolic_dim, last))
    if is_dynamic and params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        indices = jnp.clip(indices, 0, numpy.array(last, indices.dtype))
    return _gather(primitive, table, indices, **params)


def _round(primitive: Primitive, X: Any, **params: Any) -> Any:
    """Round halves away from zero where that is asked for, which jax2onnx doesn't."""
    even = lax.round(X, lax.RoundingMethod.TO_NEAREST_EVEN)
    if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return lax.select(lax.abs(X - even) == 0.5, X + 0.5 * lax.sign(X), even)


def _broadcast(primitive: Primitive, X: Any, **params: Any) -> Any:
    """Broadcast behind an axis of one.

    jax2onnx takes a fixed first size for that of a loop, and forces it on later, dynamic ones.
    """
    shape, axes = params["shape"], params["broadcast_dimensions"]
    if not shape or is_symbolic_dim(shape[0]) or shape[0] < 2:
        return primitive.bind(X, **params)
    return lax.squeeze(lax.broadcast_in_dim(X, (1, *shape), [axis + 1 for axis in axes]), [0])


FOR_TENSORFLOW = {"conv_general_dilated": _differentiable_convolution}
FOR_ONNX: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    _GATHER_AT_POSITIONS: _gather_at_positions,
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
    "round": _round,
}
