"""The errors that the package raises, and helpers for their messages."""

from collections.abc import Sequence

UNCHANGED = "Nothing was changed."

_MAX_LISTED = 10


class ShimError(ValueError):
    """The error for a wrapped model that was given something that it can't use."""


class LoadError(ShimError):
    """The error for saved data that is damaged, unsafe, or doesn't fit the model."""


class MissingFrameworkError(ShimError, ImportError):
    """The error for a call that needs a framework that is not installed."""


def no_such_gpu(gpu_id: int, framework: str, count: int) -> ShimError:
    return ShimError(
        f"There is no GPU {gpu_id}: {framework} finds {count}. The model stays where it is."
    )


def check_version(what: str, version: int, newest: int) -> None:
    """Refuse stored data that a later release wrote."""
    if version > newest:
        raise LoadError(
            f"{what} has format version {version}, and this thinc-shims reads up to version "
            f"{newest}. Upgrade it: pip install --upgrade thinc-shims"
        )


def listed(names: Sequence[str]) -> str:
    """Quote the first few names, and count the rest."""
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + more


def printable(text: str) -> str:
    """Escape the characters in users' text that a terminal would obey and not show."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
