"""Arrays of strings. Inside the package they are NumPy arrays of objects, each `str` or `bytes`."""

from collections.abc import Sequence
from typing import Any

import numpy

from . import pytree
from .arrays import Array, numpy_dtype
from .errors import ShimError

STRING = numpy.dtype(object)

# Signatures and saved example inputs call the type so, as TensorFlow and ONNX do.
_NAME = "string"

DeclaredShape = Sequence[int | None] | None
"""The shape of a model's input, or None if even its rank is open."""


def dtype_name(dtype: numpy.dtype) -> str:
    return _NAME if dtype == STRING else dtype.name


def dtype_named(name: Any) -> numpy.dtype:
    """Undo `dtype_name`."""
    return STRING if name == _NAME else numpy_dtype(name)


def filled(shape: Sequence[int], number: int, dtype: numpy.dtype) -> numpy.ndarray:
    """Fill an array with a number, which for strings is spelled out."""
    return numpy.full(tuple(shape), str(number) if dtype == STRING else number, dtype)


def holds_strings(array: Array) -> bool:
    if array.dtype != STRING:
        return array.dtype.kind in "SUT"
    return not array.size or any(isinstance(item, str | bytes) for item in array.flat)


def checked_strings(array: numpy.ndarray, name: str) -> numpy.ndarray:
    """Copy an array of strings of any of NumPy's kinds, and refuse one that has anything else."""
    result = array.astype(STRING, order="C")
    for position, item in enumerate(result.flat):
        if not isinstance(item, str | bytes):
            index = ", ".join(map(str, numpy.unravel_index(position, array.shape)))
            raise ShimError(
                f"{name} holds strings, but {name}[{index}] is {item!r:.40}. Give each column an "
                'array of its own, and write a missing value as "".'
            )
    return result


def decoded(array: numpy.ndarray) -> numpy.ndarray:
    """Return an array of strings with `str` in place of any UTF-8 `bytes`."""
    items = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    return numpy.array(items, STRING).reshape(array.shape)


def with_string_batches(X: Any, declared: Sequence[DeclaredShape]) -> Any:
    """Make an array of each list of strings in `X`, for a model with these string inputs."""
    if not declared:
        return X
    is_column = all(shape is not None and tuple(shape[1:]) == (1,) for shape in declared)

    def visit(obj: Any) -> Any:
        if _is_batch(obj):
            array = numpy.array(obj, STRING)
            return array[:, None] if is_column and array.ndim == 1 else array
        items = pytree.children(obj)
        if items is None or not any(pytree.children(x) is not None for x in items.values()):
            return obj
        return pytree.with_children(obj, {key: visit(item) for key, item in items.items()})

    pytree.check(X, "X")
    return visit(X)


def _is_batch(obj: Any) -> bool:
    """Tell whether `obj` is a list of strings, or of equally long lists of them."""
    if not isinstance(obj, list):
        return False
    if all(isinstance(row, list) for row in obj) and len(set(map(len, obj))) == 1:
        obj = [item for row in obj for item in row]
    # With one string among them it is a batch, in which a missing value is then pointed out.
    is_plain = all(item is None or isinstance(item, str | bytes | float) for item in obj)
    return not obj or (is_plain and any(isinstance(item, str | bytes) for item in obj))
