"""A layer's own part in saving and loading: `save_own_variables`, `save_assets` and their inverses.

Keras's own layers are loaded by path, which keeps more: their methods merge LoRA adapters, for one.
"""

import collections
import contextlib
import functools
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy

from thinc_shims.backend import flat_hooks, hooks
from thinc_shims.backend.hooks import Differences, Record, SavedState
from thinc_shims.backend.layerwise_hooks import Found, LayerwiseHooks
from thinc_shims.errors import LoadError

from . import _compat
from .contents import own_paths, sublayer_paths

_SAVERS = ("save_own_variables", "save_assets")
_METHODS = (*_SAVERS, "load_own_variables", "load_assets")
_STOCK = ("keras.", "thinc_shims.frameworks.")

# The end of a path, after the prefix of the layer that has the variable.
_OWN_NAME = re.compile(r"[^.]+(\.\d+)*$")


class KerasHooks(LayerwiseHooks):
    """Saving and loading layer by layer, each before its sublayers, as Keras does."""

    def has_code(self) -> bool:
        return any(map(_has_code, self.backend.layers()))

    def save_layers(self, prefix: str) -> Record:
        if not self.has_code():
            return {}
        once: dict[int, Record] = {}
        found = {}
        for path, layer in _walk(self.backend.module, prefix):
            if not _has_code(layer):
                continue
            # Before a layer is built, its code may not find what it saves.
            with contextlib.suppress(*() if layer.built else (AttributeError,)):
                entry = once[id(layer)] = once.get(id(layer)) or _save(layer)
                if layer.built or any(entry.values()):
                    found[path] = entry
        return found

    def load(self, saved: SavedState) -> Differences:
        with self.backend.loading():
            return super().load(saved)

    def load_layers(self, saved: SavedState, prefix: str, found: Found) -> None:
        stores = saved.record["layers"] if saved.record else {}

        @functools.cache
        def by_layer() -> dict[str, list[str]]:
            names = collections.defaultdict(list)
            for path in saved.shapes:
                start = _OWN_NAME.sub("", path)
                names[start].append(path[len(start) :])
            return names

        for path, layer in _walk(self.backend.module, prefix):
            entry = stores.get(path)
            if _has_code(layer) and id(layer) not in found.loaded:
                entry = entry or self._assumed_entry(saved, path, layer, by_layer()[path])
                if entry is not None:
                    self._load(saved, path, layer, entry, found)
                elif layer.built and not _variables(layer):
                    found.missing.append(f"{path}<own variables>")
            elif entry is not None and id(layer) not in found.loaded:
                lost = [*entry["values"], *(entry["assets"] or ())]
                found.unused += [f"{path}<{key}>" for key in lost]
            for name, variable in _variables(layer).items():
                found.assign(saved, path + name, variable)

    def _assumed_entry(
        self, saved: SavedState, prefix: str, layer: keras.Layer, names: list[str]
    ) -> Record | None:
        """Stand in for what a layer's own code didn't save. None means that nothing was saved."""
        own = _variables(layer)
        if saved.is_plain and layer.built and own.keys() >= set(names):
            return _entry_for_arrays(saved, prefix, layer)
        has_saver = _has_code(layer, _SAVERS)
        shapes = {name: tuple(variable.shape) for name, variable in own.items()}
        fits = all(saved.shapes.get(prefix + name) == shape for name, shape in shapes.items())
        if not (layer.built or own or names):
            return None
        if saved.record is None and has_saver and fits:
            for name, variable in own.items():
                saved.assign(prefix + name, variable)
            return _save(layer)
        known = [name for name in own if prefix + name in saved.shapes]
        if not known and not names and (own or has_saver):
            return None
        # Keras stores by position. A variable that has two names is there once.
        unique = list({id(own[name]): name for name in known}.values())
        ordered = unique if set(names) <= set(known) else list(dict.fromkeys([*names, *unique]))
        paths = {str(index): name for index, name in enumerate(ordered)}
        return {"variables": [*known, *names], "paths": paths, "values": {}, "assets": None}

    def _load(
        self, saved: SavedState, prefix: str, layer: Any, entry: Record, found: Found
    ) -> None:
        handles = {prefix + name: variable for name, variable in _variables(layer).items()}
        paths = {key: prefix + name for key, name in entry["paths"].items()}
        flat_hooks.assign_left_out(self.backend, saved, handles, set(paths.values()))
        absent = {prefix + name for name in entry["variables"]}.difference(saved.shapes)
        store = {
            key: keras.ops.convert_to_numpy(handles[path]) if path in absent else saved.read(path)
            for key, path in paths.items()
        }
        store = {key: numpy.array(value) for key, value in store.items()}
        store |= {key: _stored(value) for key, value in entry["values"].items()}
        is_by_position = store.keys() == set(map(str, range(len(store))))
        if is_by_position or _has_code(layer, ("load_own_variables",)):
            layer.load_own_variables(dict(sorted(store.items())))
        else:  # Keras's own method would refuse what the layer has added.
            for path, variable in handles.items():
                found.assign(saved, path, variable)
        if entry["assets"] is not None and hasattr(layer, "load_assets"):
            _load_assets(layer, entry["assets"])
        found.used.update(prefix + name for name in entry["variables"])
        loaded = [x for name, x in _variables(layer).items() if prefix + name not in absent]
        found.loaded.update({id(x): x for x in (layer, *loaded)})

    def layers(self) -> Iterable[Any]:
        layers = self.backend.layers()
        held = [x.module for x in layers if isinstance(x, keras.layers.TorchModuleWrapper)]
        modules = [inner for module in held for inner in module.modules()]
        return [*layers, *modules, *_compat.trackers(layers)]

    def keep(self, obj: Any, is_saved: bool) -> hooks.Undo | None:
        return self.backend.keep_tensor(obj)


def _has_code(layer: keras.Layer, methods: tuple[str, ...] = _METHODS) -> bool:
    # The buffers and the hooks of a torch module are known only to its wrapper's methods.
    is_wrapper = isinstance(layer, keras.layers.TorchModuleWrapper)
    return is_wrapper or hooks.overrides(layer, methods, _STOCK)


def _walk(layer: keras.Layer, prefix: str) -> Iterator[tuple[str, keras.Layer]]:
    """Yield each layer under each of its prefixes. Its sublayers are looked up after that."""
    yield prefix, layer
    for path, each in sublayer_paths(layer):
        yield from _walk(each, f"{prefix}{path}.")


def _variables(layer: keras.Layer) -> dict[str, keras.Variable]:
    return {name: variable for name, variable, kind in own_paths(layer) if kind != "rng"}


def _save(layer: Any) -> Record:
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    variables = _variables(layer)
    names = {id(variable): name for name, variable in variables.items()}
    return {
        "variables": list(variables),
        "paths": {key: names[id(x)] for key, x in store.items() if id(x) in names},
        "values": {key: _storable(x) for key, x in store.items() if id(x) not in names},
        "assets": _save_assets(layer) if hooks.overrides(layer, ("save_assets",), _STOCK) else None,
    }


def _entry_for_arrays(saved: SavedState, prefix: str, layer: keras.Layer) -> Record:
    """Have a layer save itself, once it has those of the arrays that its code converts."""
    entry = _save(layer)
    own = _variables(layer)
    passed = {id(own[name]) for name in entry["paths"].values()}
    converted = [x for x in own if prefix + x in saved.shapes and id(own[x]) not in passed]
    for name in converted:
        saved.assign(prefix + name, own[name])
    return _save(layer) if converted else entry


def _storable(value: Any) -> Any:
    """Convert a value as Keras's store does. Text goes with its type, as tensors are numbers."""
    is_text = isinstance(value, str | bytes)
    array = numpy.array(value if is_text else keras.ops.convert_to_numpy(value))
    return [array.dtype.kind, array.tolist()] if array.dtype.kind in "SUO" else array


def _stored(value: Any) -> numpy.ndarray:
    return numpy.array(value[1], value[0]) if isinstance(value, list) else numpy.array(value)


def _save_assets(layer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _load_assets(layer: Any, assets: dict[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        for name, data in assets.items():
            if root not in (path := (root / name).resolve()).parents:
                raise LoadError(f"The data has an asset {name!r} outside its layer's folder.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        layer.load_assets(folder)
