"""What the hosts of all frameworks have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from thinc.model import Model

from thinc_shims.arrays import Array
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import uninterrupted
from thinc_shims.tree import Weight

from .guest import Guest
from .ownership import Store


class HostedCall(Protocol):
    """The function `run` of each framework that Keras can run on."""

    def __call__(
        self,
        guest: Guest,
        args: tuple,
        kwargs: dict[str, Any],
        weights: Sequence[Any],
        training: bool,
        trainable: Sequence[bool],
    ) -> tuple[Any, dict[int, Any]]:
        """Return the outputs, and the new values of the statistics by their position."""


class Host:
    """The mixin that gives a framework's host `thinc_model` and `release`."""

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


def make_host(
    cls: Callable[..., Host], model: Model, owner: str, output_shape: Any = None, **options: Any
) -> Host:
    """Host a model, or leave it as it was."""
    guest = None
    try:
        with uninterrupted():
            guest = Guest(model, owner, output_shape)
            host = cls(guest, **options)
        guest.warn_of_modes()
        return host
    except BaseException:  # The traceback keeps the host alive, which nobody could release.
        if guest is not None:
            guest.release()
        raise


def free_name(host: Any, weight: Weight) -> str:
    """Name the weight's tensor in a torch or Paddle host, whose names can't hold a dot."""
    name = weight.path.replace(".", "/")
    while hasattr(host, name):
        name += "_"
    return name


class TableStore:
    """The store of a torch or Paddle host.

    It holds the host's tables and not the host, which the Thinc model must not keep alive.
    """

    applies_constraints = False

    def __init__(
        self,
        names: Sequence[str],
        tables: Sequence[Mapping[str, Any]],
        view: Callable[[Any], Array],
        rebind: Callable[[Any, Array], None],
    ) -> None:
        self._names, self._tables = names, tables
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
