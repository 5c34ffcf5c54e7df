"""What the ranks of a training run tell each other, besides gradients. One process is one rank."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

from thinc_shims import values

_CHUNK = 2**26


class Ranks:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank: int = 0 if group is None else group.rank
        self.size: int = 1 if group is None else group.size

    def gather(self, value: Any) -> list[Any]:
        """List each rank's value, which may hold plain data and NumPy arrays."""
        if self.group is None:
            return [value]
        messages = self.group.gather_json(values.encode(value, "a message", _encode_array))
        return values.decode(messages, _decode_array)

    @contextlib.contextmanager
    def shared_file(self, path: Path | None) -> Iterator[Path | None]:
        """Yield rank 0's file, or on another rank a copy, since it may be on another machine."""
        size = self.gather(path and path.stat().st_size)[0]
        if self.group is None or size is None:
            yield path
            return
        with tempfile.TemporaryDirectory() as folder:
            own = path or Path(folder, "checkpoint.h5")
            with own.open("wb" if self.rank else "rb") as file:
                for start in range(0, size, _CHUNK):
                    chunk: Any = numpy.empty(min(_CHUNK, size - start), "uint8")
                    if self.rank == 0:
                        file.readinto(chunk)  # type: ignore[attr-defined]
                    self.group.broadcast(chunk, 0)
                    if self.rank != 0:
                        file.write(chunk)
            yield own


def _encode_array(item: Any) -> dict | None:
    if not isinstance(item, numpy.ndarray):
        return None
    data = values.encode(item.tobytes(), "an array")
    return {values.TAG: "array", "dtype": item.dtype.str, "shape": item.shape, "data": data}


def _decode_array(item: dict) -> numpy.ndarray:
    flat = numpy.frombuffer(values.decode(item["data"]), item["dtype"])
    return flat.reshape(item["shape"]).copy()
