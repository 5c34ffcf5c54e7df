"""The moments and averages in an optimizer's dicts, as addresses for the kernels.

They stay in those dicts, in the shapes that Thinc would give them, so that they can be read,
replaced or pickled, and so that fused and plain steps can alternate.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, address_of, segments
from thinc_shims.errors import ShimError

from .table import AVERAGE, Key, Tensors

State = dict[Key, Array]

# By the id of each array that has been checked: its size, device and address, and a reference that
# removes the entry with the array.
_checked: dict[int, tuple[int, devices.Device, int, Any]] = {}


class StateTable:
    """The addresses of some tensors' moments and averages, as the kernels take them."""

    def __init__(self, tensors: Tensors, sizes: Sequence[int]) -> None:
        self._tensors, self._sizes = tensors, sizes
        self._entries: list[Any] = []
        self._is_used: list[bool] = []
        self._table = numpy.zeros((len(sizes), 3), numpy.int64)

    def of(self, mom1: State | None, mom2: State | None, averages: State | None) -> numpy.ndarray:
        """Return the table, after making or moving any state that needs it. None gives zeros."""
        states = (mom1, mom2, averages)
        entries = self._look_up(states)
        is_used = [mom1 is not None, mom2 is not None, averages is not None]
        if is_used != self._is_used or not all(map(operator.is_, entries, self._entries)):
            self._is_used = []
            forms = [(size, self._tensors.device) for size in self._sizes] * sum(is_used)
            if [entry and entry[:2] for entry in entries] != forms:
                for column, state in enumerate(states):
                    if state is not None:
                        _prepare(state, self._tensors, self._sizes, flat=column != AVERAGE)
                entries = self._look_up(states)
            addresses = iter([entry[2] for entry in entries])
            for column, used in enumerate(is_used):
                self._table[:, column] = list(islice(addresses, len(self._sizes))) if used else 0
            self._entries, self._is_used = entries, is_used
        return self._table

    def _look_up(self, states: Sequence[State | None]) -> list[Any]:
        found: list[Any] = []
        for state in states:
            if state is not None:
                found += map(_checked.get, map(id, map(state.get, self._tensors.keys)))
        return found


def _prepare(state: State, tensors: Tensors, sizes: Sequence[int], flat: bool) -> None:
    """Put the state that is missing, or is not as the kernels need it, into one new buffer."""
    wanted = {}
    for key, shape, size in zip(tensors.keys, tensors.shapes, sizes, strict=True):
        array = state.get(key)
        if array is not None and array.size != size:
            raise ShimError(
                f"The optimizer holds state of size {array.size} for {key[1]!r}, which now has "
                f"shape {tuple(shape)}. Use a new optimizer after resizing a weight."
            )
        if array is None or not _is_usable(array, tensors.device):
            wanted[key] = (size, -1 if flat else tuple(shape) or 1)
    xp = numpy if tensors.device is None else devices.cupy()
    views = segments([size for size, _ in wanted.values()], xp)
    for (key, (_, form)), view in zip(wanted.items(), views, strict=True):
        if key in state:
            view[...] = devices.moved(state[key], tensors.device).ravel()
        state[key] = view.reshape(form)
    for key in tensors.keys:
        _remember(state[key])


def _is_usable(array: Array, device: devices.Device) -> bool:
    if devices.device_of(array) != device or array.dtype != FLOAT32:
        return False
    return bool(array.flags.carray if device is None else array.flags.c_contiguous)


def _remember(array: Array) -> None:
    if (key := id(array)) not in _checked:
        # The callback is C code. In Python code Ctrl-C could end it, and the next array with this
        # id would be taken for this one.
        watcher = weakref.ref(array, functools.partial(_checked.pop, key))
        _checked[key] = (array.size, devices.device_of(array), address_of(array), watcher)
