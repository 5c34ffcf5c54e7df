"""A check of HDF5's global heaps, which hold the strings of Keras files.

The library steps through a heap by the sizes of its entries. One flipped bit can make a step
zero, and it then loops for ever, deaf to signals.
"""

from collections.abc import Iterator
from typing import BinaryIO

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
