"""The element types that a container holds, and the HDF5 type of each."""

from functools import cache

import ml_dtypes
import numpy as np
from h5py import h5t

_NUMPY = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 float32 float64 complex64 complex128"
)
_NARROW = (
    "int2 int4 uint2 uint4 float4_e2m1fn float6_e2m3fn float6_e3m2fn float8_e3m4 float8_e4m3 "
    "float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)

DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(np.dtype(name).newbyteorder("<").str) for name in _NUMPY.split()},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in ["bfloat16", *_NARROW.split()]},
}


@cache
def hdf5_type(name: str) -> h5t.TypeID:
    if name == "bfloat16":
        # Described as a float, it reads as its values anywhere; h5py would make it opaque.
        datatype = h5t.IEEE_F32LE.copy()
        datatype.set_fields(15, 7, 8, 0, 7)
        datatype.set_precision(16)
        datatype.set_size(2)
        return datatype
    if name in _NARROW.split():
        # Most of these break IEEE's rules, so HDF5 would convert them to wrong values.
        return h5t.STD_U8LE
    return h5t.py_create(DTYPES[name], logical=True)
