"""Training and inference modes, for frameworks that keep a `training` flag on each layer."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from thinc_shims.interrupts import guarded

UNCHANGED_MODES = contextlib.nullcontext()

_lock = threading.RLock()
# For each layer that is switched: its own mode, the mode that it is in, and how many passes run.
_switched: dict[int, list[Any]] = {}


class ModeSwitch(ABC):
    """Puts a framework's layers into a mode for one pass, and then back into their own.

    A layer may have its own `train` method, which keeps a part in evaluation mode or has side
    effects. That is called as the framework would call it. Other layers only get their flag set.
    """

    is_recursive: bool
    """Whether a layer's `train` calls that of its sublayers, and doesn't only set their flags."""

    @abstractmethod
    def has_own_method(self, layer: Any) -> bool: ...

    @abstractmethod
    def call_method(self, layer: Any, training: bool) -> None: ...

    @abstractmethod
    def set_flag(self, layer: Any, training: bool) -> None: ...

    @abstractmethod
    def sublayers(self, layer: Any) -> Iterable[Any]: ...

    @abstractmethod
    def has_statistics(self, layer: Any) -> bool: ...

    def for_pass(
        self, layers: Sequence[Any], training: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Switch all layers of a model, each listed before its sublayers, as `to_train` says."""
        if training and any(layer.training for layer in layers):
            return UNCHANGED_MODES
        return self._switched(layers, training)

    def for_update(self, layers: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Switch as for a training pass, if a layer's own method may change its weights."""
        is_needed = any(map(self.has_own_method, layers))
        return self.for_pass(layers, True) if is_needed else UNCHANGED_MODES

    def hold(self, layers: Sequence[Any]) -> "TrainingHold | None":
        """Return a lasting `for_update`, if a layer's own method may change its weights."""
        return TrainingHold(self, layers) if any(map(self.has_own_method, layers)) else None

    @contextlib.contextmanager
    def _switched(self, layers: Sequence[Any], training: bool) -> Iterator[None]:
        with guarded():
            try:
                with _lock:
                    self._enter(layers, training)
                yield
            finally:
                with _lock:
                    self._leave(layers)

    def _enter(self, layers: Sequence[Any], training: bool) -> None:
        is_due = False
        for layer in layers:
            entry = _switched.setdefault(id(layer), [layer.training, layer.training, 0])
            is_due = is_due or entry[1] != training
            entry[1:] = training, entry[2] + 1
        if is_due:
            self.switch(layers, training)

    def switch(self, layers: Sequence[Any], training: bool) -> None:
        fixed = [layer for layer in layers if self.has_statistics(layer)] if training else []
        decided = set(map(id, fixed))
        for layer in layers:
            if not self.has_own_method(layer):
                if id(layer) not in decided:
                    self.set_flag(layer, training)
            elif id(layer) not in decided or (not self.is_recursive and layer.training == training):
                self.call_method(layer, training)
                decided.update(map(id, self.sublayers(layer)))
        for layer in fixed:
            self.set_flag(layer, False)

    def _leave(self, layers: Sequence[Any]) -> None:
        """Give each layer its own mode back, unless another thread's pass is still running."""
        done = []
        for layer in layers:
            entry = _switched[id(layer)]
            entry[2] -= 1
            if not entry[2]:
                del _switched[id(layer)]
                done.append((layer, entry[0], layer.training != entry[0]))
        self.switch_back(done)

    def switch_back(self, done: Sequence[tuple[Any, bool, bool]]) -> None:
        """Restore modes, from each layer, its own mode and whether it is in another."""
        if not any(has_changed for _, _, has_changed in done):
            return
        for layer, own, has_changed in done:
            is_wrong = layer.training != own  # A parent's method may have set it just now.
            if (is_wrong or (has_changed and not self.is_recursive)) and self.has_own_method(layer):
                self.call_method(layer, own)
            self.set_flag(layer, own)


class TrainingHold:
    """Keeps a model in the mode of a training pass, for an optimizer that may step at any time."""

    def __init__(self, modes: ModeSwitch, layers: Sequence[Any]) -> None:
        self._modes, self._layers = modes, layers
        self.has_switched = False

    def take(self) -> bool:
        """Switch a model that is wholly in evaluation mode, and tell whether it was."""
        with _lock:
            if any(layer.training for layer in self._layers):
                return False
            self.has_switched = True
            self._modes.switch(self._layers, True)
            return True

    def exposed_weights(self) -> Iterator[Any]:
        """Yield the weights into which a layer's own method may merge an adapter.

        Such a layer is small. A whole model with that method, as in transformers, merges nothing.
        """
        for layer in filter(self._modes.has_own_method, self._layers):
            named = list(layer.named_parameters())
            is_small = all(name.count(".") <= 2 for name, _ in named)
            yield from (weight for name, weight in named if is_small or "." not in name)

    def undo(self) -> None:
        if self.has_switched:
            self.has_switched = False
            with _lock:
                self._modes.switch_back([(x, False, x.training) for x in self._layers])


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
