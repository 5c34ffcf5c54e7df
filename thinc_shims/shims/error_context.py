"""Errors that name the layer in which they happened."""

from collections.abc import Callable
from typing import Any

from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through


class ErrorContext:
    """A context that names the layer in our errors, and with `action` converts all others.

    It is a class, because a generator's context costs several microseconds, many times in a step.
    """

    __slots__ = ("action", "shim")

    def __init__(self, shim: Any, action: Callable[[], str] | None = None) -> None:
        self.shim, self.action = shim, action

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if error is None:
            return
        if isinstance(error, ShimError):
            if not str(error).startswith("Layer "):
                error.args = (f"{self.shim.label}: {error}",)
            return
        if self.action is not None and isinstance(error, Exception) and not passes_through(error):
            name = type(error).__name__
            raise ShimError(f"{self.shim.label}: {self.action()}\n{name}: {error}") from error
