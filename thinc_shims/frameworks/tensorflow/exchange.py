"""Reading and assigning the weights of a step in one call each, with the small ones packed."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from thinc_shims.arrays import Array, Location
from thinc_shims.backend.exchange import NewArrays
from thinc_shims.packing import Packing

from . import tensors
from ._compat import Run
from .executing import caller, has_one_device

Shapes = tuple[tuple[int, ...], ...]


def can_pack(variables: Sequence[tf.Variable]) -> bool:
    return has_one_device() and all(
        each.dtype is tf.float32 and each.shape.num_elements() for each in variables
    )


class PackedVariables(NewArrays):
    def __init__(self, internals: Any, handles: Sequence[Any]) -> None:
        super().__init__(internals, handles)
        variables = list(map(internals.variable_of, handles))
        self._resources = [each.handle for each in variables]
        self._shapes = [tuple(each.shape) for each in variables]
        self._packing, self._read, self._assign = _functions(tuple(self._shapes))

    def locate(self) -> Location | None:
        self._values = list(map(tensors.to_array, self._read(self._resources)))
        return Location(self.addresses(self._values), self._shapes, None)

    def write(self, results: Sequence[Array]) -> None:
        self._assign([*self._resources, *map(tensors.to_tensor, results)])


def packed(packing: Packing, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Return one flat tensor of the values that `packing` takes, and then the others."""
    parts = [tf.reshape(values[index], [-1]) for index in packing.packed]
    flat = tf.concat(parts, 0) if parts else tf.zeros([0])
    return [flat, *(values[index] for index in packing.others)]


@functools.lru_cache(32)
def _functions(shapes: Shapes) -> tuple[Packing, Run, Run]:
    """Trace the reading and the assigning. Both take the variables' resources first."""
    packing, count = Packing(shapes), len(shapes)

    def read(*resources: tf.Tensor) -> list[tf.Tensor]:
        values = [tf.raw_ops.ReadVariableOp(resource=x, dtype=tf.float32) for x in resources]
        return packed(packing, values)

    def assign(*arguments: tf.Tensor) -> None:
        flat, *others = arguments[count:]
        parts = tf.split(flat, packing.sizes) if packing.packed else []
        values = packing.merged(list(map(tf.reshape, parts, packing.shapes)), others)
        for resource, value in zip(arguments[:count], values, strict=True):
            tf.raw_ops.AssignVariableOp(resource=resource, value=value)

    def traced(function: Any, values: int) -> Run:
        specs = [tf.TensorSpec((), tf.resource)] * count + [tf.TensorSpec(None)] * values
        return caller(tf.function(function, autograph=False).get_concrete_function(*specs), True)

    return packing, traced(read, 0), traced(assign, 1 + len(packing.others))
