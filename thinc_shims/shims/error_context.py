"""Errors that name the layer in which they happened."""

from collections.abc import Callable
from typing import Any

from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through


def blame(shim: Any, error: BaseException, action: Callable[[], str] | None = None) -> None:
    """Name the layer in an error of ours. With `action`, raise one of ours for any other."""
    if isinstance(error, ShimError):
        if not str(error).startswith("Layer "):
            error.args = (f"{shim.label}: {error}",)
    elif action is not None and isinstance(error, Exception) and not passes_through(error):
        raise ShimError(f"{shim.label}: {action()}\n{type(error).__name__}: {error}") from error


class ErrorContext:
    """A context that calls `blame` for an error. A step does that itself, which costs nothing."""

    def __init__(self, shim: Any, action: Callable[[], str] | None = None) -> None:
        self.shim, self.action = shim, action

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if error is not None:
            blame(self.shim, error, self.action)
