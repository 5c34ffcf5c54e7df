"""Names for the dynamic dimensions of the inputs, and formulas for those of the outputs."""

import itertools
import math

from thinc_shims.arrays import is_float

from . import nesting
from .dimensions import Group, Search, Shapes
from .example import noise, unique
from .specs import Shape

# This is longer than usual models' strides, under which a short example always gives length 1.
_LONG = 67


def name_dimensions(search: Search) -> None:
    groups = search.groups
    if _is_time_first(search):
        groups[0].name, groups[1].name = "sequence", "batch"
    taken = {group.name for group in groups}
    for group in groups:
        if not group.name:
            group.name = unique([_usual_name(search, group)], taken)[0]


def _usual_name(search: Search, group: Group) -> str:
    index, axis = min(group.axes, key=lambda x: x[::-1])
    array = search.example.arrays[index]
    inner = sorted({a for x in search.groups for i, a in x.axes if i == index and a > 0})
    if axis == 0:
        return "batch"
    if array.ndim == 4 and len(inner) == 2:
        return "height" if axis == inner[0] else "width"
    if axis == array.ndim - 1 and is_float(array.dtype) and len(inner) > 1:
        return "width"
    return "sequence"


def _is_time_first(search: Search) -> bool:
    """Tell whether steps lie along the first axis and items along the second, as in torch RNNs."""
    groups = search.groups
    if [min(group.axes) for group in groups[:2]] != [(0, 0), (0, 1)]:
        return False
    if nesting.find_nodes(search.example.structure, nesting.Sequences) or any(
        x.name for x in groups
    ):
        return False
    return _are_independent(search, groups[0]) is False and bool(
        _are_independent(search, groups[1])
    )


def _are_independent(search: Search, group: Group) -> bool | None:
    """Tell whether new values in the first slice of these axes change only its own output."""
    arrays = noise(search.inputs({}), 1)
    others = [array.copy() for array in arrays]
    for index, axis in group.axes:
        slices = others[index].swapaxes(0, axis)
        slices[0] = slices[-1]
    before, after = (search.attempt(each, training=False) for each in (arrays, others))
    if not (before and after and before.arrays) or before.arrays[0].shape != after.arrays[0].shape:
        return None
    changed = before.arrays[0] != after.arrays[0]
    if not changed.any():
        return None
    grown = (search.shapes(group.at(max(group.sizes))) or [changed.shape])[0]
    along = [axis for axis, size in enumerate(grown) if size != changed.shape[axis]]
    return len(along) == 1 and not changed.swapaxes(0, along[0])[1:].any()


def output_shapes(search: Search, names: list[str], other: Shapes | None) -> list[Shape]:
    """Return the shape of each output, with a formula or a name for each size that varies.

    `other` are the shapes for other values of the example's shape, which may differ.
    """
    for group in search.groups:
        is_short = group.name != "batch" and max(group.sizes) < _LONG
        for size in group.sizes + [_LONG] * is_short:
            search.works(group.axes, size)
    runs = []
    for key, shapes in search.runs.items():
        sizes = dict(zip(search.sizes, key, strict=True))
        seen = {group.name: sizes[group.axes[0]] for group in search.groups}
        allowed = search.sizes | {axis: seen[x.name] for x in search.groups for axis in x.axes}
        if shapes is not None and sizes == allowed:
            runs.append((seen, shapes))
    if other is not None:
        runs.append((runs[0][0], other))
    return [
        tuple(
            _formula([(seen, shapes[index][axis]) for seen, shapes in runs], f"{name}_dim{axis}")
            for axis in range(array.ndim)
        )
        for index, (name, array) in enumerate(zip(names, search.outputs.arrays, strict=True))
    ]


def _formula(runs: list[tuple[dict[str, int], int]], otherwise: str) -> int | str:
    """Express the size of an output axis, from the input dimensions and its size in each run."""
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
