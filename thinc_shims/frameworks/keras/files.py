"""Opening the files of Keras 2 and 3: `.keras`, its unzipped folder, `.h5`, and JSON."""

import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import keras
import numpy

from thinc_shims.errors import LoadError
from thinc_shims.storage.hdf5 import open_checked

from . import _compat, members
from .config import Config, label, load_context
from .file_layouts import CONFIG, METADATA, WEIGHTS, Archive, Folder, Layout
from .from_config import from_config
from .keras2_config import convert, legal_name, parse, specs_in
from .keras2_losses import without_losses
from .keras2_weights import read_weights

FilePath = str | os.PathLike[str]

_HDF5 = b"\x89HDF\r\n\x1a\n"


class _Architecture(NamedTuple):
    saved: Config
    keras2: bool

    def build(self, custom_objects: Mapping[str, Any]) -> keras.Model:
        saved = without_losses(self.saved) if self.keras2 else self.saved
        return from_config(convert(saved, self.keras2, custom_objects), custom_objects)


def load_keras(
    path: FilePath,
    *,
    custom_objects: Mapping[str, Any] | None = None,
    weights: FilePath | None = None,
) -> keras.Model:
    """Open a model that Keras 2 or 3 saved, uncompiled, running no code from the file."""
    with ExitStack() as stack, _naming(path):
        source = _opened(Path(path), stack)
        architecture = _architecture_in(source)
        if weights is None and isinstance(source, bytes):
            raise LoadError(
                "This JSON has no weights. Name their file, as in weights='model_weights.h5'."
            )
        model = architecture.build(custom_objects or {})
        if weights is None:
            _load_weights(source, architecture, model)
            return model
    with ExitStack() as stack, _naming(weights):
        _load_weights(_opened(Path(weights), stack), architecture, model)
    return model


def load_h5(data: bytes) -> keras.Model:
    """Rebuild the model in the bytes of a whole-model h5 file."""
    with load_context("the h5 data"):
        architecture = _architecture_in(source := io.BytesIO(data))
        model = architecture.build({})
        _load_weights(source, architecture, model)
        return model


def h5_weights(data: bytes, model: keras.Model) -> list[numpy.ndarray]:
    """Read the weights in a whole-model h5 file, in the order of the built `model`'s `weights`.

    Nothing in the file is constructed, and the model isn't changed. It is needed because the
    file lists each layer's trainable weights first, and doesn't say which those are.
    """
    with load_context("the h5 data"), open_checked(data) as file:
        saved, keras2 = _h5_architecture(file)
        return read_weights(file["model_weights"], saved, model, keras2)


@contextmanager
def _naming(path: FilePath) -> Iterator[None]:
    """Turn each error of the block into a `LoadError` that starts with the path."""
    try:
        with load_context("the model"):
            try:
                yield
            except zipfile.BadZipFile as error:
                raise LoadError(
                    f"The archive is truncated or damaged ({error}). Copy or save it again."
                ) from error
    except LoadError as error:
        raise LoadError(f"{path}: {error}") from error.__cause__


def _opened(path: Path, stack: ExitStack) -> Layout | BinaryIO | bytes:
    """Open an archive or a folder as its layout, HDF5 as a file, and JSON as its bytes."""
    if path.is_dir():
        return Folder(path)
    try:
        file = stack.enter_context(path.open("rb"))
    except OSError as error:
        raise LoadError(f"Can't open '{path}': {error.strerror}. Check the path.") from error
    start = file.peek(64)[:64]
    if start.startswith(b"PK"):
        return Archive(stack.enter_context(zipfile.ZipFile(file)), path.stat().st_size)
    if start.startswith(_HDF5):
        return file
    if start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{"):
        return file.read()
    if start.startswith(b"version https://git-lfs"):
        raise LoadError("The file is a Git LFS pointer. Fetch the model with: git lfs pull")
    found = f"starts with {start[:8]!r}" if start else "is empty"
    raise LoadError(f"The file {found}, so it is neither a .keras archive nor HDF5 nor JSON.")


# Architectures


def _architecture_in(source: Any) -> _Architecture:
    if isinstance(source, Archive | Folder):
        version = json.loads(source.read(METADATA))["keras_version"]
        return _checked(parse(source.read(CONFIG)), version, "")
    if not isinstance(source, bytes):
        with open_checked(source) as file:
            return _h5_architecture(file)
    saved = parse(source)
    if "class_name" not in saved or "config" not in saved:
        raise LoadError("This JSON describes no Keras model. Write it with the model's to_json.")
    # Keras 3 notes each class's module, and no version.
    version = saved.get("keras_version", "3" if "module" in saved else "1")
    return _checked(saved, version, saved.get("backend", ""))


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _h5_architecture(file: h5py.File) -> _Architecture:
    if "model_config" not in file.attrs or "model_weights" not in file:
        raise LoadError(
            "The HDF5 data doesn't hold both a Keras architecture and weights. If it came from "
            "save_weights, open the model's JSON with this file as weights=, or build the model "
            "in code and call its load_weights."
        )
    version, backend = file.attrs.get("keras_version", "1"), file.attrs.get("backend", "")
    return _checked(parse(_text(file.attrs["model_config"])), _text(version), _text(backend))


def _checked(saved: Config, version: str, backend: str) -> _Architecture:
    if version.startswith(("0", "1")):
        raise LoadError("Keras 1 wrote this model. Open it with Keras 2 and save it again.")
    for spec in specs_in(saved) if backend == "theano" else ():
        if "Conv" in spec["class_name"]:
            raise LoadError(
                f"Can't load {label(spec)}: Theano flipped its kernels. Open the model with "
                "Keras 2.2 on TensorFlow and save it again."
            )
    return _Architecture(saved, version.startswith("2"))


# Weights


def _load_weights(source: Any, architecture: _Architecture, model: keras.Model) -> None:
    if isinstance(source, bytes):
        raise LoadError("This is JSON, which holds no weights. Name an .h5 or .keras file.")
    with ExitStack() as stack:
        assets = None
        if isinstance(source, Archive | Folder):
            source, assets = io.BytesIO(source.read(WEIGHTS)), stack.enter_context(source.assets())
        file = stack.enter_context(open_checked(source))
        group = file.get("model_weights", file)
        if any(name.startswith("layer_names") for name in group.attrs):
            version = _text(group.attrs.get("keras_version", file.attrs.get("keras_version", "")))
            keras2 = version.startswith("2") if version else architecture.keras2
            model.set_weights(read_weights(group, architecture.saved, model, keras2))
            for layer in members.flatten(model):
                _compat.refresh_statistics(layer)
            return
        if not isinstance(source, io.BytesIO):  # Keras's store takes no other stream.
            source.seek(0)
            source = io.BytesIO(source.read())
        store = stack.enter_context(_compat.weights_store(source))
        with _saved_order(model, architecture.saved):
            errors = _compat.load_state(model, store, assets)
    for layer, error in errors:
        raise LoadError(f"Can't load the weights of layer '{layer.name}': {error}") from error
    for layer in members.flatten(model):
        if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
            _check_vocabulary(layer)


def _check_vocabulary(layer: Any) -> None:
    size = layer.get_config()["vocabulary_size"]
    if size and size > layer.vocabulary_size():
        raise LoadError(
            f"The vocabulary of layer '{layer.name}' is not among the weights. Save the whole "
            "model as a .keras file."
        )


@contextmanager
def _saved_order(model: keras.Model, saved: Config) -> Iterator[None]:
    """Put each graph's layers in their saved order inside the block.

    An archive finds weights by a layer's position, and versions sort some graphs differently.
    """
    graphs = [spec["config"] for spec in specs_in(saved) if spec["class_name"] == "Functional"]
    with ExitStack() as restore:
        for part in members.flatten(model):
            names = {layer.name for layer in getattr(part, "layers", ())}
            for graph in graphs if isinstance(part, keras.Function) else ():
                places = {legal_name(x["name"]): i for i, x in enumerate(graph["layers"])}
                if legal_name(graph["name"]) == part.name and names <= places.keys():
                    layers = sorted(part.layers, key=lambda x: places[x.name])
                    _compat.reorder_layers(part, layers, restore)
                    break
        yield
