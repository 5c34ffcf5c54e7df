"""Handing JAX the results of a step, and finding them again in the next one."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

from thinc_shims.arrays import Array, Location
from thinc_shims.backend.exchange import NewArrays

from . import tensors

_call = weakref.ref.__call__
_is_committed = operator.attrgetter("committed")


class AdoptedArrays(NewArrays):
    """While the model has the very arrays that it was given, their place is known."""

    def __init__(self, internals: Any, handles: Sequence[Any]) -> None:
        super().__init__(internals, handles)
        self._committed: list[bool] = []
        # These are weak, so that weights which the user has replaced are freed.
        self._tensors: list[weakref.ref] = []
        self._memory: list[weakref.ref] = []
        self._location: Location | None = None
        self._next: Location | None = None

    def locate(self) -> Location | None:
        now = list(map(self.internals.value_of, self.handles))
        # JAX lets go of an array that it has copied, or that was donated.
        memory = list(map(_call, self._memory))
        is_alive = bool(memory) and type(None) not in map(type, memory)
        if is_alive and all(map(operator.is_, now, map(_call, self._tensors))):
            self._values = memory
            return self._location
        self._committed = list(map(_is_committed, now))
        return super().locate()

    def allocate(self, weights: Location) -> list[int]:
        self._next = weights._replace(addresses=super().allocate(weights))
        return self._next.addresses

    def write(self, results: Sequence[Array]) -> None:
        arrays = self._packing.merged(self._packing.views(results[0]), results[1:])
        made = tensors.on_cpu(arrays, self._committed)
        for handle, tensor in zip(self.handles, made, strict=True):
            self.internals.set_value(handle, tensor)
        self._tensors, self._memory = list(map(weakref.ref, made)), list(map(weakref.ref, arrays))
        self._location = self._next
