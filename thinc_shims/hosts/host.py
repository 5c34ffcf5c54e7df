"""What the hosts of all frameworks have in common."""

from collections.abc import Callable
from typing import Any

from thinc.model import Model

from ..arrays import Array
from ..errors import ShimError
from .entries import Entry
from .guest import Guest
from .ownership import Store


class Host:
    _guest: Guest

    def _store(self) -> Store | None:
        return None

    def _joined(self) -> Guest:
        self._guest.join(self, self._store)
        return self._guest

    @property
    def thinc_model(self) -> Model:
        return self._joined().follow()

    def release(self) -> Model:
        """Give the weights back to the Thinc model, and return it. The host can't run after."""
        return self._joined().release()


def free_name(host: Any, entry: Entry) -> str:
    """For the entry's tensor in a torch or Paddle host, whose names can't hold a dot."""
    name = entry.path.replace(".", "/")
    while hasattr(host, name):
        name += "_"
    return name


class Tables:
    """The store of a torch or Paddle host.

    It holds the host's tables and not the host, which the Thinc model must not keep alive.
    """

    def __init__(
        self, host: Any, view: Callable[[Any], Array], rebind: Callable[[Any, Array], None]
    ) -> None:
        self._names, self._tables = host._names, (host._parameters, host._buffers)
        self._view, self._rebind = view, rebind

    def _tensor(self, index: int) -> Any:
        name = self._names[index]
        for table in self._tables:
            if name in table:
                return table[name]
        raise ShimError(f"The host no longer has {name!r} as a parameter. Put it back.")

    def get(self, index: int) -> Array:
        return self._view(self._tensor(index))

    def put(self, index: int, array: Array) -> None:
        self._rebind(self._tensor(index), array)
