"""The JSON document that says what a container holds. One set of rules checks both directions."""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import quote

import numpy
from h5py import h5t

from thinc_shims.arrays import numpy_dtype

_NUMPY = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 float32 float64 complex64 complex128"
)
_LOW_PRECISION = (
    "int2 int4 uint2 uint4 float4_e2m1fn float6_e2m3fn float6_e3m2fn float8_e3m4 float8_e4m3 "
    "float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)


class _Dtypes(Mapping[str, numpy.dtype]):
    """The types that a container holds, by name. Each is looked up when it is first used."""

    _names = (*_NUMPY.split(), "bfloat16", *_LOW_PRECISION.split())

    def __getitem__(self, name: str) -> numpy.dtype:
        if name not in self._names:
            raise KeyError(name)
        return _little_endian(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@cache
def _little_endian(name: str) -> numpy.dtype:
    dtype = numpy_dtype(name)
    return numpy.dtype(dtype.newbyteorder("<").str) if name in _NUMPY.split() else dtype


DTYPES = _Dtypes()


@cache
def hdf5_type(name: str) -> h5t.TypeID:
    if name == "bfloat16":
        # Described as a float, it reads as its values anywhere; h5py would make it opaque.
        datatype = h5t.IEEE_F32LE.copy()
        datatype.set_fields(15, 7, 8, 0, 7)
        datatype.set_precision(16)
        datatype.set_size(2)
        return datatype
    if name in _LOW_PRECISION.split():
        # Most of these break IEEE's rules, so HDF5 would convert them to wrong values.
        return h5t.STD_U8LE
    return h5t.py_create(DTYPES[name], logical=True)


MAX_TENSORS = 100_000
MAX_BYTES = 64 << 20
MAX_DEPTH = 128
MAX_RANK = 32

PATH = "/manifest"
TENSOR_GROUP = "/tensors"


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: numpy.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Manifest:
    kind: str
    meta: dict[str, Any]
    tensors: dict[str, TensorInfo]
    aliases: dict[str, str]


class ManifestError(Exception):
    """The error for a broken rule of the format. The caller adds whether it saved or loaded."""


def tensor_path(name: str) -> str:
    """Return the HDF5 path of a tensor. A link can't be empty or '.', or hold '/' or NUL."""
    link = {"": "%", ".": "%2E"}.get(name) or quote(name, safe="", errors="surrogatepass")
    return f"{TENSOR_GROUP}/{link}"


def encode(
    kind: str, meta: dict, tensors: dict[str, numpy.ndarray], aliases: dict[str, str]
) -> bytes:
    check_count(len(tensors) + len(aliases))
    entries = {
        name: {"dtype": array.dtype.name, "shape": list(array.shape)}
        for name, array in tensors.items()
    }
    document = {"kind": kind, "meta": meta, "tensors": entries, "aliases": aliases}
    _parse(document)
    try:
        text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise ManifestError(f"the metadata is not plain JSON data ({error})") from error
    data = text.encode(errors="surrogatepass")
    check_size(len(data))
    return data


def decode(data: bytes) -> Manifest:
    try:
        document = json.loads(data.decode(errors="surrogatepass"))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ManifestError(f"the manifest is not JSON ({error})") from error
    return _parse(document)


def check_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise ManifestError(f"there are {count:,} tensors, and the limit is {MAX_TENSORS:,}")


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise ManifestError(f"the manifest has {nbytes:,} bytes, and the limit is {MAX_BYTES:,}")


def _parse(document: Any) -> Manifest:
    match document:
        case {
            "kind": str(kind),
            "meta": dict(meta),
            "tensors": dict(entries),
            "aliases": dict(aliases),
        }:
            check_count(len(entries) + len(aliases))
        case _:
            raise ManifestError("the manifest lacks a valid kind, meta, tensors or aliases")
    _check_nesting(document)
    for alias, target in aliases.items():
        if alias in entries:
            raise ManifestError(f"{alias!r} is both a tensor and an alias")
        if not isinstance(target, str) or target not in entries:
            raise ManifestError(f"the alias {alias!r} points to {target!r}, which is no tensor")
    tensors = {name: _parse_tensor(name, entry) for name, entry in entries.items()}
    return Manifest(kind, meta, tensors, aliases)


def _parse_tensor(name: str, entry: Any) -> TensorInfo:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape)}:
            if dtype not in DTYPES:
                raise ManifestError(f"tensor {name!r} has the unsupported type {dtype!r}")
        case _:
            raise ManifestError(f"tensor {name!r} lacks a valid dtype or shape")
    if len(shape) > MAX_RANK:
        raise ManifestError(f"tensor {name!r} has {len(shape)} axes, and the limit is {MAX_RANK}")
    # NumPy refuses even an empty array whose other axes multiply past its index type.
    if any(type(n) is not int or n < 0 for n in shape) or (
        math.prod(filter(None, shape)) * DTYPES[dtype].itemsize > sys.maxsize
    ):
        raise ManifestError(f"tensor {name!r} has the impossible shape {shape!r}")
    return TensorInfo(tuple(shape), DTYPES[dtype])


def _check_nesting(value: Any, depth: int = 1) -> None:
    if depth > MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, dict):
        for key in value:
            # `json` would turn it into a string without a word.
            if not isinstance(key, str):
                raise ManifestError(f"the key {key!r} is not a string")
        value = value.values()
    for child in value:
        if isinstance(child, (dict, list, tuple)):
            _check_nesting(child, depth + 1)


def _too_deep() -> ManifestError:
    return ManifestError(f"the manifest is nested more than {MAX_DEPTH} deep")
