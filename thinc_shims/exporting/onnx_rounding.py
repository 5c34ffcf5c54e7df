"""Division, ranges, slices and padding as the frameworks compute them, where ONNX's own differ."""

from collections.abc import Sequence
from typing import Any

from .onnx_builder import NodeBuilder


def remainder(g: NodeBuilder, x: Any, y: Any) -> Any:
    """Return Python's `x % y` for operands of the builder's dtype."""
    if g.dtype.kind in "iu":
        return g.Mod(x, y)
    # Only fmod is exact: 1.0 / 0.1 rounds to 10, although 0.1 fits only nine times.
    rest = g.Mod(x, y, fmod=1)
    return g.Where(g.Less(g.Mul(g.Sign(rest), y), 0.0), g.Add(rest, y), rest)


def floor_divide(g: NodeBuilder, x: Any, y: Any) -> Any:
    """Return Python's `x // y` for operands of the builder's dtype."""
    if g.dtype.kind in "iu":
        return g.Div(g.Sub(x, g.Mod(x, y)), y)
    rest = g.Mod(x, y, fmod=1)
    is_below = g.Less(g.Mul(g.Sign(rest), y), 0.0)
    quotient = g.Sub(g.Round(g.Div(g.Sub(x, rest), y)), g.cast(is_below))
    return g.Where(g.Equal(y, 0.0), g.Div(x, y), quotient)


def arange(g: NodeBuilder, start: Any, end: Any, step: Any) -> Any:
    """Return a range between scalars of the builder's dtype."""
    if g.dtype.kind in "iu":
        return g.Range(start, end, step)
    # Each runtime would round the number of values in its own way.
    count = g.cast(g.Ceil(g.Div(g.Sub(end, start), step)), "int64")
    return g.Add(start, g.Mul(g.cast(g.Range(0, count, 1)), step))


def slice_ends(g: NodeBuilder, x: Any, starts: Any, ends: Any, axes: Any, steps: Any) -> Any:
    """Return the ends with which ONNX's Slice is Python's.

    A backward slice that starts before the first item is empty, and ONNX starts it at that item.
    """
    sizes = g.Shape(x) if axes is None else g.Gather(g.Shape(x), axes)
    is_before = g.Less(g.cast(starts, "int64"), g.Neg(sizes))
    is_empty = g.And(g.Less(g.cast(steps, "int64"), 0), is_before)
    return g.Where(is_empty, g.Sub(ends, ends), ends)


def without_unread_end(g: NodeBuilder, x: Any, spans: Sequence[int], strides: Sequence[int]) -> Any:
    """Cut off what follows the last window under "SAME" padding.

    A stride above the window's span leaves such places. onnxruntime would take them for negative
    padding, and shift all windows by half of it.
    """
    for axis, (span, stride) in enumerate(zip(spans, strides, strict=True), 2):
        if stride > span:
            last = g.Mul(g.Div(g.Sub(g.size(x, axis), 1), stride), stride)
            x = g.Slice(x, [0], g.Add(last, span), [axis])
    return x
