"""What the hooks of frameworks that save one flat state dict share."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from .contract import Backend
from .hooks import SavedState, StateHooks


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
