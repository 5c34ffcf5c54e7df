"""What the user says about dimensions, in the argument `dims`."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import ShimError
from . import nesting
from .description import check_name
from .example import Example

Axis = tuple[int, int]
"""The position of an input, and an axis of it."""


class Request(NamedTuple):
    fixed: set[Axis]
    dynamic: list[tuple[str, tuple[Axis, ...]]]
    """The name is empty where it is left to us."""


def read_request(dims: Any, example: Example, names: list[str]) -> Request:
    shapes = [array.shape for array in example.arrays]
    if dims is None:
        dims = {}
    elif dims is False:
        dims = dict(zip(names, shapes, strict=True))
    elif not isinstance(dims, Mapping) or not all(isinstance(key, str) for key in dims):
        dims = {names[0]: dims}
    said: dict[Axis, Any] = {}
    for name, entries in dims.items():
        if name not in names:
            raise ShimError(f"dims has {name!r}, but the inputs are named {names}.")
        index = names.index(name)
        said |= {(index, axis): x for axis, x in _entries(name, entries, shapes[index]).items()}
    twins: dict[Axis, Axis] = {}
    for batch in nesting.nodes(example.structure, nesting.Sequences):
        for data, mask in (((batch.data, axis), (batch.mask, axis)) for axis in (0, 1)):
            if given := [said[axis] for axis in (data, mask) if axis in said]:
                if given[0] != given[-1]:
                    raise ShimError(f"dims has {given} for one axis of sequences and their mask.")
                said[data] = said[mask] = given[0]
                twins[mask] = data
    groups: dict[Any, list[Axis]] = {}
    for axis, entry in said.items():
        if entry is None or isinstance(entry, str):
            groups.setdefault(entry or twins.get(axis, axis), []).append(axis)
    for key, axes in groups.items():
        if len(sizes := {shapes[index][axis] for index, axis in axes}) > 1:
            raise ShimError(f"dims gives the name {key!r} to axes of sizes {sorted(sizes)} in X.")
    return Request(
        {axis for axis, entry in said.items() if isinstance(entry, numbers.Integral)},
        [(key if isinstance(key, str) else "", tuple(axes)) for key, axes in groups.items()],
    )


def _entries(name: str, entries: Any, shape: tuple[int, ...]) -> dict[int, Any]:
    if isinstance(entries, tuple | list) and len(entries) == len(shape):
        entries = dict(enumerate(entries))
    if not isinstance(entries, Mapping):
        raise ShimError(
            f"dims has {entries!r} for {name!r}, whose shape is {shape}. Give an item for each "
            'axis, or a dict such as {0: "batch"}.'
        )
    found = {}
    for axis, entry in entries.items():
        if not isinstance(axis, numbers.Integral) or not -len(shape) <= int(axis) < len(shape):
            raise ShimError(f"dims has the axis {axis!r} for {name!r}, whose shape is {shape}.")
        size = shape[int(axis)]
        if isinstance(entry, str):
            check_name(entry)
        elif entry is not None and (type(entry) is bool or not _is(entry, size)):
            raise ShimError(
                f"dims has {entry!r} for axis {axis} of {name!r}. Give a name or None to make it "
                f"dynamic, or its size in X, {size}, to fix it."
            )
        found[int(axis) % len(shape)] = entry
    return found


def _is(entry: Any, size: int) -> bool:
    return isinstance(entry, numbers.Integral) and entry == size
