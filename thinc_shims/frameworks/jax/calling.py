"""Giving a function the mode and the random key that its signature asks for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from thinc.types import ArgsKwargs

KEYS = ("rng", "key", "rng_key", "prng_key", "dropout_rng", "dropout_key")


def flags(training: bool) -> dict[str, bool]:
    """Return the usual names for the mode, each with its value."""
    return {
        **dict.fromkeys(("train", "training", "is_train", "is_training"), training),
        **dict.fromkeys(("deterministic", "use_running_average", "inference"), not training),
    }


def offers(training: bool, key: Any) -> dict[str, Any]:
    """Return the mode and a random key under each of their usual names."""
    return {**flags(training), **dict.fromkeys(KEYS, key)}


def unfilled(function: Callable[..., Any], inputs: ArgsKwargs) -> list[inspect.Parameter]:
    """List the parameters that can be given by name, and that the inputs leave open."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A builtin has no signature.
        return []
    return [
        each
        for index, each in enumerate(parameters)
        if each.name not in inputs.kwargs
        and (
            each.kind is each.KEYWORD_ONLY
            or (each.kind is each.POSITIONAL_OR_KEYWORD and index >= len(inputs.args))
        )
    ]


def takes_key(function: Callable[..., Any], inputs: ArgsKwargs) -> bool:
    return any(each.name in (*KEYS, "rngs") for each in unfilled(function, inputs))


def completed(
    function: Callable[..., Any], inputs: ArgsKwargs, offers: Mapping[str, Any], owner: Any = None
) -> ArgsKwargs:
    """Add to `inputs` each offer that `function` names, unless `owner` has that as a setting."""
    settings = getattr(owner, "__dict__", {})
    taken = {
        each.name: offers[each.name]
        for each in unfilled(function, inputs)
        if each.name in offers and (each.default is each.empty or settings.get(each.name) is None)
    }
    return ArgsKwargs(inputs.args, {**inputs.kwargs, **taken})
