"""What a script has said about some weights: their groups, and whether they are frozen."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from thinc_shims.optimizers.groups import ParamGroup

Entry = dict[str, tuple[int, Any]]  # For each setting, the time at which it was made and its value.


class Settings:
    """The settings of one wrapped model's or one layer's weights.

    They are kept by path, so that a weight which replaces another has that one's settings.
    """

    _latest = 0

    def __init__(self) -> None:
        self._of_all: Entry = {}
        self._by_path: dict[str, Entry] = {}
        self.frozen: set[str] = set()
        """The paths that `freeze` has frozen."""

        self.stop_gradient = False
        """Whether the layer is a fixed feature extractor, whatever the model's own flags say."""

        self.has_groups = False
        self.version = 0

    def set_group(self, paths: Iterable[str] | None, values: Mapping[str, Any]) -> None:
        """Set some fields of `ParamGroup` for these paths, or with None for all, now and later."""
        # A clock and no counter, since a pickle brings the settings of another process.
        now = Settings._latest = max(time.time_ns(), Settings._latest + 1)
        entries = (
            [self._of_all] if paths is None else [self._by_path.setdefault(x, {}) for x in paths]
        )
        for entry in entries:
            entry.update({name: (now, value) for name, value in values.items()})
        self.has_groups = True
        self.version += 1

    def set_frozen(self, paths: Iterable[str], frozen: bool) -> None:
        self.frozen = self.frozen.union(paths) if frozen else self.frozen.difference(paths)
        self.version += 1

    def group(self, path: str) -> ParamGroup:
        return group_of([(self, path)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        times = [when for x in (self._of_all, *self._by_path.values()) for when, _ in x.values()]
        Settings._latest = max([Settings._latest, *times])


def group_of(places: Iterable[tuple[Settings, str]]) -> ParamGroup:
    """Return the group of a weight that lies at each of these paths. The later setting wins."""
    entries = [x for each, path in places for x in (each._of_all, each._by_path.get(path, {}))]
    made = [(when, name, value) for entry in entries for name, (when, value) in entry.items()]
    return ParamGroup(**{name: value for _, name, value in sorted(made)})
