"""Keeping our own functions from the compilers that rewrite Python source."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable)


class _PaddleOptions:
    def need_transform(self, mode: Any) -> bool:
        return False

    def need_capture_control_flow(self) -> bool:
        return False


def unconverted(function: F) -> F:
    """Have AutoGraph and `to_static` run `function` as it is, with all that it calls.

    These are the marks that their own decorators leave, which can't be had without an import.
    """
    vars(function).update(autograph_info__=None, ___jit_transform_options___=_PaddleOptions())
    return function
