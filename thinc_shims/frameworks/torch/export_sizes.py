"""Keeping the expressions of dynamic sizes short while `torch.export` traces.

"Same" padding names the input's size several times, so each such layer makes the expression a few
times longer, and SymPy soon takes minutes. Yet the size itself is a plain `(n + a) // b`.
"""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.overrides import TorchFunctionMode

from thinc_shims.errors import ShimError

from . import _compat

_WINDOWS = ("conv", "max_pool", "avg_pool")

# Every usual stride divides this.
_LARGE = 2**12 * 3**3 * 5**2 * 7
_MAX_STRIDE = 512

# The sizes of a convolutional network have some twenty terms, and those of Swin's windows hundreds.
_MAX_TERMS = 80


class ShortSizes(TorchFunctionMode):
    """Inside this block, the output of each convolution and pooling has sizes in that form."""

    def __init__(self, inputs: tuple[torch.Tensor, ...]) -> None:
        super().__init__()
        sizes = (n for tensor in inputs for n in tensor.shape if isinstance(n, torch.SymInt))
        self._roots = {_compat.expression_of(size): size for size in sizes}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor):
            return result
        is_window = getattr(function, "__name__", "").lstrip("_").startswith(_WINDOWS)
        own = list(result.shape)
        shape = list(map(self._shortened, own)) if is_window else own
        if any(isinstance(n, torch.SymInt) and len(_terms(n)) > _MAX_TERMS for n in shape):
            raise ShimError(
                "A size is computed from the input's in so many steps that tracing it would take "
                "many minutes."
            )
        if all(new is old for new, old in zip(shape, own, strict=True)):
            return result
        return torch.onnx.ops.symbolic("Identity", [result], dtype=result.dtype, shape=shape)

    def _shortened(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        expression = _compat.expression_of(size)
        found = [x for x in _terms(size) if x.is_Symbol]
        if len(found) < 2 or len(set(found)) > 1 or found[0] not in self._roots:
            return size
        if (form := _closed_form(expression, found[0])) is None:
            return size
        return (self._roots[found[0]] + form[0]) // form[1]


def _terms(size: torch.SymInt) -> list[Any]:
    return list(sympy.preorder_traversal(_compat.expression_of(size)))


@functools.lru_cache(256)
def _closed_form(expression: Any, symbol: Any) -> tuple[int, int] | None:
    """Find the `a` and `b` for which the expression equals `(symbol + a) // b`."""

    def at(size: int) -> int:
        return int(expression.xreplace({symbol: sympy.Integer(size)}))

    try:
        growth = at(2 * _LARGE) - at(_LARGE)
        if growth <= 0 or _LARGE % growth or (b := _LARGE // growth) > _MAX_STRIDE:
            return None
        a = max(at(size) * b - size for size in range(_LARGE, _LARGE + b))
        sizes = (*range(_LARGE, _LARGE + b), *range(max(b - a, 1), max(b - a, 1) + 2 * b + 8))
        return (a, b) if all(at(size) == (size + a) // b for size in sizes) else None
    except (ArithmeticError, AssertionError, TypeError):  # The model doesn't take such a size.
        return None
