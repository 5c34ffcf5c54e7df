"""An HDF5 file as a stream of chunks, so that the arrays never pass through h5py.

h5py only reserves room for each dataset, in a file that keeps nothing but what was written.
The arrays then go into those holes on the way out, which is their only copy.
"""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping

import h5py
import numpy
from h5py import h5d, h5p, h5s

from thinc_shims.interrupts import guarded

from . import header
from .manifest import DTYPES, TENSOR_GROUP, hdf5_type

_PAGE = 4096


class Layout:
    """The place of every byte in an HDF5 file that holds `arrays`, by path."""

    def __init__(self, arrays: Mapping[str, numpy.ndarray]) -> None:
        self._skeleton = _SparseFile()
        self._holes: dict[int, numpy.ndarray] = {}
        settings = h5p.create(h5p.DATASET_CREATE)
        settings.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        settings.set_fill_time(h5d.FILL_TIME_NEVER)
        settings.set_obj_track_times(False)
        # Ctrl-C in one of HDF5's calls of our file would come out as another error.
        with (
            guarded(),
            h5py.File(
                self._skeleton,
                "w",
                libver="earliest",
                track_order=False,
                userblock_size=header.SIZE,
            ) as file,
        ):
            file.create_group(TENSOR_GROUP, track_order=False)
            # Widest first leaves every array aligned; HDF5's own alignment takes quadratic time.
            for path, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
                datatype, space = hdf5_type(array.dtype.name), h5s.create_simple(array.shape)
                dataset = h5d.create(file.id, path.encode(), datatype, space, dcpl=settings)
                if array.size:
                    self._holes[dataset.get_offset()] = array
        self.size = self._skeleton.size

    def body(self) -> Iterator[bytes | memoryview]:
        """Yield all that follows the header. A chunk is valid until the next one is taken."""
        position = header.SIZE
        for offset, array in sorted(self._holes.items()):
            yield self._skeleton.between(position, offset)
            yield from _chunks(array)
            position = offset + array.nbytes
        yield self._skeleton.between(position, self.size)


def _chunks(array: numpy.ndarray) -> Iterator[memoryview]:
    """Yield an array in C order and little-endian, copying only where it is neither."""
    for chunk in numpy.nditer(
        array,
        flags=["external_loop", "buffered"],
        op_dtypes=DTYPES[array.dtype.name],
        order="C",
        buffersize=header.CHUNK // array.itemsize,
    ):
        yield numpy.ascontiguousarray(chunk).view(numpy.uint8).data


class _SparseFile:
    """As much of a file as h5py needs, spending no memory on pages that are never touched."""

    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int) -> None:
        self.size = size

    def flush(self) -> None:
        pass

    def read(self, count: int) -> bytes:
        self._position += count
        return self.between(self._position - count, self._position)

    def write(self, data: bytes) -> None:
        rest = memoryview(data).cast("B")
        for span in self._spans(self._position, self._position + len(rest)):
            span[:], rest = rest[: len(span)], rest[len(span) :]
            self._position += len(span)
        self.size = max(self.size, self._position)

    def between(self, start: int, stop: int) -> bytes:
        return b"".join(self._spans(start, stop))

    def _spans(self, start: int, stop: int) -> Iterator[memoryview]:
        while start < stop:
            page, inside = divmod(start, _PAGE)
            span = memoryview(self._pages[page])[inside : inside + stop - start]
            yield span
            start += len(span)
