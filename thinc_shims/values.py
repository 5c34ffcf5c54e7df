"""Plain Python values as JSON, so that they come back with their types and without pickle."""

import base64
import collections
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy

from .arrays import is_float, numpy_dtype
from .errors import LoadError, ShimError
from .limits import check_nesting

TAG = "$"
MAX_DEPTH = 50

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)


def encode(value: Any, name: str, other: Callable[[Any], dict | None] = lambda _: None) -> Any:
    """Turn a plain value into JSON data. `name` stands for it in errors.

    `other` gives a tagged dict for each further kind of value that the caller can store.
    """

    def visit(item: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ShimError(f"Can't store {name}: it holds itself, or over {MAX_DEPTH} levels.")
        kind = type(item)
        if item is None or kind in (bool, int, str):
            return item
        if kind is float:
            return item if math.isfinite(item) else {TAG: "float", "value": repr(item)}
        if (tagged := other(item)) is not None:
            return tagged
        if isinstance(item, numpy.number | numpy.bool_) and item.dtype.kind in "biuf":
            return {TAG: "scalar", "dtype": item.dtype.name, "value": visit(item.item(), depth)}
        if (dtype := _as_dtype(item)) is not None:
            return {TAG: "dtype", "name": dtype.name}
        if kind is bytes:
            return {TAG: "bytes", "value": base64.b64encode(item).decode("ascii")}
        if isinstance(item, list):
            return [visit(element, depth + 1) for element in item]
        if kind in _COLLECTIONS.values():
            items = [visit(element, depth + 1) for element in item]
            return {TAG: kind.__name__, "value": items if kind is tuple else sorted(items, key=str)}
        if isinstance(item, dict):
            if TAG not in item and all(type(key) is str for key in item):
                return {key: visit(element, depth + 1) for key, element in item.items()}
            return {TAG: "dict", "value": [visit(list(pair), depth) for pair in item.items()]}
        raise ShimError(
            f"Can't store {name}: a {kind.__name__} is not plain data. Use numbers, strings, "
            "bytes, None, and lists, tuples, sets and dicts of these."
        )

    check_nesting(value, items_of, f"Can't store {name}: it")
    return visit(value, 0)


def items_of(value: Any) -> Collection[Any] | None:
    """Return all that a container of plain data holds, or None for any other value."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, _SEQUENCES) else None


def _as_dtype(item: Any) -> numpy.dtype | None:
    """Return the numeric type that a dtype, `numpy.float32` or `jax.numpy.float32` stands for."""
    if isinstance(item, type):
        is_concrete = item in numpy.sctypeDict.values()
        item = numpy.dtype(item) if is_concrete else getattr(item, "dtype", None)
    return (
        item if isinstance(item, numpy.dtype) and (item.kind in "biuc" or is_float(item)) else None
    )


def numeric_dtype(name: Any) -> numpy.dtype:
    """Return the type of number that saved data names. An item of another may take gigabytes."""
    try:
        dtype = _as_dtype(numpy_dtype(name)) if isinstance(name, str) else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise LoadError(f"The data holds a value of the type {name!r}, which is no number.")
    return dtype


def decode(data: Any, other: Callable[[dict], Any] | None = None) -> Any:
    """Undo `encode`. `other` makes the values whose tags are the caller's own."""
    if isinstance(data, list):
        return [decode(element, other) for element in data]
    if not isinstance(data, dict):
        return data
    if TAG not in data:
        return {key: decode(element, other) for key, element in data.items()}
    tag = data[TAG]
    if tag == "float":
        return float(data["value"])
    if tag == "scalar":
        return numeric_dtype(data["dtype"]).type(decode(data["value"]))
    if tag == "dtype":
        return numpy_dtype(data["name"])
    if tag == "bytes":
        return base64.b64decode(data["value"])
    if tag == "dict" or tag in _COLLECTIONS:
        return _COLLECTIONS.get(tag, dict)(decode(data["value"], other))
    if other is None:
        raise LoadError(f"The data holds a value of the unknown kind {tag!r}.")
    return other(data)
