"""Arrays into a framework, and descriptions of what went in."""

from typing import Any

import numpy
from thinc.types import ArgsKwargs
from thinc.util import is_xp_array

from .. import structures, values
from ..arrays import FLOAT32, Array, aligned_copy, check_integers, in_native_order, is_float
from ..errors import LoadError, ShimError
from .backend import Backend

# A file must not be able to ask for terabytes of example input.
MAX_EXAMPLE_SIZE = 2**28


def tensor_of(backend: Backend, array: Array, dtype: numpy.dtype | None, lend: bool) -> Any:
    """With `lend`, the tensor goes straight to a pass, and needs no copy if that makes its own."""
    is_lent = lend and backend._copies and type(array) is numpy.ndarray and array.flags.carray
    if is_lent and array.dtype is dtype and array.size:
        return backend.to_tensor(array)
    return backend.to_tensor(aligned_copy(array, dtype))


def input_tensor(backend: Backend, array: Array, name: str, lend: bool = False) -> Any:
    if array.dtype.kind not in "biuc" and not is_float(array.dtype):
        raise ShimError(
            f"{name} has dtype {array.dtype}, but a model takes floats, integers or booleans. "
            "Convert it to one of these first."
        )
    if isinstance(array, numpy.ma.MaskedArray):
        raise ShimError(f"{name} is a masked array. Pass its data and its mask as two inputs.")
    dtype = backend.input_dtype(in_native_order(array.dtype))
    check_integers(array, dtype, name)
    return tensor_of(backend, array, dtype, lend)


def input_tensors(backend: Backend, arrays: Any, is_train: bool = False, lend: bool = False) -> Any:
    if type(arrays) is numpy.ndarray:
        tensor = input_tensor(backend, arrays, "X", lend)
        return backend.watch(tensor) if is_train else tensor
    tensors = [
        input_tensor(backend, leaf, name, lend)
        for name, leaf in structures.named_leaves(arrays, "X")
        if is_xp_array(leaf)
    ]
    return structures.replace(
        arrays, is_xp_array, map(backend.watch, tensors) if is_train else tensors
    )


def full(backend: Backend, shape: Any, value: int, dtype: numpy.dtype = FLOAT32) -> Any:
    return backend.to_tensor(aligned_copy(numpy.full(tuple(shape), value, dtype)))


def describe(backend: Backend, obj: Any) -> str:
    """The tensors in `obj`, for a message."""
    arrays = map(backend.to_array, structures.leaves(obj, backend.is_tensor))
    return ", ".join(f"{array.dtype} {array.shape}" for array in arrays) or "no tensors"


def input_spec(backend: Backend, inputs: ArgsKwargs) -> Any:
    """The types and shapes of the inputs as JSON data. None if they hold other objects."""

    def of_tensor(value: Any) -> dict | None:
        if not backend.is_tensor(value) and not is_xp_array(value):
            return None
        array = value if is_xp_array(value) else backend.to_array(value)
        shape = [size or 1 for size in array.shape]
        return {values.TAG: "tensor", "dtype": array.dtype.name, "shape": shape}

    try:
        return values.encode({"args": inputs.args, "kwargs": inputs.kwargs}, "X", of_tensor)
    except ShimError:
        return None


def example_inputs(backend: Backend, spec: Any) -> ArgsKwargs:
    budget = MAX_EXAMPLE_SIZE

    def tensor(item: dict) -> Any:
        nonlocal budget
        array = numpy.broadcast_to(numpy.zeros((), item["dtype"]), item["shape"])
        budget -= array.size
        if budget < 0:
            raise LoadError(
                f"The saved example input has over {MAX_EXAMPLE_SIZE} values. Build the model "
                "with initialize(X) before loading."
            )
        return input_tensor(backend, array, "The saved example input")

    return ArgsKwargs(**values.decode(spec, tensor))
