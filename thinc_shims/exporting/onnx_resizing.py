"""Resizing that picks the same places as the frameworks do, at every size.

ONNX's Resize divides a place by `new / old`, where the frameworks multiply it by `old / new`. It
also scales a size in float32, and they do in float64. Either can round to another whole number.
So the places are computed here, and gathered. Resize is faster, and serves where it is exact.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from .onnx_builder import NodeBuilder

_HALF, _ZERO, _ONE = (numpy.array(x, "float32") for x in (0.5, 0, 1))

# This is the parameter of the cubic kernel in torch, and ONNX's default.
_CUBIC = -0.75


def are_exact(scales: Sequence[float] | None) -> bool:
    """Tell whether these are scales that nothing rounds, which are the powers of two."""
    return scales is not None and all(math.frexp(scale)[0] == 0.5 for scale in scales)


class Axis:
    """An axis that is resized from `old` to `new` places, by a scale or to a size."""

    def __init__(
        self, g: NodeBuilder, x: Any, index: int, size: Any = None, scale: float | None = None
    ) -> None:
        self.g, self.index = g, index
        self.old = g.scalar(g.size(x, index), "int64")
        if size is not None:
            self.new = g.scalar(size, "int64")
        else:
            self.new = g.cast(g.Mul(g.cast(self.old, "float64"), numpy.array(scale)), "int64")
        self.ratio = numpy.array(1 / scale, "float32") if scale else self.divide(self.old, self.new)

    def divide(self, a: Any, b: Any) -> Any:
        g = self.g
        return g.cast(g.Div(g.cast(a, "float64"), g.cast(b, "float64")), "float32")

    def align_corners(self) -> None:
        g = self.g
        self.ratio = self.divide(g.Sub(self.old, 1), g.Max(g.Sub(self.new, 1), 1))

    def set_ratio_where(self, condition: Any, ratio: float) -> None:
        """Follow a shortcut that a framework's kernel takes at some sizes."""
        self.ratio = self.g.Where(condition, numpy.array(ratio, "float32"), self.ratio)

    def nearest(self, x: Any, half_pixel: bool = False, rounds: bool = False) -> Any:
        g, places = self.g, self._places(half_pixel)
        return self._take(x, g.cast(g.Add(places, _HALF) if rounds else places, "int64"))

    def blend(self, x: Any, rank: int, half_pixel: bool, cubic: bool = False) -> Any:
        """Interpolate between two places of `x`, which has `rank` axes, or four if `cubic`."""
        g, places = self.g, self._places(half_pixel)
        places = g.Sub(places, _HALF) if half_pixel else places
        places = places if cubic else g.Max(places, _ZERO)
        floors = g.Floor(places)
        share = g.Reshape(g.Sub(places, floors), [-1, *[1] * (rank - self.index - 1)])
        rest = g.Sub(_ONE, share)
        weights = _cubic_weights(g, share, rest) if cubic else {0: rest, 1: share}
        terms = [
            g.Mul(self._take(x, g.Add(g.cast(floors, "int64"), offset)), g.CastLike(weight, x))
            for offset, weight in weights.items()
        ]
        return g.Sum(*terms)

    def _places(self, half_pixel: bool) -> Any:
        g = self.g
        places = g.cast(g.Range(0, self.new, 1), "float32")
        return g.Mul(g.Add(places, _HALF) if half_pixel else places, self.ratio)

    def _take(self, x: Any, places: Any) -> Any:
        g = self.g
        return g.Gather(x, g.Max(g.Min(places, g.Sub(self.old, 1)), 0), axis=self.index)


def _cubic_weights(g: NodeBuilder, share: Any, rest: Any) -> dict[int, Any]:
    def polynomial(t: Any, *coefficients: float) -> Any:
        total, *others = (numpy.array(each, "float32") for each in coefficients)
        for each in others:
            total = g.Add(g.Mul(total, t), each)
        return total

    near, far = (_CUBIC + 2, -_CUBIC - 3, 0, 1), (_CUBIC, -2 * _CUBIC, _CUBIC, 0)
    return {
        -1: polynomial(share, *far),
        0: polynomial(share, *near),
        1: polynomial(rest, *near),
        2: polynomial(rest, *far),
    }


def resize_to(g: NodeBuilder, x: Any, axes: Sequence[Axis], **attributes: Any) -> Any:
    """Apply ONNX's Resize to the axes after the channels, with their new sizes."""
    sizes = g.Concat(g.Shape(x, end=2), *(g.Reshape(axis.new, [1]) for axis in axes), axis=0)
    return g.Resize(x, None, None, sizes, **attributes)


def resize_by(g: NodeBuilder, x: Any, scales: Sequence[float], **attributes: Any) -> Any:
    """Apply ONNX's Resize to the axes after the channels, with scales that `are_exact`."""
    return g.Resize(x, None, numpy.array([1, 1, *scales], "float32"), **attributes)
