"""Which axes of the inputs may vary, found by running the model at other sizes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import ShimError
from ...training.state import nodes
from . import nesting
from .example import Example, noise, unique
from .nesting import Flat
from .requests import Axis, Request
from .specs import Dimension, Shape

# Sets of equally long axes that are tried together. Their number grows exponentially.
MAX_SUBSETS = 64

Sizes = Mapping[Axis, int]
Shapes = list[tuple[int, ...]]


@dataclasses.dataclass
class Group:
    """Axes that vary together."""

    axes: tuple[Axis, ...]
    sizes: list[int]
    """Other than the example's, and at which the model ran."""

    name: str = ""

    def at(self, size: int) -> dict[Axis, int]:
        return dict.fromkeys(self.axes, size)


class Search:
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

    def attempt(self, arrays: list[Any]) -> Flat | None:
        """The outputs, if the model gives ones of the example's structure and ranks."""
        try:
            flat = self.example.run(arrays)[0]
        except Exception as error:
            if type(error).__name__.endswith(("MemoryError", "ExhaustedError")):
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
        """One size must be far off, since pooling hides small changes, and one may broadcast."""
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
        if self.base[group.axes[0]] == 1:  # Or it would broadcast, and hide what the others need.
            self.base |= group.at(min(group.sizes))

    def find(self, request: Request) -> None:
        for name, axes in request.dynamic:
            if (group := self.varied(axes, is_asked=True)) is None:
                raise ShimError(
                    f"The dimension {name or axes!r} can't vary: the model runs only at its size "
                    f"in X, {self.sizes[axes[0]]}. Fix it in dims, or give its name to every axis "
                    f"that varies with it.\n{self.failure}"
                )
            self.add(dataclasses.replace(group, name=name))
        settled = request.fixed | {axis for group in self.groups for axis in group.axes}
        for batch in nesting.nodes(self.example.structure, nesting.Sequences):
            for axes in (((batch.data, axis), (batch.mask, axis)) for axis in (0, 1)):
                if axes[0] not in settled and (group := self.varied(axes)):
                    self.add(group)
                settled |= set(axes)
        remaining = [axis for axis in self.sizes if axis not in settled]
        for size in dict.fromkeys(self.sizes[x] for x in sorted(remaining, key=lambda x: x[1])):
            self._among([axis for axis in remaining if self.sizes[axis] == size])
        self.groups = sorted(filter(self._is_used, self.groups), key=lambda x: min(x.axes)[::-1])
        self._name()

    def _among(self, axes: list[Axis]) -> None:
        left = set(axes)
        for subset in itertools.islice(_subsets(axes, left), MAX_SUBSETS + len(axes)):
            if (group := self.varied(subset)) is not None:
                left -= set(subset)
                for part in self._split(group):
                    self.add(part)

    def _split(self, group: Group) -> list[Group]:
        """Part the axes that were equal in the example by chance."""
        one, two = group.sizes
        for count in range(1, min(len(group.axes) // 2, 2) + 1):
            for part in itertools.combinations(group.axes, count):
                shorter = self.shapes(group.at(one) | dict.fromkeys(part, two))
                if shorter is None or self.shapes(group.at(two) | dict.fromkeys(part, one)) is None:
                    continue
                # An input that the model ignores still has the batch's rows.
                is_rows = all(axis == 0 for _, axis in group.axes)
                if is_rows and shorter in (self.shapes(group.at(one)), self.shapes(group.at(two))):
                    continue
                rest = tuple([axis for axis in group.axes if axis not in part])
                return [x for y in (part, rest) for x in self._split(Group(y, [one, two]))]
        return [group]

    def _is_used(self, group: Group) -> bool:
        """Thinc's embeddings read one column of their ids, and so take any number of columns."""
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

    def _name(self) -> None:
        ordered = list(self.groups)
        if self._is_time_first():
            ordered[:2] = ordered[1::-1]
        taken = {group.name for group in ordered}
        for group in (group for group in ordered if not group.name):
            index, axis = min(group.axes, key=lambda x: x[::-1])
            array = self.example.arrays[index]
            inner = [x for x in ordered if any(i == index and a > 0 for i, a in x.axes)]
            if group is ordered[0] and any(a == 0 for x in ordered for _, a in x.axes):
                name = "batch"
            elif axis == 0:
                name = (
                    "sequence" if group is ordered[1 % len(ordered)] and self._swapped else "rows"
                )
            elif axis == array.ndim - 1 and array.dtype.kind == "f" and self._is_width(inner, axis):
                name = "width"
            elif array.ndim == 4 and len(inner) > 1:
                name = "height" if group is inner[0] else "width"
            else:
                name = "sequence"
            group.name = unique([name], taken)[0]

    @staticmethod
    def _is_width(inner: list[Group], axis: int) -> bool:
        return len(inner) > 1 and inner[-1].axes[0][1] == axis

    _swapped = False

    def _is_time_first(self) -> bool:
        """Whether items lie along the second axis, and steps along the first, as in torch's RNNs."""
        first, second, *_ = [*self.groups, None, None]
        if first is None or second is None or self.example.training or not self.outputs.arrays:
            return False
        if (min(first.axes), min(second.axes)) != ((0, 0), (0, 1)) or first.name or second.name:
            return False
        if nesting.nodes(self.example.structure, nesting.Sequences):
            return False
        self._swapped = self._are_independent(first) is False and bool(
            self._are_independent(second)
        )
        return self._swapped

    def _are_independent(self, group: Group) -> bool | None:
        """Whether the first output's later slices along these axes ignore the first slice."""
        arrays = noise(self.inputs({}), 1)
        others = [array.copy() for array in arrays]
        for index, axis in group.axes:
            slices = others[index].swapaxes(0, axis)
            slices[0] = slices[-1]
        before, after = self.attempt(arrays), self.attempt(others)
        if before is None or after is None or before.arrays[0].shape != after.arrays[0].shape:
            return None
        changed = before.arrays[0] != after.arrays[0]
        if not changed.any():
            return None
        grown = self.shapes(group.at(group.sizes[0])) or [()]
        along = [a for a, (x, y) in enumerate(zip(changed.shape, grown[0], strict=False)) if x != y]
        return len(along) == 1 and not changed.swapaxes(0, along[0])[1:].any()

    # Results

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

    def output_shapes(self, names: list[str], other: Shapes | None) -> list[Shape]:
        """`other` are the shapes for other values of the example's shape, which may differ."""
        for group in self.groups:
            for size in group.sizes:
                self.works(group.axes, size)
        grouped = {axis for group in self.groups for axis in group.axes}
        runs = []
        for key, shapes in self.runs.items():
            sizes = dict(zip(self.sizes, key, strict=True))
            seen = {group.name: sizes[group.axes[0]] for group in self.groups}
            wanted = {axis: seen[x.name] for x in self.groups for axis in x.axes}
            wanted |= {axis: size for axis, size in self.sizes.items() if axis not in grouped}
            if shapes is not None and sizes == wanted:
                runs.append((seen, shapes))
        if other is not None:
            runs.append((runs[0][0], other))
        return [
            tuple(
                _formula([(seen, shapes[index][axis]) for seen, shapes in runs], f"{name}_{axis}")
                for axis in range(array.ndim)
            )
            for index, (name, array) in enumerate(zip(names, self.outputs.arrays, strict=True))
        ]


def _subsets(axes: list[Axis], left: set[Axis]) -> Iterator[tuple[Axis, ...]]:
    """Of those still `left`: first the axes at one position of all inputs, then small sets."""
    positions = sorted({axis for _, axis in axes})
    for position in positions:
        if subset := tuple([x for x in axes if x[1] == position and x in left]):
            yield subset
    for count in range(1, len(axes) + 1):
        for subset in itertools.combinations([x for x in axes if x in left], count):
            if left.issuperset(subset):
                yield subset


def _formula(runs: list[tuple[dict[str, int], int]], otherwise: str) -> int | str:
    """The size of an output's axis, from the input's dimensions and that size in each run."""
    first, size = runs[0]
    if all(found == size for _, found in runs):
        return size
    for count in range(1, min(len(first), 3) + 1):
        for names in itertools.combinations(first, count):
            for sign, join in (("*", math.prod), ("+", sum)):
                points = [(join(seen[name] for name in names), found) for seen, found in runs]
                x, y = next((point for point in points if point[0] != points[0][0]), points[0])
                slope = (y - size) // (x - points[0][0] or 1)
                offset = y - slope * x
                fits = all(found == slope * at + offset for at, found in points)
                if fits and (slope == 1 or (slope > 1 and sign == "*")):
                    factor = "" if slope == 1 else f"{slope}*"
                    return factor + sign.join(names) + (f"{offset:+}" if offset else "")
    return otherwise
