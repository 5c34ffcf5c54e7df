"""Training and inference modes, for frameworks that keep a `training` flag on each layer."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

_lock = threading.RLock()
# For each layer that is switched: the user's own mode, and how many calls are relying on ours.
_switched: dict[int, list[Any]] = {}


@contextlib.contextmanager
def switched(
    layers: Sequence[Any], training: bool, set_mode: Callable[[Any, bool], None]
) -> Iterator[None]:
    """Put the layers in one mode, and restore each one's own when the last thread is done."""
    with _lock:
        for layer in layers:
            _switched.setdefault(id(layer), [layer.training, 0])[1] += 1
    try:
        for layer in layers:
            if layer.training != training:
                set_mode(layer, training)
        yield
    finally:
        with _lock:
            for layer in layers:
                entry = _switched[id(layer)]
                entry[1] -= 1
                if not entry[1]:
                    del _switched[id(layer)]
                    if layer.training != entry[0]:
                        set_mode(layer, entry[0])


@contextlib.contextmanager
def preserved(layers: Iterable[Any]) -> Iterator[None]:
    """Restore these layers' modes after a parent's own `train`, which sets them all."""
    before = [(layer, layer.training) for layer in layers]
    try:
        yield
    finally:
        for layer, mode in before:
            layer.training = mode


def to_train(layers: Sequence[Any], has_statistics: Callable[[Any], bool]) -> list[Any]:
    """List the layers that a training pass must switch on.

    A mix of modes is the user's choice. A model wholly in eval mode is how pretrained ones
    arrive, and it should train with its dropout; its normalisation statistics stay as they are.
    """
    if any(layer.training for layer in layers):
        return []
    return [layer for layer in layers if not has_statistics(layer)]


def evaluating(layers: Iterable[Any]) -> list[int]:
    """List the positions of the layers that are in evaluation mode."""
    return [index for index, layer in enumerate(layers) if not getattr(layer, "training", True)]


def dropout_attributes(
    layers: Iterable[Any], table: Sequence[tuple[Any, str]]
) -> list[tuple[Any, str]]:
    """Pair each layer that has a dropout rate with that attribute's name, from a table by class."""
    return [(layer, name) for layer in layers for kind, name in table if isinstance(layer, kind)]


UNCHANGED_MODES = contextlib.nullcontext()
