"""The step of the contract in which a model's own code takes part in saving and loading.

It knows arrays by path, and nothing of the format in which they are stored.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy

from thinc_shims.errors import LoadError

from .contract import SAVED

Record = dict[str, Any]
Undo = Callable[[], object]


class SavedState(NamedTuple):
    """The state that is to be loaded."""

    shapes: Mapping[str, tuple[int, ...]]
    """The shape of each variable, under each of its paths."""

    read: Callable[[str], numpy.ndarray]
    """Gives a variable's value, which must not be changed."""

    assign: Callable[[str, Any], None]
    """Copies the value at a path into a handle, or raises `LoadError` if it has another shape."""

    extra: dict[str, Any]

    record: Record | None
    """What `StateHooks.save` gave. It is None for data that has only the variables and `extra`."""

    is_plain: bool = False
    """Whether these are only arrays, perhaps not all. The model keeps the rest of its state."""


class Differences(NamedTuple):
    missing: list[str]
    unused: list[str]


class StateHooks:
    """A model's own code for saving and loading. This base class is for a model that has none.

    If `are_needed`, the core calls `load` in place of writing the variables itself, and puts the
    model back as it was if that fails.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def save(self) -> tuple[dict[str, Any] | None, Record | None]:
        """Run the model's saving code. Return the extra state, and all else that `load` needs."""
        return self.backend.extra_state(), None

    def other_state(self) -> list[str]:
        """Run the model's saving code, and name what it saves beside the variables."""
        extra, _ = self.save()
        return list(extra or ())

    def are_needed(self, record: Record | None) -> bool:
        """Tell whether the model has such code, or the data was saved by such code."""
        return False

    def load(self, saved: SavedState) -> Differences:
        """Load as the framework would, and report what only one side has."""
        raise NotImplementedError

    def layers(self) -> Iterable[Any]:
        """List the framework's objects whose attributes the model's code may change."""
        return ()

    def keep(self, obj: Any, is_saved: bool) -> Undo | None:
        """If `obj` is a tensor, return the function that undoes any later change to it.

        The core itself keeps the values of the variables that are saved.
        """
        return None

    def reduce(self, value: Any) -> tuple[str, Any] | None:
        """Give the kind and the parts of a value of the framework's that is no plain tensor."""
        return None

    def rebuild(self, kind: str, parts: Any) -> Any:
        """Undo `reduce`."""
        raise LoadError(f"The data holds a value of the unknown kind {kind!r}.")

    def handles(self) -> dict[str, Any]:
        """Return the variables that are saved, by path."""
        return {path: x for path, x, kind in self.backend.variables() if kind in SAVED}


def overrides(obj: Any, names: Collection[str], stock: tuple[str, ...]) -> bool:
    """Tell whether an object has one of these methods from outside the `stock` packages."""
    classes = [cls for cls in type(obj).__mro__ if not cls.__module__.startswith(stock)]
    return any(name in vars(owner) for owner in (obj, *classes) for name in names)
