"""The saving and loading code of the Keras layers that a `tf.Module` holds."""

from collections.abc import Iterable, Iterator
from typing import Any

from thinc_shims.backend.hooks import Differences, Record, SavedState
from thinc_shims.backend.layerwise_hooks import Found, LayerwiseHooks

from .members import is_keras, members, nodes


class ModuleHooks(LayerwiseHooks):
    """A module has no such code itself, and leaves each Keras layer to that layer's backend."""

    def _inner(self) -> Iterator[tuple[str, Any]]:
        for path, item in members(self.backend.module):
            if is_keras(item, "Layer"):
                yield f"{path}.", self.backend._backend_of(item).state_hooks()

    def has_code(self) -> bool:
        return any(inner.has_code() for _, inner in self._inner())

    def save_layers(self, prefix: str) -> Record:
        found = [inner.save_layers(prefix + path) for path, inner in self._inner()]
        return {path: entry for layers in found for path, entry in layers.items()}

    def load(self, saved: SavedState) -> Differences:
        self.backend.forget_graphs()  # They have the layers' attributes built in.
        return super().load(saved)

    def load_layers(self, saved: SavedState, prefix: str, found: Found) -> None:
        for path, inner in list(self._inner()):
            inner.load_layers(saved, prefix + path, found)
        for path, handle in self.handles().items():
            found.assign(saved, prefix + path, handle)

    def layers(self) -> Iterable[Any]:
        inner = [x for _, each in self._inner() for x in (each.backend, *each.layers())]
        return [*nodes(self.backend.module), *inner]
