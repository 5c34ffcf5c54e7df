"""The moments and averages in an optimizer's dicts, as addresses for the kernels.

They stay in those dicts, in the shapes that Thinc would give them, so that they can be read,
replaced or pickled, and so that fused and plain steps can alternate.
"""

import functools
import weakref
from typing import Any

import numpy

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, address_of, segments
from thinc_shims.errors import ShimError

from .table import SIZE, Key, Tensors

# By the id of each array that has been checked: its size, device and address, and a reference that
# removes the entry with the array.
_checked: dict[int, tuple[int, devices.Device, int, Any]] = {}


def addresses(state: dict[Key, Array] | None, tensors: Tensors, flat: bool) -> list[int]:
    """Return the address of one kind of state for each tensor, making or moving it if need be.

    The addresses are zeros if there is no `state`.
    """
    if state is None:
        return [0] * len(tensors.keys)
    device, found = tensors.device, []
    for key, row in zip(tensors.keys, tensors.rows, strict=True):
        entry = _checked.get(id(state.get(key)))
        if entry is None or entry[0] != row[SIZE] or entry[1] != device:
            _prepare(state, tensors, flat)
            return [_checked[id(state[key])][2] for key in tensors.keys]
        found.append(entry[2])
    return found


def _prepare(state: dict[Key, Array], tensors: Tensors, flat: bool) -> None:
    """Put the state that is missing, or is not as the kernels need it, into one new buffer."""
    wanted = {}
    for key, shape, row in zip(tensors.keys, tensors.shapes, tensors.rows, strict=True):
        array = state.get(key)
        if array is not None and array.size != row[SIZE]:
            raise ShimError(
                f"The optimizer holds state of size {array.size} for {key[1]!r}, which now has "
                f"shape {tuple(shape)}. Use a new optimizer after resizing a weight."
            )
        if array is None or not _is_usable(array, tensors.device):
            wanted[key] = (row[SIZE], -1 if flat else tuple(shape) or 1)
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
