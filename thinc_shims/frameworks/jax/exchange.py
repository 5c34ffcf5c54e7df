"""Handing JAX the results of a step, and finding them again in the next one."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from thinc_shims.arrays import LINE, Array, Location
from thinc_shims.backend.exchange import NewArrays
from thinc_shims.packing import Packing

from . import tensors
from .programs import make_room

_call = weakref.ref.__call__


class AdoptedArrays(NewArrays):
    """Small weights go over in one array, which JAX takes apart, and the others as they are.

    While the model has the very weights that it was given, their values need not be read again.
    """

    def __init__(self, internals: Any, handles: Sequence[Any]) -> None:
        super().__init__(internals, handles)
        self._is_committed = False
        self._flat: Array = None
        # These are weak, so that weights which the user has replaced are freed.
        self._tensors: list[weakref.ref] = []
        self._large: list[weakref.ref] = []
        self._location: Any = None
        self._next: Any = None

    def locate(self) -> Location | None:
        now = list(map(self.internals.value_of, self.handles))
        large = list(map(_call, self._large))  # JAX lets go of one that it has copied.
        is_alive = self._flat is not None and type(None) not in map(type, large)
        if is_alive and all(map(operator.is_, now, map(_call, self._tensors))):
            self._values = [self._flat, *large]
            return self._location
        self._is_committed, *others = {tensor.committed for tensor in now}
        return None if others else super().locate()

    def allocate(self, weights: Location) -> list[int]:
        self._next = Location(super().allocate(weights), weights.shapes, None)
        return self._next.addresses

    def write(self, results: Sequence[Array]) -> None:
        flat, *large = [tensors.on_cpu(array, self._is_committed) for array in results]
        make_room()
        small = _splitter(tuple(self._packing.shapes))(flat) if self._packing.packed else ()
        made = self._packing.merged(small, large)
        self.internals.set_values(self.handles, made)
        self._flat, self._large = results[0], list(map(weakref.ref, results[1:]))
        self._tensors, self._location = list(map(weakref.ref, made)), self._next


@functools.lru_cache(32)
def _splitter(shapes: tuple[tuple[int, ...], ...]) -> Callable[[jax.Array], list[jax.Array]]:
    packing = Packing(shapes, LINE)
    return jax.jit(lambda flat: packing.views(flat))
