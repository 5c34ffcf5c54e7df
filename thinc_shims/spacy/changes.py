"""How a config differs from that of a run's checkpoint, and resuming under those changes."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Callable
from typing import Any

from spacy.util import dot_to_object, registry

from .progress import Progress

Change = tuple[str, str, str]  # A setting's name, its old value and its new one.

_UNSET = "unset"


def changes(old: dict[str, str], new: dict[str, str], config: Any = None) -> list[Change]:
    """List the settings that differ.

    With the new `config`, an argument that an upgrade has added is no change at its default.
    """
    found = [(x, old.get(x, _UNSET), new.get(x, _UNSET)) for x in {**old, **new}]
    return [
        (name, was, now)
        for name, was, now in found
        if was != now and not (config and was == _UNSET and now == _default(config, name))
    ]


def _default(config: Any, name: str) -> str | None:
    """Return, as JSON, the default of a registered function's argument."""
    section, _, argument = name.rpartition(".")
    try:
        block = dot_to_object(config, section)
        (table,) = (key for key in block if key.startswith("@"))
        function = registry.get(table[1:], block[table])
        return json.dumps(inspect.signature(function).parameters[argument].default)
    except (KeyError, TypeError, ValueError):
        return None


def with_frequency(progress: Progress, old: int, new: int) -> Progress:
    """Give a run the scores that it would need if it had evaluated every `new` steps.

    Each is the best since the one before, so that the best model stays the best.
    """
    count = progress.step // new + 1
    scores: dict[int, float] = {}
    for number, score in enumerate(progress.scores):
        place = min(-(-number * old // new), count - 1)
        scores[place] = max(score, scores.get(place, score))
    worst = min(progress.scores)
    return dataclasses.replace(progress, scores=[scores.get(i, worst) for i in range(count)])


def keep_component_settings(nlp: Any) -> Callable[[], None]:
    """Return a function that gives the components back the settings that the config gave them.

    A restore replaces these, together with the labels that lie beside them.
    """
    kept = [
        (
            component,
            {key: copy.deepcopy(cfg[key]) for key in nlp.get_pipe_config(name) if key in cfg},
        )
        for name, component in nlp.components
        if isinstance(cfg := getattr(component, "cfg", None), dict)
    ]

    def put_back() -> None:
        for component, settings in kept:
            component.cfg.update(settings)

    return put_back
