"""The base: the frozen weights that a script makes again, and that a checkpoint may leave out."""

import numpy
import xxhash

from thinc_shims.arrays import Array, on
from thinc_shims.errors import UNCHANGED, LoadError

Changed = bool | str
"""Whether a step or a restore has changed a weight.

Where a change would go unseen, as under a host, it is the digest that the weight had until then.
"""

_CHUNK = 1 << 22


def digest_of(array: Array) -> str:
    """Hash an array's type, shape and bits, without copying all of it."""
    state = xxhash.xxh3_128(f"{array.dtype.name}{list(array.shape)}".encode())
    if array.size:
        rows = array.reshape(-1) if array.flags.c_contiguous else array
        count = max(1, _CHUNK * len(rows) // array.nbytes)
        for start in range(0, len(rows), count):
            chunk = numpy.ascontiguousarray(on(numpy, rows[start : start + count]))
            state.update(chunk.reshape(-1).view(numpy.uint8).data)
    return state.hexdigest()


def check_base(path: str, value: Array | None, digest: str) -> None:
    """Refuse a value that isn't the one which was left out. None is a weight that isn't made."""
    if value is None:
        raise LoadError(
            f"Can't load {path!r}: it was frozen and left out of the file, and has no value here. "
            f"Build the model and load its base weights before you restore. {UNCHANGED}"
        )
    if digest_of(value) != digest:
        raise LoadError(
            f"Can't load {path!r}: it was frozen and left out of the file, and here has another "
            "value, type or shape than it had then. Build the model anew, and load the same base "
            f"weights before you restore. {UNCHANGED}"
        )
