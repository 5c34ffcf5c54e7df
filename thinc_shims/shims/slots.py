"""What training knows about one variable, whichever shims it appears in."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

from ..arrays import FLOAT32, Array, aligned_copy, module_of
from ..devices import device_of, moved
from ..optimizers.step import Key
from .backend import Backend


class Slot:
    """One variable's optimizer key and gradient. Shims that share a variable share its slot."""

    __slots__ = ("__weakref__", "gradient", "handle", "host", "key", "master", "segment")

    def __init__(self, handle: Any, key: Key) -> None:
        self.handle = handle
        self.key = key
        self.host: Any = None  # The `hosts.ownership.Ownership` that lends it its value.
        self.gradient: Array | None = None
        self.segment: Array | None = None  # Its part of a flat gradient buffer.
        self.master: Array | None = None  # Float32 weights, for a variable of a narrower type.

    def float32(self, value: Array) -> Array:
        """A copy of the value, with the small updates that its own type rounded away."""
        master = self.master
        if master is None or master.shape != value.shape:
            return aligned_copy(value, FLOAT32)
        master = moved(master, device_of(value))
        is_same = master.astype(value.dtype) == value
        return aligned_copy(module_of(value).where(is_same, master, value.astype(FLOAT32)))


# By id(handle), which can't be reused while the slot holds the handle.
SLOTS: WeakValueDictionary[int, Slot] = WeakValueDictionary()


class Tape:
    """A forward pass whose backprop may still come, and the weights that it ran with."""

    _open: ClassVar[WeakSet["Tape"]] = WeakSet()
    _lock = threading.Lock()

    def __init__(self, slots: dict[Slot, str]) -> None:
        self.slots = slots
        self.replaced: dict[Slot, Array] = {}
        with self._lock:
            self._open.add(self)

    def close(self) -> None:
        with self._lock:
            self._open.discard(self)
        self.replaced.clear()

    @classmethod
    def reading(cls, slot: Slot) -> list["Tape"]:
        if not cls._open:
            return []
        with cls._lock:
            return [tape for tape in cls._open if slot in tape.slots]

    @classmethod
    def reading_any(cls, slots: dict[Slot, str]) -> bool:
        if not cls._open:
            return False
        with cls._lock:
            return any(not tape.slots.keys().isdisjoint(slots) for tape in cls._open)

    @contextlib.contextmanager
    def rewound(self, backend: Backend) -> Iterator[None]:
        """Frameworks read some weights again in the backward pass, so put the old ones back."""
        current = {slot: backend.read(slot.handle) for slot in self.replaced}
        try:
            for slot, value in self.replaced.items():
                backend.write(slot.handle, value)
            yield
        finally:
            for slot, value in current.items():
                backend.write(slot.handle, value)


def can_overwrite(backend: Backend, slot: Slot) -> bool:
    return backend.in_place and slot.host is None and not Tape.reading(slot)


def replace_value(backend: Backend, slot: Slot, array: Array) -> None:
    """Hand `array` to the variable. Pending backprops keep the memory of the old value."""
    for tape in Tape.reading(slot):
        if slot not in tape.replaced:
            tape.replaced[slot] = backend.read(slot.handle)
    backend.write(slot.handle, array)


def copy_value(backend: Backend, slot: Slot, array: Array) -> None:
    """Copy `array` into the variable, in the variable's type and on its device."""
    current = backend.read(slot.handle)
    array = moved(array, device_of(current))
    if can_overwrite(backend, slot):
        current[...] = array
        backend.write(slot.handle, current)
    else:
        replace_value(backend, slot, aligned_copy(array, current.dtype))
