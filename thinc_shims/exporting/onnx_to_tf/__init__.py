"""An ONNX graph as differentiable TensorFlow operations."""

from . import arithmetic, indexing, normalising, recurrent, shapes, windows  # noqa: F401
from .graph import lower
from .rules import RULES

OPERATORS = tuple(sorted({*RULES, "If"}))

__all__ = ["OPERATORS", "lower"]
