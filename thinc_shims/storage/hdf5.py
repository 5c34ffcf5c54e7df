"""The guard that every HDF5 input passes before anything reads from it."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import h5py
import numpy
from h5py import h5d, h5g, h5l, h5o, h5s, h5t

from thinc_shims.errors import LoadError
from thinc_shims.interrupts import guarded

MAX_OBJECTS = 200_000
MAX_DEPTH = 64

# h5py maps the library's failures to all of these, and a bad address overflows `seek`.
_PARSER_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
_REMEDY = "Save the model again from its source, or get an intact copy of the file."


class Stored(NamedTuple):
    """A dataset that lies whole inside its file."""

    offset: int
    shape: tuple[int, ...] | None
    type: h5t.TypeID


@contextmanager
def open_checked(source: bytes | BinaryIO) -> Iterator[h5py.File]:
    """Open HDF5 data for reading, or raise `LoadError` if it is unsafe to read."""
    stream = io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else source
    with guarded(), _open(stream) as file:
        _check(file, stream, allow_text=True)
        yield file


def list_datasets(stream: BinaryIO, *, allow_text: bool) -> dict[str, Stored]:
    """Check HDF5 data and say where each dataset lies. Allowing text costs a pass over it."""
    with guarded(), _open(stream) as file:
        return _check(file, stream, allow_text=allow_text)


def _open(stream: BinaryIO) -> h5py.File:
    with _parsing():
        return h5py.File(stream, "r")


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except _PARSER_ERRORS as error:
        raise LoadError(
            f"The data is not HDF5, or is damaged: {str(error)!r}. {_REMEDY}"
        ) from error


def _refusal(path: str, problem: str) -> LoadError:
    return LoadError(f"Can't read {path!r} in the HDF5 data: {problem}. {_REMEDY}")


def _check(file: h5py.File, stream: BinaryIO, *, allow_text: bool) -> dict[str, Stored]:
    size = stream.seek(0, io.SEEK_END)
    datasets = {}
    declared = 0
    with _parsing():
        _, length_size = file.id.get_create_plist().get_sizes()
        if allow_text and not heaps_are_sound(stream, size, length_size):
            raise LoadError(f"The table of strings in the HDF5 data is damaged. {_REMEDY}")
        for path, item in _walk(file):
            if not isinstance(item, h5d.DatasetID):
                continue
            stored, nbytes = _locate(path, item, size, allow_text)
            if _is_text(stored.type):
                nbytes += _text_size(file, stream, stored.offset, nbytes)
            declared += nbytes
            if declared > size:
                raise _refusal(
                    path, f"the datasets declare {declared:,} bytes, but the file has {size:,}"
                )
            datasets[path] = stored
    return datasets


def _walk(file: h5py.File) -> Iterator[tuple[str, h5g.GroupID | h5d.DatasetID | h5t.TypeID]]:
    """Yield every linked object. HDF5's own visitor skips soft links and recurses in C."""
    root = h5g.open(file.id, b"/")
    yield "/", root
    seen = {h5o.get_info(root).addr}
    pending = [("", root, 1)]
    count = 0
    while pending:
        prefix, group, depth = pending.pop()
        count += group.get_num_objs()
        if count > MAX_OBJECTS:
            raise _refusal(prefix or "/", f"the file has more than {MAX_OBJECTS:,} objects")
        for name, link_type, address in _links(group):
            path = f"{prefix}/{name.decode(errors='backslashreplace')}"
            if link_type != h5l.TYPE_HARD:
                raise _refusal(path, "it is a soft or external link, which can lead anywhere")
            if b"/" in name:
                # Opening it would follow links that have not been checked yet.
                raise _refusal(path, "its name is a path")
            item = h5o.open(group, name)
            if isinstance(item, h5g.GroupID):
                if address in seen:
                    raise _refusal(path, "the group is linked twice, as in a cycle")
                if depth > MAX_DEPTH:
                    raise _refusal(path, f"groups are nested more than {MAX_DEPTH} deep")
                seen.add(address)
                pending.append((path, item, depth + 1))
            yield path, item


def _links(group: h5g.GroupID) -> list[tuple[bytes, int, int]]:
    links: list[tuple[bytes, int, int]] = []
    group.links.iterate(lambda name, info: links.append((name, info.type, info.u)), info=True)
    return links


def _locate(
    path: str, dataset: h5d.DatasetID, file_size: int, allow_text: bool
) -> tuple[Stored, int]:
    # The type comes before the settings, whose fill value may lie in an unchecked heap.
    datatype = dataset.get_type()
    if not (_is_flat(datatype) or (allow_text and _is_text(datatype))):
        raise _refusal(path, "it holds references or sequences, where numbers belong")
    # The layout comes before the shape: a virtual dataset opens its sources to work that out.
    settings = dataset.get_create_plist()
    if settings.get_external_count():
        raise _refusal(path, "its data is stored in another file")
    if settings.get_layout() == h5d.VIRTUAL:
        raise _refusal(path, "it is a virtual dataset, whose data lies elsewhere")
    if settings.get_layout() != h5d.CONTIGUOUS or settings.get_nfilters():
        raise _refusal(path, "it is chunked, compact or compressed, not stored as one plain block")
    if datatype.committed():
        # A named type would be closed along with the file.
        datatype = datatype.copy()
    space = dataset.get_space()
    if space.get_simple_extent_type() == h5s.NULL:
        return Stored(0, None, datatype), 0
    shape = space.get_simple_extent_dims()
    declared = math.prod(shape) * datatype.get_size()
    if not declared:
        return Stored(0, shape, datatype), 0
    held = dataset.get_storage_size()
    if held < declared:
        raise _refusal(path, f"it declares {declared:,} bytes, but holds {held:,}")
    offset = dataset.get_offset()
    if offset is None or offset + held > file_size:
        raise _refusal(path, "its data lies past the end of the file")
    return Stored(offset, shape, datatype), held


def _is_flat(datatype: h5t.TypeID) -> bool:
    return not datatype.dtype.hasobject


def _is_text(datatype: h5t.TypeID) -> bool:
    return isinstance(datatype, h5t.TypeStringID) and datatype.is_variable_str()


def _text_size(file: h5py.File, stream: BinaryIO, offset: int, nbytes: int) -> int:
    """Add up the lengths that strings declare; any number of them can share one heap entry."""
    address_size, _ = file.id.get_create_plist().get_sizes()
    entry = numpy.dtype([("length", "<u4"), ("heap", f"V{address_size}"), ("index", "<u4")])
    stream.seek(offset)
    return int(numpy.frombuffer(stream.read(nbytes), entry)["length"].sum(dtype=numpy.uint64))


_SIGNATURE = b"GCOL\x01"
_HEADER = 16
_SMALLEST = 4096
_CHUNK = 1 << 20


def heaps_are_sound(stream: BinaryIO, file_size: int, length_size: int) -> bool:
    """Check everything in the file that the library would accept as the start of a heap."""

    def header_at(offset: int) -> tuple[int, int]:
        stream.seek(offset)
        raw = stream.read(_HEADER)
        return int.from_bytes(raw[:2], "little"), int.from_bytes(raw[8:][:length_size], "little")

    end = 0
    for start in _find_signatures(stream, file_size):
        _, size = header_at(start)
        if not _SMALLEST <= size <= file_size - start:
            continue
        if start < end:
            return False
        position, end = start + _HEADER, start + size
        while position + _HEADER <= end:
            index, size = header_at(position)
            # Entry 0 is the free space, whose size includes its header.
            step = _HEADER + (size + 7) // 8 * 8 if index else size
            if not _HEADER <= step <= end - position:
                return False
            position += step
    return True


def _find_signatures(stream: BinaryIO, file_size: int) -> Iterator[int]:
    for offset in range(0, file_size, _CHUNK):
        stream.seek(offset)
        chunk = stream.read(_CHUNK + len(_SIGNATURE) - 1)
        found = -1
        while (found := chunk.find(_SIGNATURE, found + 1)) >= 0:
            yield offset + found
