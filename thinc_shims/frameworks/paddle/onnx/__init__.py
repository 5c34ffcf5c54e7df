"""Paddle's static programs as ONNX graphs.

`paddle2onnx` needs `onnx<=1.17` and `jax2onnx` needs `onnx>=1.20`, so no one environment could
hold both, and a pipeline that has layers of both frameworks would never export.
"""

from . import arithmetic, layers, shapes, windows  # noqa: F401
from .builder import RULES
from .program import to_onnx

OPERATORS = tuple(sorted(RULES))

__all__ = ["OPERATORS", "to_onnx"]
