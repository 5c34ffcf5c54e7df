"""The files in which Keras 3 keeps a model, in a zip archive or in a folder."""

import contextlib
import zipfile
from pathlib import Path
from typing import Any, Protocol

from thinc_shims.errors import LoadError

from . import _compat

# Keras stores its archives uncompressed, and weights hardly shrink when one is zipped again.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 64 * 2**20
# Reading JSON takes far more time and memory than its size.
MAX_JSON_EXPANSION = 20
ALWAYS_ALLOWED_JSON_BYTES = 8 * 2**20

METADATA, CONFIG, WEIGHTS = "metadata.json", "config.json", "model.weights.h5"
_ASSETS = "assets"


class Layout(Protocol):
    def read(self, name: str) -> bytes: ...

    def assets(self) -> contextlib.AbstractContextManager[Any]:
        """Open Keras's store of the vocabularies and other assets, which is None without any."""


class Archive:
    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        _check_sizes(archive, size)
        self._archive = archive

    def read(self, name: str) -> bytes:
        if name not in self._archive.namelist():
            raise LoadError(f"The archive has no '{name}', so it isn't a whole Keras model.")
        with self._archive.open(name) as member:
            # Without a size, zipfile unpacks up to 2 GiB before it looks at the declared one.
            return member.read(self._archive.getinfo(name).file_size + 1)

    def assets(self) -> contextlib.AbstractContextManager[Any]:
        if any(name.startswith(f"{_ASSETS}/") for name in self._archive.namelist()):
            return _compat.assets_store(_ASSETS, self._archive)
        return contextlib.nullcontext()


class Folder:
    def __init__(self, path: Path) -> None:
        if any((path / name).exists() for name in ("saved_model.pb", "saved_model.pbtxt")):
            raise LoadError(
                "This is a SavedModel folder, which holds TensorFlow graphs and not Keras 3 "
                "layers. Use wrap(tf.saved_model.load(path)), or open it with the Keras 2 that "
                "wrote it and save it as an .h5 file."
            )
        self._path = path

    def read(self, name: str) -> bytes:
        if not (self._path / name).is_file():
            raise LoadError(
                f"This is a folder without '{name}', so it isn't a whole Keras model. Give the "
                "path of a .keras or .h5 file, or of a folder from save(zipped=False)."
            )
        return (self._path / name).read_bytes()

    def assets(self) -> contextlib.AbstractContextManager[Any]:
        assets = self._path / _ASSETS
        return _compat.assets_store(str(assets)) if assets.is_dir() else contextlib.nullcontext()


def _check_sizes(archive: zipfile.ZipFile, size: int) -> None:
    declared = sum(member.file_size for member in archive.infolist())
    if declared > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * size):
        raise LoadError(
            f"The archive of {size:,} bytes declares {declared:,} bytes of content. If you trust "
            "it, unpack it and open the folder."
        )
    for member in archive.infolist():
        # zipfile doesn't bound what the other methods unpack in one step.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise LoadError(f"'{member.filename}' has an unusual compression. Zip it without any.")
        packed = min(member.compress_size, size)
        allowed = max(ALWAYS_ALLOWED_JSON_BYTES, MAX_JSON_EXPANSION * packed)
        if member.filename in (METADATA, CONFIG) and member.file_size > allowed:
            raise LoadError(
                f"'{member.filename}' of {packed:,} bytes declares {member.file_size:,} bytes "
                "unpacked. If you trust it, unpack the archive and open the folder."
            )
