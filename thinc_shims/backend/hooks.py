"""The step of the contract in which a model's own code takes part in saving and loading.

It knows arrays by path, and nothing of the format in which they are stored.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from thinc_shims.errors import LoadError

from .contract import SAVED, Backend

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


# Frameworks that save one flat state dict


def split_state(
    state: Mapping[str, Any], paths: Mapping[str, Any], identity: Callable[[Any], Any]
) -> tuple[dict[str, Any], list[list[Any]]]:
    """Return a state dict's entries that are no variables, and each key with its variable's path.

    `identity` is equal for a variable and the entry that shows it unchanged.
    """
    first = {identity(handle): path for path, handle in reversed(list(paths.items()))}
    keys: list[list[Any]] = []
    for key, value in state.items():
        is_own = key in paths and identity(paths[key]) == identity(value)
        keys.append([key, key if is_own else first.get(identity(value))])
    return {key: state[key] for key, path in keys if path is None}, keys


def joined_state(
    saved: SavedState, keys: Iterable[Sequence[Any]] | None, tensor: Callable[[str], Any]
) -> dict[str, Any]:
    """Undo `split_state`. Without `keys`, the dict has all variables and all extra state."""
    if keys is None:
        return {
            path: tensor(path) for path in saved.shapes if path not in saved.extra
        } | saved.extra
    return {key: saved.extra[key] if path is None else tensor(path) for key, path in keys}


def completed(hooks: StateHooks, saved: SavedState) -> SavedState:
    """Add to plain arrays what the model's saving code makes, as its loading code expects that."""
    extra, record = hooks.save()
    handles = hooks.handles()
    passed = {path for _, path in (record or {})["keys"]}
    if converted := [path for path in saved.shapes if path in handles and path not in passed]:
        for path in converted:
            saved.assign(path, handles[path])
        extra, record = hooks.save()
    assert record is not None
    foreign = [path for path in saved.shapes if path not in handles]  # The code may rename these.
    keys = {key: path for key, path in record["keys"] if path is None or path in saved.shapes}
    keys |= {path: path for path in foreign}
    # The loading code may empty a container of its own before it reads the one that it is given.
    extra = {k: copy.copy(x) if isinstance(x, dict | list) else x for k, x in (extra or {}).items()}
    return saved._replace(extra=extra, record=record | {"keys": list(keys.items())})


def assign_left_out(
    backend: Backend, saved: SavedState, handles: Mapping[str, Any], given: Collection[str]
) -> set[str]:
    """Load the variables that the model's saving code left out or renamed, and list their paths.

    They are saved all the same, and its loading code may not make up for them.
    """
    done = set()
    for path, handle in handles.items():
        if path not in given and saved.shapes.get(path) == backend.read(handle).shape:
            saved.assign(path, handle)
            done.add(path)
    return done


# Frameworks that save layer by layer


class LayerwiseHooks(StateHooks):
    """The base for models in which each layer saves and loads its own variables."""

    def save_layers(self, prefix: str) -> Record:
        """Return what each layer's own code saves, by the prefix of its paths."""
        raise NotImplementedError

    def load_layers(self, saved: SavedState, prefix: str, found: "Found") -> None:
        """Load all variables, each layer's through its own code if it has any."""
        raise NotImplementedError

    def has_code(self) -> bool:
        raise NotImplementedError

    def save(self) -> tuple[dict[str, Any] | None, Record | None]:
        return self.backend.extra_state(), {"layers": self.save_layers("")}

    def other_state(self) -> list[str]:
        own = [
            f"{path}<{key}>"
            for path, entry in self.save_layers("").items()
            for key in (*entry["values"], *(entry["assets"] or ()))
        ]
        return [*(self.backend.extra_state() or ()), *own]

    def are_needed(self, record: Record | None) -> bool:
        return bool(record and record["layers"]) or self.has_code()

    def load(self, saved: SavedState) -> Differences:
        own = {} if saved.is_plain else self.backend.extra_state() or {}
        if extra := {key: item for key, item in saved.extra.items() if key in own}:
            self.backend.set_extra_state(extra)
        found = Found()
        self.load_layers(saved, "", found)
        missing = [path for path, x in self.handles().items() if id(x) not in found.loaded]
        unused = [path for path in saved.shapes if path not in found.used]
        optional = self.backend.optional_state()
        lacking = [key for key in own if key not in extra and key not in optional]
        return Differences(
            [*missing, *found.missing, *lacking],
            [*unused, *found.unused, *[key for key in saved.extra if key not in extra]],
        )


class Found:
    """The progress of `LayerwiseHooks.load`."""

    def __init__(self) -> None:
        self.loaded: dict[int, Any] = {}  # The layers and the handles, by id.
        self.used: set[str] = set()  # The saved paths.
        self.missing: list[str] = []  # These two name state that is no variable.
        self.unused: list[str] = []

    def assign(self, saved: SavedState, path: str, handle: Any) -> None:
        """Load a variable, if it was saved and hasn't been loaded under another path."""
        if path in saved.shapes:
            if id(handle) not in self.loaded:
                saved.assign(path, handle)
            self.loaded[id(handle)] = handle
            self.used.add(path)
