"""The ids on which shims build their optimizer keys."""

import uuid
from typing import Any
from weakref import WeakValueDictionary

from thinc.model import Model


class _Lease:
    """Lives as long as the id that holds it. An int can't be weakly referenced itself."""


_leases: WeakValueDictionary[str, _Lease] = WeakValueDictionary()


class Owner(int):
    """An id that stays with its optimizer state through pickle and deepcopy, and is never shared.

    A plain int would fail one way or the other: if a copy kept it, the copy and the original
    would share their moments, and if it took a new one, a pickled pair of model and optimizer
    would lose them. So ids are equal by a mark, which a copy changes, in place, only if the
    original is alive. An optimizer that was copied with it holds the same object, and follows.
    """

    mark: str

    @classmethod
    def new(cls) -> "Owner":
        with Model.global_id_lock:
            Model.global_id += 1
            owner = cls(Model.global_id)
        owner.mark = uuid.uuid4().hex
        owner.claim()
        return owner

    def claim(self) -> None:
        if "_lease" not in vars(self):
            if self.mark in _leases:
                self.mark = uuid.uuid4().hex
            self._lease = _leases[self.mark] = _Lease()

    def __reduce__(self) -> tuple[Any, ...]:
        return Owner, (int(self),), {"mark": self.mark}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Owner) and self.mark == other.mark

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__
