"""The container's first 512 bytes: magic, version, size and checksum."""

import io
import struct
from collections.abc import Iterable
from typing import BinaryIO

import xxhash

from thinc_shims.errors import LoadError, check_version

MAGIC = b"\x89thinc-shims\r\n\x1a\n"
VERSION = 2  # The newest. Data gets the oldest version whose readers take all of it.
SIZE = 512
# A chunk is small enough to be still in the cache when it is hashed after being copied.
CHUNK = 1 << 18

_FIELDS = struct.Struct("<16sQQ16s")
_DIGEST = slice(32, 48)
_REMEDY = "Get an intact copy, or save the model again."


class DamageError(LoadError):
    """The error for data that is no whole container."""


class ChecksumError(DamageError):
    """The error for a container whose bytes are not the ones that were written."""


def write_sealed(
    stream: BinaryIO, size: int, body: Iterable[bytes | memoryview], version: int = 1
) -> None:
    """Write a header and the body that follows it, `size` bytes in all."""
    block = _FIELDS.pack(MAGIC, version, size, b"").ljust(SIZE, b"\0")
    checksum = xxhash.xxh3_128(block)
    stream.write(block)
    for chunk in body:
        stream.write(chunk)
        checksum.update(chunk)
    stream.seek(_DIGEST.start)
    stream.write(checksum.digest())


def verify(stream: BinaryIO, body: Iterable[bytes | memoryview]) -> int:
    """Check the stream's header against the chunks after it, and return the format version."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    block = bytearray(stream.read(SIZE))
    if not block.startswith(MAGIC):
        raise DamageError(
            f"The data starts with {bytes(block[: len(MAGIC)])!r}, so thinc-shims didn't write it, "
            "or its start is damaged. Check that this is the right file."
        )
    if size < SIZE:
        raise ChecksumError(f"The saved data is cut short, at {size} bytes. {_REMEDY}")
    _, version, written, digest = _FIELDS.unpack_from(block)
    if size != written:
        raise ChecksumError(
            f"The saved data is damaged: it has {size:,} bytes, "
            f"but its header says {written:,}. {_REMEDY}"
        )
    block[_DIGEST] = bytes(len(digest))
    checksum = xxhash.xxh3_128(block)
    for chunk in body:
        checksum.update(chunk)
    if checksum.digest() != digest:
        raise ChecksumError(f"The saved data is damaged: its checksum doesn't match. {_REMEDY}")
    check_version("The data", version, VERSION)
    if version < 1:
        raise LoadError(f"The saved data claims format version 0, which never existed. {_REMEDY}")
    return version
