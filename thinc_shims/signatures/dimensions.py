"""Which axes of the inputs may vary, from the argument `dims` and from runs at other sizes."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through
from thinc_shims.tree import nodes

from . import nesting
from .example import Example
from .nesting import Flat
from .signature import check_name
from .specs import Dimension, Shape

Axis = tuple[int, int]
"""The position of an input, and an axis of it."""


class DimensionRequest(NamedTuple):
    fixed: set[Axis]
    dynamic: list[tuple[str, tuple[Axis, ...]]]
    """The dynamic dimensions with their axes. A name is empty where it is left to us."""


def read_request(dims: Any, example: Example, names: list[str]) -> DimensionRequest:
    """Turn the argument `dims` into the axes that are fixed and those that are dynamic."""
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
    for batch in nesting.find_nodes(example.structure, nesting.Sequences):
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
    return DimensionRequest(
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


# This limits the sets of equally long axes that are tried, whose number grows exponentially.
MAX_SUBSETS = 64

Sizes = Mapping[Axis, int]
Shapes = list[tuple[int, ...]]


@dataclasses.dataclass
class Group:
    """Axes that vary together."""

    axes: tuple[Axis, ...]
    sizes: list[int]
    """The sizes, other than the example's, at which the model ran."""

    name: str = ""

    def at(self, size: int) -> dict[Axis, int]:
        return dict.fromkeys(self.axes, size)


class Search:
    """The search for dynamic dimensions, with the runs that it has made."""

    def __init__(self, example: Example, outputs: Flat) -> None:
        self.example, self.outputs = example, outputs
        self.sizes = {
            (index, axis): size
            for index, array in enumerate(example.arrays)
            for axis, size in enumerate(array.shape)
        }
        self.base = dict(self.sizes)
        self.runs: dict[tuple[int, ...], Shapes | None] = {
            tuple(self.sizes.values()): [array.shape for array in outputs.arrays]
        }
        self.failure = ""
        self.groups: list[Group] = []

    def inputs(self, changes: Sizes) -> list[Any]:
        sizes, arrays = {**self.base, **changes}, self.example.arrays
        shapes = [[sizes[i, axis] for axis in range(x.ndim)] for i, x in enumerate(arrays)]
        return nesting.resized_inputs(self.example.structure, arrays, shapes)

    def attempt(self, arrays: list[Any], training: bool = True) -> Flat | None:
        """Return the outputs, if the model gives ones of the example's structure and ranks."""
        try:
            flat = self.example.run(arrays, training)[0]
        except Exception as error:
            if passes_through(error):
                raise
            self.failure = f"{type(error).__name__}: {error}"
            return None
        ranks = [[x.ndim for x in each.arrays] for each in (flat, self.outputs)]
        if flat.keys != self.outputs.keys or ranks[0] != ranks[1]:
            self.failure = "The outputs then have another structure or rank."
            return None
        return flat

    def shapes(self, changes: Sizes) -> Shapes | None:
        key = tuple({**self.base, **changes}.values())
        if key not in self.runs:
            flat = self.attempt(self.inputs(changes))
            self.runs[key] = flat and [array.shape for array in flat.arrays]
        return self.runs[key]

    def works(self, axes: tuple[Axis, ...], size: int) -> bool:
        return self.shapes(dict.fromkeys(axes, size)) is not None

    def varied(self, axes: tuple[Axis, ...], is_asked: bool = False) -> Group | None:
        """Find other sizes at which these axes work together, or return None.

        One size must be far off, since pooling hides small changes, and one may broadcast.
        """
        n = self.sizes[axes[0]]
        far = [max(2 * n, 3), n // 2]
        near = [n + 1, n - 1, 3 * n, n // 2, n // 4, 4 * n]

        def first(sizes: list[int], other: int | None = None) -> int | None:
            fresh = [x for x in sizes if x not in (n, other) and x > (0 if is_asked else 1)]
            return next((size for size in fresh if self.works(axes, size)), None)

        one = first(far + near if is_asked else far)
        two = None if one is None else first(near, one)
        if one is None or (two is None and not is_asked):
            return None
        return Group(axes, [one] if two is None else [one, two])

    def add(self, group: Group) -> None:
        self.groups.append(group)
        if self.base[group.axes[0]] == 1:  # Otherwise it would broadcast, hiding other axes.
            self.base |= group.at(min(group.sizes))

    def find(self, request: DimensionRequest) -> None:
        for name, axes in request.dynamic:
            if (group := self.varied(axes, is_asked=True)) is None:
                raise ShimError(
                    f"The dimension {name or axes!r} can't vary: the model runs only at its size "
                    f"in X, {self.sizes[axes[0]]}. Fix it in dims, or give its name to every axis "
                    f"that varies with it.\n{self.failure}"
                )
            self.add(dataclasses.replace(group, name=name))
        settled = request.fixed | {axis for group in self.groups for axis in group.axes}
        for batch in nesting.find_nodes(self.example.structure, nesting.Sequences):
            for axes in (((batch.data, axis), (batch.mask, axis)) for axis in (0, 1)):
                if axes[0] not in settled and (group := self.varied(axes)):
                    self.add(group)
                settled |= set(axes)
        remaining = [axis for axis in self.sizes if axis not in settled]
        for size in dict.fromkeys(self.sizes[x] for x in sorted(remaining, key=lambda x: x[1])):
            self._among([axis for axis in remaining if self.sizes[axis] == size])
        self.groups = sorted(filter(self._is_used, self.groups), key=lambda x: min(x.axes)[::-1])

    def _among(self, axes: list[Axis]) -> None:
        left = set(axes)
        for subset in itertools.islice(_subsets(axes, left), MAX_SUBSETS + len(axes)):
            if (group := self.varied(subset)) is not None:
                left -= set(subset)
                for part in self._split(group):
                    self.add(part)

    def _split(self, group: Group) -> list[Group]:
        """Separate the axes that were equal in the example by chance."""
        one, two = group.sizes
        for count in range(1, min(len(group.axes) // 2, 2) + 1):
            for part in itertools.combinations(group.axes, count):
                rest = tuple([axis for axis in group.axes if axis not in part])
                if self._are_masks(part) or self._are_masks(rest):
                    continue
                shorter = self.shapes(group.at(one) | dict.fromkeys(part, two))
                if shorter is None or self.shapes(group.at(two) | dict.fromkeys(part, one)) is None:
                    continue
                # An input that the model ignores still has the batch's rows.
                is_rows = all(axis == 0 for _, axis in group.axes)
                if is_rows and shorter in (self.shapes(group.at(one)), self.shapes(group.at(two))):
                    continue
                return [x for y in (part, rest) for x in self._split(Group(y, [one, two]))]
        return [group]

    def _are_masks(self, axes: tuple[Axis, ...]) -> bool:
        """Tell whether these axes all belong to inputs of only zeros and ones.

        Hugging Face's models, for one, cut or pad a mask of the wrong length.
        """
        arrays = [self.example.arrays[index] for index, _ in axes]
        return all(((array == 0) | (array == 1)).all() for array in arrays)

    def _is_used(self, group: Group) -> bool:
        """Tell whether a dimension matters to the model, and fix it again if it doesn't.

        Thinc's embeddings read one column of their ids, and so take any number of columns.
        """
        index, axis = group.axes[0]
        array = self.example.arrays[index]
        if group.name or array.dtype.kind not in "iu" or not 0 < axis == array.ndim - 1:
            return True
        if not any("column" in node.attrs for _, node in nodes(self.example.model)):
            return True
        if self.shapes(group.at(group.sizes[0])) != self.shapes({}):
            return True
        self.base |= group.at(self.sizes[index, axis])
        return False

    def dimensions(self) -> tuple[Dimension, ...]:
        found = []
        for group in self.groups:
            example = self.sizes[group.axes[0]]
            sizes = {example, *group.sizes} | ({1} if self.works(group.axes, 1) else set())
            found.append(Dimension(group.name, example, tuple(sorted(sizes))))
        return tuple(found)

    def input_shapes(self) -> list[Shape]:
        names: dict[Axis, int | str] = {**self.sizes}
        names |= {axis: group.name for group in self.groups for axis in group.axes}
        arrays = self.example.arrays
        return [tuple([names[i, axis] for axis in range(x.ndim)]) for i, x in enumerate(arrays)]


def _subsets(axes: list[Axis], left: set[Axis]) -> Iterator[tuple[Axis, ...]]:
    """Yield sets of the axes still `left`: those at one position of all inputs, then small sets."""
    positions = sorted({axis for _, axis in axes})
    for position in positions:
        if subset := tuple([x for x in axes if x[1] == position and x in left]):
            yield subset
    for count in range(1, len(axes) + 1):
        for subset in itertools.combinations([x for x in axes if x in left], count):
            if left.issuperset(subset):
                yield subset
