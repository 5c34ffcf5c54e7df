"""What training knows about one variable, whichever shims it appears in."""

import contextlib
import operator
import uuid
import weakref
from collections.abc import Collection, Iterator
from typing import Any, Protocol
from weakref import WeakValueDictionary

from thinc.model import Model

from thinc_shims.arrays import FLOAT32, Array, aligned_copy, module_of
from thinc_shims.backend.contract import Backend
from thinc_shims.devices import device_of, moved
from thinc_shims.interrupts import guarded
from thinc_shims.optimizers.table import Key
from thinc_shims.row_gradient import RowGradient

from .base_weights import Changed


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
        with guarded(), Model.global_id_lock:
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


class OpenTapes(set["weakref.ref[Tape]"]):
    """The tapes of one wrapped model whose backprop may still come."""

    def __init__(self, weights: Any) -> None:
        self._weights = weakref.ref(weights)

    def watch(self, slot: "Slot") -> list[Any]:
        """Let a slot find these tapes, and return the other wrapped models that have the slot."""
        pairs = [(x, owner) for x in slot.tapes if x is not self and (owner := x._weights())]
        slot.tapes = [*[tapes for tapes, _ in pairs], self]
        return [owner for _, owner in pairs]


class Slot:
    """One variable's optimizer key and gradient. Shims that share a variable share its slot."""

    __slots__ = (
        "__weakref__",
        "changed",
        "gradient",
        "handle",
        "host",
        "key",
        "master",
        "segment",
        "tapes",
        "trained",
    )

    def __init__(self, handle: Any, key: Key) -> None:
        self.handle = handle
        self.key = key
        self.changed: Changed = False
        self.host: WeightOwner | None = None
        self.tapes: list[OpenTapes] = []  # Those of each wrapped model that has the variable.
        self.gradient: Array | RowGradient | None = None
        self.trained: Array | None = None  # Inside `use_params`, its own value waits here.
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


_tapes_of = operator.attrgetter("tapes")


class Tape:
    """A forward pass whose backprop may still come, and the weights that it ran with."""

    def __init__(self, slots: dict[Slot, str], tapes: OpenTapes) -> None:
        self.slots = slots
        self.replaced: dict[Slot, Array] = {}
        # The callback is C code, in which Ctrl-C can't land and be ignored.
        self._tapes, self._reference = tapes, weakref.ref(self, tapes.discard)
        tapes.add(self._reference)

    def close(self) -> None:
        self._tapes.discard(self._reference)
        self.replaced.clear()

    @staticmethod
    def reading(slots: Collection[Slot]) -> list["Tape"]:
        """List the open tapes that ran with any of these variables."""
        if not any(map(any, map(_tapes_of, slots))):
            return []
        groups = {id(tapes): tapes for slot in slots for tapes in slot.tapes}
        found = [reference() for tapes in groups.values() for reference in list(tapes)]
        return [tape for tape in found if tape and not tape.slots.keys().isdisjoint(slots)]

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
