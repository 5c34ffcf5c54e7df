"""Opening the `.keras` and `.h5` files of Keras 2 and 3."""

import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import keras
import numpy

from thinc_shims.errors import LoadError
from thinc_shims.storage.hdf5 import open_checked

from . import _compat, members
from .config import Config, label, load_context
from .from_config import from_config
from .keras2_config import convert, legal_name, parse, specs_in
from .keras2_weights import read_weights

# Keras stores its archives uncompressed, and weights hardly shrink when one is zipped again.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 64 * 2**20
# Reading JSON takes far more time and memory than its size.
MAX_JSON_EXPANSION = 20
ALWAYS_ALLOWED_JSON_BYTES = 8 * 2**20

_WEIGHTS = "model.weights.h5"


def load_keras(
    path: str | os.PathLike[str], *, custom_objects: Mapping[str, Any] | None = None
) -> keras.Model:
    """Open a model that Keras 2 or 3 saved, uncompiled, running no code from the file.

    `custom_objects` gives, by saved name, the classes and functions that aren't Keras's own
    and aren't registered with it.
    """
    path = Path(path)
    try:
        if path.is_dir():
            raise LoadError(_explain_folder(path))
        with path.open("rb") as file, load_context("the model"):
            start = file.read(8)
            file.seek(0)
            if start.startswith(b"PK"):
                return _load_archive(file, custom_objects or {})
            if start != b"\x89HDF\r\n\x1a\n":
                found = f"starts with {start!r}" if start else "is empty"
                raise LoadError(f"The file {found}, so it is neither a .keras archive nor HDF5.")
            return _load_h5(file, custom_objects or {})
    except OSError as error:
        raise LoadError(f"Can't open '{path}': {error.strerror}. Check the path.") from error
    except LoadError as error:
        raise LoadError(f"{path}: {error}") from error.__cause__


def load_h5(data: bytes) -> keras.Model:
    """Rebuild the model in the bytes of a whole-model h5 file."""
    with load_context("the h5 data"):
        return _load_h5(data, {})


def h5_weights(data: bytes, model: keras.Model) -> list[numpy.ndarray]:
    """Read the weights in a whole-model h5 file, in the order of the built `model`'s `weights`.

    Nothing in the file is constructed, and the model isn't changed. It is needed because the
    file lists each layer's trainable weights first, and doesn't say which those are.
    """
    with load_context("the h5 data"), open_checked(data) as file:
        saved, keras2 = _architecture(file)
        return read_weights(file["model_weights"], saved, model, keras2)


def _explain_folder(path: Path) -> str:
    if any((path / name).exists() for name in ("saved_model.pb", "saved_model.pbtxt")):
        return (
            "This is a SavedModel folder, which holds TensorFlow graphs and not Keras 3 layers. "
            "Open it with the Keras 2 that wrote it, and save it as an .h5 file."
        )
    return "This is a folder. Give the path of a .keras or .h5 file."


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _architecture(file: h5py.File) -> tuple[Config, bool]:
    """Return the saved config, and whether Keras 2 wrote it."""
    if "model_config" not in file.attrs or "model_weights" not in file:
        raise LoadError(
            "The HDF5 data doesn't hold both a Keras architecture and weights. If it came from "
            "save_weights, build the model in code and call its load_weights."
        )
    version = _text(file.attrs.get("keras_version", "1"))
    if version.startswith(("0", "1")):
        raise LoadError("Keras 1 wrote this model. Open it with Keras 2 and save it again.")
    saved = parse(_text(file.attrs["model_config"]))
    if _text(file.attrs.get("backend", "")) == "theano":
        for spec in specs_in(saved):
            if "Conv" in spec["class_name"]:
                raise LoadError(
                    f"Can't load {label(spec)}: Theano flipped its kernels. Open the model with "
                    "Keras 2.2 on TensorFlow and save it again."
                )
    return saved, version.startswith("2")


def _load_h5(source: bytes | BinaryIO, custom_objects: Mapping[str, Any]) -> keras.Model:
    with open_checked(source) as file:
        saved, keras2 = _architecture(file)
        model = from_config(convert(saved, keras2, custom_objects), custom_objects)
        values = read_weights(file["model_weights"], saved, model, keras2)
    model.set_weights(values)
    for layer in members.flatten(model):
        _compat.refresh_statistics(layer)
    return model


def _load_archive(file: BinaryIO, custom_objects: Mapping[str, Any]) -> keras.Model:
    try:
        with zipfile.ZipFile(file) as archive:
            _check_archive(archive, os.fstat(file.fileno()).st_size)
            return _read_archive(archive, custom_objects)
    except zipfile.BadZipFile as error:
        raise LoadError(
            f"The archive is truncated or damaged ({error}). Copy or save it again."
        ) from error


def _check_archive(archive: zipfile.ZipFile, size: int) -> None:
    declared = sum(member.file_size for member in archive.infolist())
    if declared > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * size):
        raise LoadError(
            f"The archive of {size:,} bytes declares {declared:,} bytes of content. If you trust "
            "it, unpack it and zip it again without compression."
        )
    for member in archive.infolist():
        # zipfile doesn't bound what the other methods unpack in one step.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise LoadError(f"'{member.filename}' has an unusual compression. Zip it without any.")
        packed = min(member.compress_size, size)
        allowed = max(ALWAYS_ALLOWED_JSON_BYTES, MAX_JSON_EXPANSION * packed)
        if member.filename in ("metadata.json", "config.json") and member.file_size > allowed:
            raise LoadError(
                f"'{member.filename}' of {packed:,} bytes declares {member.file_size:,} bytes "
                "unpacked. If you trust it, unpack the archive and zip it without compression."
            )
    for name in ("metadata.json", "config.json", _WEIGHTS):
        if name not in archive.namelist():
            raise LoadError(f"The archive has no '{name}', so it isn't a whole Keras model.")


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        # Without a size, zipfile unpacks up to 2 GiB before it looks at the declared one.
        return member.read(archive.getinfo(name).file_size + 1)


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


def _read_archive(archive: zipfile.ZipFile, custom_objects: Mapping[str, Any]) -> keras.Model:
    keras2 = json.loads(_member(archive, "metadata.json"))["keras_version"].startswith("2")
    weights = _member(archive, _WEIGHTS)
    with open_checked(weights), ExitStack() as stores:
        saved = parse(_member(archive, "config.json"))
        model = from_config(convert(saved, keras2, custom_objects), custom_objects)
        store = stores.enter_context(_compat.weights_store(io.BytesIO(weights)))
        assets = None
        if any(name.startswith("assets/") for name in archive.namelist()):
            assets = stores.enter_context(_compat.assets_store(archive))
        with _saved_order(model, saved):
            errors = _compat.load_state(model, store, assets)
    for layer, error in errors:
        raise LoadError(f"Can't load the weights of layer '{layer.name}': {error}") from error
    return model
