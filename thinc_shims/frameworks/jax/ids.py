"""Finding the inputs that index a table. JAX answers an id out of range with NaN or another row."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy
from jax.extend.core import Jaxpr, Literal

from thinc_shims.arrays import Array, value_range
from thinc_shims.errors import ShimError

# A value holds an input's "same" elements, marks the "negative" ones, or has them all "shifted".
Origin = tuple[str, int] | None

# JAX counts negative ids from the end so. Any other choice between values may mend the ids.
_FROM_THE_END = ("negative", "same", "shifted")
_KEEP_ELEMENTS = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}


def table_sizes(jaxpr: Jaxpr, count: int) -> set[tuple[int, int]]:
    """Pair the position of each of the first `count` inputs with the sizes that it indexes."""
    found: set[tuple[int, int]] = set()
    _follow(jaxpr, [("same", index) for index in range(count)], found)
    return found


def check(ids: Array, size: int, name: str) -> None:
    """Refuse ids that lie outside a table of `size` rows."""
    least, most = value_range(ids) if ids.size else (0, -1)
    if least < -size or most >= size:
        raise ShimError(
            f"{name} holds ids from {least} to {most}, but indexes a table of {size} rows. "
            f"Map the ids into the range 0 to {size - 1}."
        )


def _follow(jaxpr: Jaxpr, given: Sequence[Origin], found: set[tuple[int, int]]) -> list[Origin]:
    origins = dict(zip(jaxpr.invars, given, strict=False))

    def of(variables: Sequence[Any]) -> list[Origin]:
        return [None if isinstance(each, Literal) else origins.get(each) for each in variables]

    for step in jaxpr.eqns:
        if any(inputs := of(step.invars)):
            origins.update(zip(step.outvars, _results(step, inputs, found), strict=False))
    return of(jaxpr.outvars)


def _results(step: Any, inputs: list[Origin], found: set[tuple[int, int]]) -> Iterator[Origin]:
    name, first, last = step.primitive.name, inputs[0], inputs[-1]
    if name in ("jit", "pjit"):
        yield from _follow(step.params["jaxpr"].jaxpr, inputs, found)
    elif name == "gather" and last and last[0] == "same" and _is_plain_lookup(step.params):
        (axis,) = step.params["dimension_numbers"].start_index_map
        found.add((last[1], step.invars[0].aval.shape[axis]))
    elif name in _KEEP_ELEMENTS and step.outvars[0].aval.dtype != bool:
        yield first
    elif name in ("lt", "add") and first and first[0] == "same":
        yield "negative" if name == "lt" else "shifted", first[1]
    elif name == "select_n" and first and inputs == [(role, first[1]) for role in _FROM_THE_END]:
        yield inputs[1]


def _is_plain_lookup(params: dict[str, Any]) -> bool:
    """Tell whether a gather takes single rows, and has no rule for an id out of range."""
    axes, fill = params["dimension_numbers"].start_index_map, params["fill_value"]
    return (
        len(axes) == 1
        and params["slice_sizes"][axes[0]] == 1
        and params["mode"] != jax.lax.GatherScatterMode.CLIP
        and (fill is None or bool(numpy.isnan(fill)))
    )
