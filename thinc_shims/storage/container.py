"""Named tensors and JSON metadata as versioned, deterministic, checksummed HDF5."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import BinaryIO, cast

import numpy

from thinc_shims.errors import LoadError, ShimError
from thinc_shims.interrupts import interruptible

from . import hdf5, header, manifest
from .io import ViewReader, atomic_write
from .layout import Layout
from .manifest import DTYPES, Manifest, ManifestError, TensorInfo, hdf5_type

__all__ = ["Container", "TensorInfo", "dump", "dumps", "is_container", "load", "loads"]

# The longest byte string in msgpack, which is what Thinc wraps a shim's bytes in.
MAX_BYTES = 2**32 - 1

_NO_ALIASES: Mapping[str, str] = MappingProxyType({})


def dumps(
    kind: str,
    meta: dict,
    tensors: Mapping[str, numpy.ndarray],
    aliases: Mapping[str, str] = _NO_ALIASES,
    *,
    version: int = 1,
) -> bytes:
    """Serialize tensors. `aliases` maps each further name of a tensor to its name in `tensors`."""
    layout = _lay_out(kind, meta, tensors, aliases)
    if layout.size > MAX_BYTES:
        raise ShimError(
            f"Can't save the {kind} as bytes: it takes {layout.size:,} bytes, and Thinc's msgpack "
            "holds less than 4 GiB for one shim. Use shim.to_disk(path), which has no such limit."
        )
    # As the sole owner of these bytes, BytesIO fills them in place and returns them uncopied.
    stream = io.BytesIO(bytes(layout.size))
    header.write_sealed(stream, layout.size, layout.body(), version)
    return stream.getvalue()


def dump(
    path: str | os.PathLike[str],
    kind: str,
    meta: dict,
    tensors: Mapping[str, numpy.ndarray],
    aliases: Mapping[str, str] = _NO_ALIASES,
    like: Path | None = None,
    *,
    version: int = 1,
) -> None:
    """Stream what `dumps` gives to a file. A failure leaves the old file as it was.

    The file gets the permissions of the old one, or of `like`.
    """
    layout = _lay_out(kind, meta, tensors, aliases)
    with atomic_write(path, like) as stream, interruptible():
        header.write_sealed(stream, layout.size, layout.body(), version)


def is_container(head: bytes | bytearray | memoryview) -> bool:
    """Tell from the first 16 bytes or more whether data claims to be a container."""
    return bytes(head[: len(header.MAGIC)]) == header.MAGIC


def loads(data: bytes | bytearray | memoryview, kind: str | None) -> "Container":
    """Verify and open a container in memory. A `kind` of None accepts any."""
    view = memoryview(data)
    if not view.c_contiguous or not view.nbytes:
        view = memoryview(view.tobytes())
    view = view.cast("B").toreadonly()
    stream = cast(BinaryIO, ViewReader(view))
    return Container(stream, view, header.verify(stream, [view[header.SIZE :]]), kind)


@contextmanager
def load(path: str | os.PathLike[str], kind: str | None) -> Iterator["Container"]:
    """Verify and open a container file. A `kind` of None accepts any."""
    with open(path, "rb") as stream:
        version = header.verify(stream, iter(lambda: stream.read(header.CHUNK), b""))
        yield Container(stream, None, version, kind)


class Container:
    """A verified container, as `load` and `loads` give it."""

    def __init__(
        self, stream: BinaryIO, view: memoryview | None, version: int, kind: str | None
    ) -> None:
        self._stream = stream
        self._view = view
        datasets = hdf5.list_datasets(stream, allow_text=False)
        try:
            contents = self._read_manifest(datasets)
            self._offsets = _match(contents.tensors, datasets)
        except ManifestError as error:
            raise LoadError(
                f"The saved data is intact but malformed: {error}. "
                "Save the model again with thinc-shims."
            ) from error
        if kind is not None and contents.kind != kind:
            raise LoadError(
                f"Expected a saved {kind!r}, but the data holds a {contents.kind!r}. "
                "Load it with the kind of object that saved it."
            )
        self.version = version
        self.kind = contents.kind
        self.meta = contents.meta
        self.tensors = contents.tensors
        self.aliases = contents.aliases

    def read(self, name: str) -> numpy.ndarray:
        """Return a tensor or alias: a read-only view of bytes, or a new array from a file."""
        name = self.aliases.get(name, name)
        if name not in self.tensors:
            raise LoadError(f"The saved data has no tensor {name!r}. Save the model again.")
        return self._array(self._offsets[name], self.tensors[name])

    def _array(self, offset: int, info: TensorInfo) -> numpy.ndarray:
        if self._view is not None:
            raw = numpy.frombuffer(self._view[offset : offset + info.nbytes], numpy.uint8)
        else:
            raw = numpy.empty(info.nbytes, numpy.uint8)
            self._stream.seek(offset)
            if cast(io.BufferedReader, self._stream).readinto(raw.data) != info.nbytes:
                raise LoadError("The file was cut short while it was being read. Load it again.")
        return raw.view(info.dtype).reshape(info.shape)

    def _read_manifest(self, datasets: dict[str, hdf5.Stored]) -> Manifest:
        match datasets.pop(manifest.PATH, None):
            case (offset, (size,), datatype) if datatype == hdf5_type("uint8"):
                manifest.check_size(size)
                raw = self._array(offset, TensorInfo((size,), DTYPES["uint8"]))
                return manifest.decode(raw.tobytes())
        raise ManifestError(f"it has no {manifest.PATH} of bytes")


def _lay_out(
    kind: str, meta: dict, tensors: Mapping[str, numpy.ndarray], aliases: Mapping[str, str]
) -> Layout:
    arrays = {name: numpy.asarray(array) for name, array in tensors.items()}
    try:
        document = manifest.encode(kind, meta, arrays, dict(aliases))
    except ManifestError as error:
        raise ShimError(
            f"Can't save the {kind}: {error}. Change that part, or save it separately."
        ) from error
    by_path = {manifest.tensor_path(name): array for name, array in arrays.items()}
    return Layout({manifest.PATH: numpy.frombuffer(document, numpy.uint8), **by_path})


def _match(tensors: dict[str, TensorInfo], datasets: dict[str, hdf5.Stored]) -> dict[str, int]:
    """Find each tensor's offset, making sure that plain h5py would read the same tensors."""
    offsets = {}
    for name, info in tensors.items():
        stored = datasets.pop(manifest.tensor_path(name), None)
        if stored is None:
            raise ManifestError(f"tensor {name!r} is in the manifest, but has no dataset")
        if stored.shape != info.shape or stored.type != hdf5_type(info.dtype.name):
            raise ManifestError(
                f"tensor {name!r} is {info.dtype.name} {info.shape} in the manifest, "
                "but its dataset has another type or shape"
            )
        offsets[name] = stored.offset
    if datasets:
        raise ManifestError(f"the dataset {next(iter(datasets))!r} is not in the manifest")
    return offsets
