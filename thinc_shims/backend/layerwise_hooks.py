"""The hooks of frameworks that save layer by layer."""

from typing import Any

from .hooks import Differences, Record, SavedState, StateHooks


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
