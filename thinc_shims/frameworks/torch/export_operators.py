"""Translations to ONNX for the operators that torch's own would overflow, or round wrongly."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import onnx
import torch
from onnx import numpy_helper
from onnxscript import ir
from onnxscript import opset20 as op

from thinc_shims.errors import ShimError
from thinc_shims.exporting import onnx_rounding
from thinc_shims.exporting.onnx_builder import Constants, NodeBuilder, attributes_of, rewrite
from thinc_shims.exporting.onnx_graphs import graphs_in, nodes_in
from thinc_shims.exporting.onnx_resizing import Axis, are_exact, resize_by, resize_to

from . import _compat

aten = torch.ops.aten

# Up to this sum of an output's height and width, torch resizes an image with another kernel.
_SMALL_IMAGE = 128

_FLOAT64 = "thinc_shims.float64"


class _Builder(NodeBuilder):
    """A builder that writes to the graph that `torch.onnx` is recording."""

    def emit(self, operator: str, inputs: list, count: int, attributes: dict[str, Any]) -> list:
        return [getattr(op, operator)(*inputs, **attributes)]

    def constant(self, array: numpy.ndarray) -> Any:
        return op.Constant(value=ir.tensor(array))


def _negated(x: Any) -> Any:
    return op.Neg(x)


def _log_sigmoid(x: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(x)))


def _log_add_exp(a: Any, b: Any) -> Any:
    larger = op.Max(a, b)
    total = op.Add(larger, op.Softplus(op.Neg(op.Abs(op.Sub(a, b)))))
    return op.Where(op.IsInf(larger), larger, total)


# Resizing


def _interpolate(
    g: NodeBuilder, x: Any, mode: str, sizes: Any, scales: Any, align_corners: bool = False
) -> Any:
    """Resize the axes after the channels, to `sizes` or by `scales`."""
    how = {"mode": mode, "coordinate_transformation_mode": "half_pixel"}
    if mode == "nearest":
        how.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    if are_exact(scales) and not align_corners and mode != "nearest-exact":
        return resize_by(g, x, scales, **how)
    if scales is None:
        axes = [Axis(g, x, index, size) for index, size in enumerate(sizes, 2)]
    else:
        axes = [Axis(g, x, index, scale=scale) for index, scale in enumerate(scales, 2)]
    if align_corners:
        return resize_to(g, x, axes, mode=mode, coordinate_transformation_mode="align_corners")
    if scales is None and mode in ("linear", "cubic"):
        return resize_to(g, x, axes, **how)
    for axis in axes:
        if mode == "nearest" and scales and len(axes) == 2:
            is_small = g.LessOrEqual(g.Add(axes[0].new, axes[1].new), _SMALL_IMAGE)
            for times in (1, 2):
                is_multiple = g.Equal(axis.new, g.Mul(axis.old, times))
                axis.set_ratio_where(g.And(is_small, is_multiple), 1 / times)
        elif mode == "linear":
            axis.set_ratio_where(g.Equal(axis.new, axis.old), 1)
        if mode.startswith("nearest"):
            x = axis.nearest(x, half_pixel=mode == "nearest-exact")
        else:
            x = axis.blend(x, len(axes) + 2, half_pixel=True, cubic=mode == "cubic")
    return x


def _nearest(mode: str) -> Callable[..., Any]:
    def translate(x: Any, sizes: Sequence[int] | None, scales: Sequence[float] | None) -> Any:
        return _interpolate(_Builder(), x, mode, sizes, scales)

    return translate


def _blending(mode: str) -> Callable[..., Any]:
    def translate(
        x: Any, sizes: Sequence[int] | None, align_corners: bool, scales: Sequence[float] | None
    ) -> Any:
        return _interpolate(_Builder(), x, mode, sizes, scales, align_corners)

    return translate


def rewrite_resizing(model: onnx.ModelProto) -> None:
    """Replace each Resize of the legacy exporter, which takes no translations."""
    nodes = list(nodes_in(model.graph))
    if all(node.op_type != "Resize" for node in nodes):
        return
    producers = {name: node for node in nodes for name in node.output}
    graphs = graphs_in(onnx.shape_inference.infer_shapes(model).graph)
    values = (x for graph in graphs for x in (*graph.input, *graph.value_info))
    shapes = {x.name: x.type.tensor_type.shape.dim for x in values}

    def values_of(name: str, constants: Constants) -> list[float]:
        if name in constants:
            # The shortest decimal of a float32 is most likely what the model has.
            return [float(str(value)) for value in numpy_helper.to_array(constants[name]).flat]
        node = producers.get(name)
        if node is None or node.op_type not in ("Cast", "Concat", "Unsqueeze"):
            raise ShimError(
                "Its TorchScript resizes by a scale that it computes, which ONNX would round in "
                "another way. Give interpolate a size, or a constant scale."
            )
        parts = node.input if node.op_type == "Concat" else node.input[:1]
        return [value for part in parts for value in values_of(part, constants)]

    def resize(g: NodeBuilder, node: onnx.NodeProto, constants: Constants) -> None:
        how = attributes_of(node)
        x, _, scales, sizes = [*node.input, ""][:4]
        # Both start with the values for the batch and the channels.
        if not sizes:
            given: Any = None, values_of(scales, constants)[2:]
        elif how["mode"] != "nearest":
            return  # Blending to a size moves no value by more than a rounding error.
        elif count := _count_after_channels(x, producers[sizes], shapes):
            given = [g.Gather(sizes, index + 2) for index in range(count)], None
        else:
            raise ShimError(
                "Its TorchScript resizes a tensor whose number of axes isn't known. Export the "
                "module that it was made from."
            )
        corners = how["coordinate_transformation_mode"] == "align_corners"
        y = _interpolate(g, x, how["mode"], given[0], given[1], corners)
        node.CopyFrom(onnx.helper.make_node("Identity", [y], node.output, node.name))

    rewrite(model, {"Resize": resize})


def _count_after_channels(x: str, sizes: onnx.NodeProto, shapes: Mapping[str, Any]) -> int:
    """Return how many axes of `x` are resized, or 0 if shape inference doesn't tell."""
    if shapes.get(x):
        return len(shapes[x]) - 2
    own = shapes.get(sizes.input[-1]) if sizes.op_type == "Concat" else None
    return own[0].dim_value if own else 0


# Division


def _dividing(formula: Callable[..., Any]) -> Callable[..., Any]:
    def translate(a: Any, b: Any) -> Any:
        g = _Builder((a if isinstance(a, ir.Value) else b).dtype.numpy())
        return formula(g, g.cast(a), g.cast(b))

    return translate


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    def formula(g: NodeBuilder, a: Any, b: Any) -> Any:
        if rounding_mode == "floor":
            return onnx_rounding.floor_divide(g, a, b)
        if g.dtype.kind in "iu":
            return g.Div(a, b) if rounding_mode else g.Div(*(g.cast(x, "float32") for x in (a, b)))
        quotient = g.Div(a, b)
        if rounding_mode:
            return g.Where(g.Less(quotient, 0.0), g.Ceil(quotient), g.Floor(quotient))
        return quotient

    return _dividing(formula)(a, b)


# Python's arithmetic on sizes. Its floats have 64 bits, and the exporter takes them to have 32.
# So each result has 32, and keeps the full one in its metadata for the arithmetic that follows.


def _is_float(x: Any) -> bool:
    return isinstance(x, float) or (isinstance(x, ir.Value) and x.dtype.is_floating_point())


def _float64(g: NodeBuilder, x: Any) -> Any:
    is_kept = isinstance(x, ir.Value) and _FLOAT64 in x.meta
    return x.meta[_FLOAT64] if is_kept else g.cast(x, "float64")


def _arithmetic(name: str) -> Callable[..., Any]:
    def translate(a: Any, b: Any) -> Any:
        g = _Builder()
        if name != "Div" and not _is_float(a) and not _is_float(b):
            return g.node(name, g.cast(a, "int64"), g.cast(b, "int64"))
        exact = g.node(name, _float64(g, a), _float64(g, b))
        result = g.cast(exact)
        result.meta[_FLOAT64] = exact
        return result

    return translate


def _rounding(name: str) -> Callable[..., Any]:
    def translate(x: Any) -> Any:
        g = _Builder()
        return g.cast(g.node(name, _float64(g, x)), "int64")

    return translate


def _arange(
    start: Any,
    end: Any,
    step: Any = 1,
    dtype: int = -1,
    layout: str = "",
    device: str = "",
    pin_memory: bool = False,
) -> Any:
    g, bounds = _Builder(), (start, end, step)
    if any(map(_is_float, bounds)):
        exact = (g.scalar(_float64(g, each), "float64") for each in bounds)
        values = onnx_rounding.arange(_Builder("float64"), *exact)
        return g.cast(values) if dtype == -1 else op.Cast(values, to=dtype)
    values = g.Range(*(g.scalar(each, "int64") for each in bounds))
    return values if dtype == -1 else op.Cast(values, to=dtype)


_FLOOR_DIVIDE = _dividing(onnx_rounding.floor_divide)
_REMAINDER = _dividing(onnx_rounding.remainder)
_RANKS = ("1d", "2d", "3d")

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.log_sigmoid.default: _log_sigmoid,
    **dict.fromkeys(_compat.negated_view_operators(), _negated),
    aten.logaddexp.default: _log_add_exp,
    **{getattr(aten, f"upsample_nearest{x}").vec: _nearest("nearest") for x in _RANKS},
    **dict.fromkeys(_compat.nearest_exact_operators(), _nearest("nearest-exact")),
    aten.upsample_linear1d.vec: _blending("linear"),
    aten.upsample_bilinear2d.vec: _blending("linear"),
    aten.upsample_trilinear3d.vec: _blending("linear"),
    aten.upsample_bicubic2d.vec: _blending("cubic"),
    aten.floor_divide.default: _FLOOR_DIVIDE,
    aten.floor_divide.Scalar: _FLOOR_DIVIDE,
    aten.div.Tensor_mode: _divide,
    aten.div.Scalar_mode: _divide,
    aten.remainder.Tensor: _REMAINDER,
    aten.remainder.Scalar: _REMAINDER,
    aten.remainder.Scalar_Tensor: _REMAINDER,
    aten.arange.start_step: _arange,
    operator.floordiv: _FLOOR_DIVIDE,
    operator.add: _arithmetic("Add"),
    operator.sub: _arithmetic("Sub"),
    operator.mul: _arithmetic("Mul"),
    operator.truediv: _arithmetic("Div"),
    math.floor: _rounding("Floor"),
    math.ceil: _rounding("Ceil"),
    math.trunc: _rounding("Identity"),
}
