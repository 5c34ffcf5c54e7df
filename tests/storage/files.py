"""Containers for tests to read, edit and damage."""

import io
import json
import struct

import h5py
import ml_dtypes
import numpy as np
import xxhash

from thinc_shims.storage import container

META = {"z": [1, 2.5, None, True], "a": {"name": "é"}}
TENSORS = {
    "dense/kernel": np.arange(6, dtype="float32").reshape(2, 3),
    "half": np.array([1.5, -3], ml_dtypes.bfloat16),
    "steps": np.array(7, "int64"),
    "mask": np.array([True, False, True]),
    "empty": np.zeros((0, 4), "float16"),
}
ALIASES = {"tied": "dense/kernel"}


def sample():
    return container.dumps("shim", META, TENSORS, ALIASES)


def reseal(data, version=1):
    """Give edited data a valid header, as docs/format.md specifies it."""
    data = bytearray(data)
    data[:48] = b"\x89thinc-shims\r\n\x1a\n" + struct.pack("<QQ16x", version, len(data))
    data[32:48] = xxhash.xxh3_128_digest(data)
    return bytes(data)


def edited(edit):
    """Give the sample with a right checksum, after `edit` has changed it through h5py."""
    stream = io.BytesIO(sample())
    with h5py.File(stream, "r+") as file:
        edit(file)
    return reseal(stream.getvalue())


def with_manifest(text):
    def edit(file):
        del file["manifest"]
        file["manifest"] = np.frombuffer(text, "uint8")

    return edited(edit)


def with_manifest_value(path, value):
    with h5py.File(io.BytesIO(sample())) as file:
        document = parent = json.loads(file["manifest"][()].tobytes())
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return with_manifest(json.dumps(document).encode())


def flipped(data, bit):
    data = bytearray(data)
    data[bit // 8] ^= 1 << bit % 8
    return bytes(data)
