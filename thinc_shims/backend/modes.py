"""Training and inference modes, for frameworks that keep a `training` flag on each layer."""

import contextlib
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

from thinc_shims.interrupts import guarded

UNCHANGED_MODES = contextlib.nullcontext()

_lock = threading.RLock()
_passes: list["_Pass"] = []  # Those that are running, in any thread.
_flag_of = operator.attrgetter("training")


class ModeSwitch(ABC):
    """Puts a framework's layers into a mode for one pass, and then back into their own.

    A layer may have its own `train` method, which keeps a part in evaluation mode or has side
    effects. That is called as the framework would call it. Other layers only get their flag set.
    """

    is_recursive: bool
    """Whether a layer's `train` calls that of its sublayers, and doesn't only set their flags."""

    @abstractmethod
    def overrides_method(self, cls: type) -> bool:
        """Tell whether a class of layers has its own `train` or `eval`."""

    def has_own_method(self, layer: Any) -> bool:
        return self.overrides_method(type(layer))

    def plain_attributes(self, layers: Sequence[Any]) -> list[dict[str, Any]] | None:
        """Return the attributes of each layer, if a flag there is all of every layer's mode."""
        found: list[Any] = list(map(vars, layers))
        is_plain = (
            all(map(dict.__contains__, found, repeat("training")))
            and not any(map(dict.__contains__, found, repeat("train")))
            and not any(map(self.overrides_method, set(map(type, layers))))
        )
        return found if is_plain else None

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
        if training and any(map(_flag_of, layers)):
            return UNCHANGED_MODES
        return _Pass(self, layers, training)

    def for_update(self, layers: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Switch as for a training pass, if a layer's own method may change its weights."""
        is_needed = any(map(self.has_own_method, layers))
        return self.for_pass(layers, True) if is_needed else UNCHANGED_MODES

    def hold(self, layers: Sequence[Any]) -> "TrainingHold | None":
        """Return a lasting `for_update`, if a layer's own method may change its weights."""
        return TrainingHold(self, layers) if any(map(self.has_own_method, layers)) else None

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

    def switch_back(self, done: Sequence[tuple[Any, bool, bool]]) -> None:
        """Restore modes, from each layer, its own mode and whether it is in another."""
        if not any(has_changed for _, _, has_changed in done):
            return
        for layer, own, has_changed in done:
            is_wrong = layer.training != own  # A parent's method may have set it just now.
            if (is_wrong or (has_changed and not self.is_recursive)) and self.has_own_method(layer):
                self.call_method(layer, own)
            self.set_flag(layer, own)


class _Pass(guarded):
    """The block in which some layers are switched. Passes of several threads may share layers."""

    __slots__ = ("_attributes", "_modes", "_training", "layers", "own")

    def __init__(self, modes: ModeSwitch, layers: Sequence[Any], training: bool) -> None:
        self._modes, self.layers, self._training = modes, layers, training

    def __enter__(self) -> None:
        super().__enter__()
        self._attributes: list[dict[str, Any]] | None = None
        self.own: list[bool] = []
        try:
            with _lock:
                self._switch()
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def _switch(self) -> None:
        layers, training = self.layers, self._training
        self.own = modes = list(map(_flag_of, layers))
        if _passes:  # A layer that is switched already counts as being in the mode of that pass.
            held = _held_layers()
            self.own = [held.get(id(x), (own,))[0] for x, own in zip(layers, modes, strict=True)]
            modes = [held.get(id(x), (0, own))[1] for x, own in zip(layers, modes, strict=True)]
        _passes.append(self)
        if (not training) not in modes:
            return
        if not training and (attributes := self._modes.plain_attributes(layers)) is not None:
            self._attributes = attributes
            for each in attributes:
                each["training"] = False
        else:
            self._modes.switch(layers, training)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            with _lock:
                if self in _passes:
                    _passes.remove(self)
                    self._switch_back()
        finally:
            super().__exit__(kind, error, traceback)

    def _switch_back(self) -> None:
        """Give each layer its own mode back, unless another pass still runs it."""
        if self._attributes is not None and not _passes:
            for each, own in zip(self._attributes, self.own, strict=True):
                each["training"] = own
        elif list(map(_flag_of, self.layers)) != self.own:
            held, pairs = _held_layers(), zip(self.layers, self.own, strict=True)
            done = [(x, own, x.training != own) for x, own in pairs if id(x) not in held]
            self._modes.switch_back(done)


def _held_layers() -> dict[int, tuple[bool, bool]]:
    """Return, by id, the own mode of each layer in a pass, and the mode of its latest pass."""
    return {
        id(layer): (own, each._training)
        for each in _passes
        for layer, own in zip(each.layers, each.own, strict=True)
    }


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
