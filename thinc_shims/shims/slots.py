"""What training knows about one variable, whichever shims it appears in."""

import contextlib
import threading
import uuid
from collections.abc import Collection, Iterator
from typing import Any, ClassVar, Protocol
from weakref import WeakSet, WeakValueDictionary

from thinc.model import Model

from thinc_shims.arrays import FLOAT32, Array, aligned_copy, module_of
from thinc_shims.backend.contract import Backend
from thinc_shims.devices import device_of, moved
from thinc_shims.optimizers.table import Key


class _Reservation:
    """A token that lives as long as its id, since an int can't be weakly referenced itself."""


_reservations: WeakValueDictionary[str, _Reservation] = WeakValueDictionary()


class KeyId(int):
    """An id that stays with its optimizer state through pickle and deepcopy, and is never shared.

    A plain int would fail one way or the other: if a copy kept it, the copy and the original
    would share their moments, and if it took a new one, a pickled pair of model and optimizer
    would lose them. So ids are equal by a uid, which a copy changes, in place, only if the
    original is alive. An optimizer that was copied with it holds the same object, and follows.
    """

    uid: str

    @classmethod
    def new(cls) -> "KeyId":
        with Model.global_id_lock:
            Model.global_id += 1
            key_id = cls(Model.global_id)
        key_id.uid = uuid.uuid4().hex
        key_id.reserve()
        return key_id

    def reserve(self) -> None:
        """Claim this id's uid, or take a new one if another live id has it."""
        if "_reservation" not in vars(self):
            if self.uid in _reservations:
                self.uid = uuid.uuid4().hex
            self._reservation = _reservations[self.uid] = _Reservation()

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyId, (int(self),), {"mark": self.uid}

    def __setstate__(self, state: dict[str, str]) -> None:
        self.uid = state["mark"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyId) and self.uid == other.uid

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class WeightOwner(Protocol):
    """A host whose own optimizer trains a variable."""

    def refuse_step(self) -> None:
        """Raise an error, unless the host is gone."""


class Slot:
    """One variable's optimizer key and gradient. Shims that share a variable share its slot."""

    __slots__ = ("__weakref__", "gradient", "handle", "host", "key", "master", "segment")

    def __init__(self, handle: Any, key: Key) -> None:
        self.handle = handle
        self.key = key
        self.host: WeightOwner | None = None
        self.gradient: Array | None = None
        self.segment: Array | None = None  # Its part of a flat gradient buffer.
        self.master: Array | None = None  # A half-precision variable has float32 weights here.

    def float32(self, value: Array) -> Array:
        """Copy the value to float32, with the small updates that its own type rounded away."""
        master = self.master
        if master is None or master.shape != value.shape:
            return aligned_copy(value, FLOAT32)
        master = moved(master, device_of(value))
        is_same = master.astype(value.dtype) == value
        return aligned_copy(module_of(value).where(is_same, master, value.astype(FLOAT32)))


# The key is id(handle), which can't be reused while the slot holds the handle.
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
    def reading(cls, slots: Collection[Slot]) -> list["Tape"]:
        """List the open tapes that ran with any of these variables."""
        if not cls._open:
            return []
        with cls._lock:
            return [tape for tape in cls._open if not tape.slots.keys().isdisjoint(slots)]

    @contextlib.contextmanager
    def rewound(self, backend: Backend) -> Iterator[None]:
        """Put the weights of the forward pass back inside the block.

        Frameworks read some weights again in the backward pass.
        """
        current = {slot: backend.read(slot.handle) for slot in self.replaced}
        try:
            for slot, value in self.replaced.items():
                backend.write(slot.handle, value)
            yield
        finally:
            for slot, value in current.items():
                backend.write(slot.handle, value)
