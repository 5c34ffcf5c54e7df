"""Nested inputs and outputs as a flat list of arrays, and a structure that says where each lies.

A structure is made of tuples, lists, dicts and `ArgsKwargs`, with plain values, `Leaf`,
`Sequences` and `Opaque` inside.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from thinc.backends import get_array_ops
from thinc.types import ArgsKwargs, Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import pytree, values
from thinc_shims.arrays import Array, module_of, on
from thinc_shims.errors import ShimError
from thinc_shims.layers.padding import Batch, Padding


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The user input, or user output, at this position."""

    index: int


@dataclasses.dataclass(frozen=True)
class Sequences:
    """A "list", "ragged" or "padded" batch, as an array (batch, steps, ...) and a boolean mask."""

    form: str
    data: int
    mask: int | None
    """The mask's position, or None in an output whose items are as long as the input's.

    The padding of such an output is unspecified.
    """


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An output that is neither an array nor a plain value."""

    type: str


class _Mask(str):
    """The type of the key that leads to a mask, which no key of the user's has."""


MASK = _Mask("mask")


class Flat(NamedTuple):
    """A nested value as its structure and its arrays."""

    structure: Any
    arrays: list[Array]
    keys: list[tuple[Any, ...]]
    """The indices, keys or fields that lead to each array."""

    masks: dict[int, Array]
    """The masks, by the position of each padded array."""


def flatten(obj: Any, is_sequences: bool = False, lengths: list[int] | None = None) -> Flat:
    """Split `obj` into its arrays and its structure.

    `is_sequences` says so of `obj` itself. `lengths` are the input's, if `obj` is an output.
    """
    arrays: list[Array] = []
    keys: list[tuple[Any, ...]] = []
    masks: dict[int, Array] = {}

    def add(array: Array, key: tuple[Any, ...]) -> int:
        arrays.append(array)
        keys.append(key)
        return len(arrays) - 1

    def visit(item: Any, key: tuple[Any, ...]) -> Any:
        if len(key) > values.MAX_DEPTH // 2:
            raise ShimError(f"The arrays are nested over {len(key) - 1} deep. Flatten them.")
        if is_xp_array(item) or isinstance(item, numpy.number | numpy.bool_):
            return Leaf(add(item if is_xp_array(item) else numpy.asarray(item), key))
        if (
            isinstance(item, Ragged | Padded)
            or (is_sequences and not key)
            or (lengths is not None and is_batch(item) and len(item) == len(lengths))
        ):
            data, mask = pad(item)
            form = type(item).__name__.lower() if isinstance(item, Ragged | Padded) else "list"
            masks[len(arrays)] = mask
            is_shared = mask.sum(axis=1).tolist() == lengths
            return Sequences(form, add(data, key), None if is_shared else add(mask, (*key, MASK)))
        items = pytree.children(item)
        if items is None:
            is_plain = item is None or type(item) in (bool, int, float, str, bytes)
            return item if is_plain else Opaque(type(item).__name__)
        labels = getattr(item, "_fields", items)
        pairs = zip(items.items(), labels, strict=True)
        return _container(item, {k: visit(x, (*key, label)) for (k, x), label in pairs})

    pytree.check(obj)
    return Flat(visit(obj, ()), arrays, keys, masks)


def _container(like: Any, items: dict[Any, Any]) -> Any:
    if isinstance(like, ArgsKwargs):
        return ArgsKwargs(tuple([items.pop(index) for index in range(len(like.args))]), items)
    if isinstance(like, tuple | list):
        return (tuple if isinstance(like, tuple) else list)(items.values())
    return items


def unflatten(structure: Any, arrays: Sequence[Array], mask: Array = None, like: Any = None) -> Any:
    """Rebuild a nested value from its structure and its arrays.

    `mask` is the input's, for an output. `like` supplies the classes of the containers.
    """
    if isinstance(structure, Leaf):
        return arrays[structure.index]
    if isinstance(structure, Sequences):
        own = mask if structure.mask is None else arrays[structure.mask]
        return _unpad(structure.form, arrays[structure.data], own)
    if isinstance(structure, Opaque):
        return like
    items = pytree.children(structure)
    if items is None:
        return structure
    others = pytree.children(like) or {}
    filled = {key: unflatten(x, arrays, mask, others.get(key)) for key, x in items.items()}
    if like is None or type(like) in (tuple, list, dict, ArgsKwargs):
        return _container(structure, filled)
    return pytree.with_children(like, filled)


def arranged(flat: Flat, structure: Any, name: str) -> list[Array]:
    """List the arrays in the order that they have in `structure`, whose dicts may have another."""
    found: dict[int, Array] = {}

    def visit(given: Any, wanted: Any, where: str) -> None:
        if isinstance(given, Leaf) and isinstance(wanted, Leaf):
            found[wanted.index] = flat.arrays[given.index]
        elif isinstance(given, Sequences) and isinstance(wanted, Sequences):
            if wanted.mask is None and given.mask is not None:
                raise ShimError(f"The items of {where} are not as long as those of the input.")
            found[wanted.data] = flat.arrays[given.data]
            if wanted.mask is not None:
                found[wanted.mask] = flat.masks[given.data]
        elif (items := _items(wanted)) is not None and items.keys() == (_items(given) or {}).keys():
            for key, item in items.items():
                visit(_items(given)[key], item, f"{where}[{key!r}]")
        elif given != wanted and not (given != given and wanted != wanted):  # Both may be NaN.
            raise ShimError(f"{where} is {_kind(given)}, but the signature has {_kind(wanted)}.")

    visit(flat.structure, structure, name)
    return [found[index] for index in range(len(found))]


def _items(structure: Any) -> Any:
    is_leaf = isinstance(structure, Leaf | Sequences | Opaque)
    return None if is_leaf else pytree.children(structure)


def _kind(structure: Any) -> str:
    if (items := _items(structure)) is not None:
        return f"a {type(structure).__name__} with items {list(items)}"
    if isinstance(structure, Opaque):
        return f"a {structure.type}"
    return {Leaf: "an array", Sequences: "sequences"}.get(type(structure), repr(structure))


def find_nodes(structure: Any, kind: type) -> list[Any]:
    if isinstance(structure, kind):
        return [structure]
    return [
        found for item in (_items(structure) or {}).values() for found in find_nodes(item, kind)
    ]


def positions(structure: Any) -> list[int]:
    """List the positions of all arrays in a structure, masks included."""
    if isinstance(structure, Sequences):
        return [index for index in (structure.data, structure.mask) if index is not None]
    if isinstance(structure, Leaf):
        return [structure.index]
    return [index for item in (_items(structure) or {}).values() for index in positions(item)]


def mask_of(structure: Any, arrays: Sequence[Array]) -> Array | None:
    """Return the mask of the first batch of sequences among the inputs."""
    return next(
        (arrays[x.mask] for x in find_nodes(structure, Sequences) if x.mask is not None), None
    )


def is_batch(obj: Any) -> bool:
    return (
        isinstance(obj, list)
        and all(is_xp_array(item) and item.ndim for item in obj)
        and len({item.shape[1:] for item in obj if len(item)}) == 1
    )


def pad(batch: Any) -> tuple[Array, Array]:
    found = Batch(batch, "X")
    if not found.items:
        raise ShimError("The batch of sequences has no items. Pass at least one.")
    padding = Padding(found)
    mask = on(padding.xp, padding.real)
    return padding.to_items(padding.pad(found.items, "X")), padding.to_items(mask)


def _unpad(form: str, data: Array, mask: Array) -> Any:
    xp = module_of(data)
    items = [row[real] for row, real in zip(data, on(xp, mask), strict=True)]
    if form == "ragged":
        return Ragged(xp.concatenate(items), xp.asarray([len(x) for x in items], "int32"))
    return get_array_ops(data).list2padded(items) if form == "padded" else items


def resized(array: Array, shape: Sequence[int]) -> Array:
    """Cut off or repeat an array's own values to fill `shape`, so that ids stay in their range."""
    xp = module_of(array)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(xp.arange(size) % array.shape[axis], axis=axis)
    return array.copy()


def resized_inputs(structure: Any, arrays: Sequence[Array], shapes: Sequence[Any]) -> list[Array]:
    result = [resized(array, shape) for array, shape in zip(arrays, shapes, strict=True)]
    for batch in find_nodes(structure, Sequences):
        old, (rows, steps) = arrays[batch.mask], shapes[batch.mask]
        if old.shape != (rows, steps):
            xp, data = module_of(old), arrays[batch.data]
            # The items get different lengths, and the first of them is full.
            mask = xp.arange(steps) < steps - xp.arange(rows)[:, None] % steps
            shape = shapes[batch.data]
            padded = resized(data[old], (rows * steps, *shape[2:])).reshape(shape)
            padded[~mask] = 0
            result[batch.data], result[batch.mask] = padded, mask
    return result
