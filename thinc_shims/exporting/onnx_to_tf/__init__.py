"""An ONNX graph as differentiable TensorFlow operations."""

from . import (  # noqa: F401
    arithmetic,
    fourier,
    indexing,
    normalising,
    recurrent,
    resizing,
    shapes,
    windows,
)
from .graph import lower
from .rules import RULES

OPERATORS = tuple(sorted({*RULES, "If"}))

__all__ = ["OPERATORS", "lower"]
