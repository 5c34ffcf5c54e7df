"""Errors that name the layer in which they happened."""

from collections.abc import Callable
from typing import Any

from ..errors import ShimError


class Blame:
    """Names the layer in our errors. With `action`, makes ours of the framework's errors too.

    A class, because a generator's context costs several microseconds, many times in a step.
    """

    __slots__ = ("action", "shim")

    def __init__(self, shim: Any, action: Callable[[], str] | None) -> None:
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
        name = type(error).__name__
        # Programs catch these by type, to try again with a smaller batch.
        is_full = name.endswith(("MemoryError", "ExhaustedError"))
        if self.action is not None and isinstance(error, Exception) and not is_full:
            raise ShimError(f"{self.shim.label}: {self.action()}\n{name}: {error}") from error
