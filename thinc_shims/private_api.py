"""Declaring the private names of other libraries, so that a release may remove any of them.

Each framework's are declared in its `_compat.py`, and Thinc's in `_thinc.py`. A name is looked up
when it is first used. If it is gone, the caller takes a slower way after one warning, or refuses
the one feature that needs it.
"""

import functools
import importlib
import operator
import warnings
from typing import Any

from .errors import ShimError


class Private:
    """A private name, and what its absence costs.

    `cost` completes a sentence that ends in ", so", as in "each step takes longer".
    """

    def __init__(self, owner: str, name: str, cost: str) -> None:
        self.owner, self.name, self.cost = owner, name, cost
        self._has_warned = False

    def __repr__(self) -> str:
        return f"{self.owner}.{self.name}"

    def _message(self) -> str:
        library = self.owner.partition(".")[0]
        return (
            f"This version of {library} has no {self}, so {self.cost}. "
            f"Upgrade thinc-shims, or install an earlier {library}."
        )

    def warn(self) -> None:
        """Say, once, that the name is gone."""
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(self._message(), stacklevel=3)

    def error(self) -> ShimError:
        """Make the error for a feature that can't work without the name."""
        return ShimError(self._message())


class PrivateName(Private):
    """A name, or a dotted path, in the module `owner`."""

    @functools.cached_property
    def value(self) -> Any:
        """The object, or None if it is gone."""
        try:
            return operator.attrgetter(self.name)(importlib.import_module(self.owner))
        except (ImportError, AttributeError):
            return None

    def get(self) -> Any:
        """Return the object, or None with a warning if it is gone."""
        if self.value is None:
            self.warn()
        return self.value

    def require(self) -> Any:
        """Return the object, or raise `ShimError` if it is gone."""
        if self.value is None:
            raise self.error()
        return self.value


class PrivateAttribute(Private):
    """An attribute or method that every instance of the class `owner` has."""

    def get(self, obj: Any, default: Any = None) -> Any:
        """Return the attribute of `obj`, or `default` with a warning if it is gone."""
        try:
            return getattr(obj, self.name)
        except AttributeError:
            self.warn()
            return default

    def require(self, obj: Any) -> Any:
        """Return the attribute of `obj`, or raise `ShimError` if it is gone."""
        try:
            return getattr(obj, self.name)
        except AttributeError:
            raise self.error() from None

    def set(self, obj: Any, value: Any) -> None:
        """Replace the attribute of `obj`, or raise `ShimError` if it is gone."""
        self.require(obj)
        setattr(obj, self.name, value)
