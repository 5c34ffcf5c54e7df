"""A Thinc model as a function of flat lists of arrays, which is what every host calls."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from thinc.model import Model
from thinc.types import ArgsKwargs

from .. import structures
from ..arrays import Array, for_thinc
from ..errors import ShimError
from ..shims.modes import EVALUATING
from ..shims.shim import FrameworkShim
from .entries import Entry, Wrapped, check_ready, entries_of
from .ownership import Ownership, Store, check_free
from .passes import Pass, refuse_sequences
from .shapes import Shapes

SECOND_DERIVATIVE = (
    "A hosted model has no second derivative: Thinc's backprop is Python code, which the host "
    "can't differentiate. Keep the model out of gradient penalties and Hessians."
)
NOT_EXPORTABLE = (
    "A hosted model is a Python callback, which can't be exported or put in a static graph. "
    "Save the host's weights, or export the Thinc model itself with thinc_shims.export."
)
NOT_BATCHABLE = (
    "A hosted model can't run under vmap or another function transform: it is a Python callback "
    "that takes one whole batch. Pass the batch itself, or loop over the mapped axis."
)


class Call(NamedTuple):
    """All of a call but its arrays."""

    template: Any
    size: int  # The number of inputs. The host's weights come after them.
    training: bool

    @classmethod
    def of(
        cls, args: tuple, kwargs: dict[str, Any], is_tensor: Callable[[Any], bool], training: bool
    ) -> tuple["Call", list[Any]]:
        if kwargs:
            X: Any = ArgsKwargs(args, kwargs) if args else kwargs
        else:
            X = args[0] if len(args) == 1 else args
        refuse_sequences(X, "takes")
        tensors = structures.leaves(X, is_tensor)
        return cls(structures.hollow(X, is_tensor), len(tensors), bool(training)), tensors

    def fill(self, arrays: Sequence[Array], xp: Any) -> Any:
        # Copies, because Thinc's layers change arrays in place and keep them for the backprop.
        own = [for_thinc(array, xp) for array in arrays[: self.size]]
        return structures.replace(self.template, structures.is_gap, own)


class Guest:
    """The host's weights are `entries`, or with owner="thinc" one anchor that is never read.

    A host runs only the part of a backward pass that leads to something it trains. The anchor
    gives it a reason to run ours.
    """

    ownership: Ownership | None = None

    def __init__(self, model: Model, owner: str, output_shape: Any = None) -> None:
        if owner not in ("host", "thinc"):
            raise ShimError(f'owner must be "host" or "thinc", not {owner!r}.')
        check_ready(model, owner == "host")
        self.shapes = Shapes(output_shape)
        check_free(model)
        self.model, self.host_owns = model, owner == "host"
        self.is_released = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "ownership": None}

    @property
    def entries(self) -> list[Entry]:
        if self.ownership is not None:
            return self.ownership.entries
        return entries_of(self.model) if self.host_owns else []

    @property
    def shims(self) -> list[FrameworkShim]:
        found = (shim for node in self.model.walk() for shim in node.shims)
        return [shim for shim in found if isinstance(shim, FrameworkShim)]

    def join(self, host: Any, store: Callable[[], Store | None]) -> None:
        """Make `host` the owner, if it isn't yet. A copy of a host joins on its first use."""
        if self.host_owns and self.ownership is None and not self.is_released:
            check_free(self.model)
            self.ownership = Ownership(self.model, host, store())

    def release(self) -> Model:
        if self.ownership is not None:
            self.ownership.release()
        self.is_released = True
        return self.model

    def follow(self) -> Model:
        if self.ownership is not None:
            self.ownership.follow()
        return self.model

    def warn_of_constraints(self) -> None:
        for entry in self.entries:
            if constraint_of(entry) is not None:
                warnings.warn(
                    f"{entry.path!r} has a Keras constraint, which this host's optimizer won't "
                    'apply. Pass owner="thinc" to keep it.',
                    stacklevel=4,
                )

    @contextlib.contextmanager
    def running(self, evaluating: bool) -> Iterator[None]:
        if self.is_released or (self.ownership is not None and self.ownership.is_released):
            raise ShimError(f"The host has released {self.model.name!r}. Host the model again.")
        token = EVALUATING.set(evaluating)
        try:
            with contextlib.nullcontext() if self.ownership is None else self.ownership.busy():
                yield
        finally:
            EVALUATING.reset(token)

    def forward(
        self,
        call: Call,
        arrays: Sequence[Array | None],
        wanted: Sequence[bool] | None,
        fleeting: bool = False,
    ) -> Pass:
        """Run on the inputs and then the weights, of which None leaves the model's own.

        wanted: For each array, whether the host may ask for its gradient. None for no backward.
        """
        ownership, evaluating = self.ownership, wanted is not None and not call.training
        with self.running(evaluating):
            if ownership is not None:
                ownership.lend(arrays[call.size :], fleeting)
                self._check_thawed((wanted or ())[call.size :])
            Y, backprop = self.model(call.fill(arrays, self.model.ops.xp), call.training)
            done = Pass(self, call, arrays, Y, None if wanted is None else backprop, wanted or ())
            if ownership is not None and ownership.store is not None:
                done.statistics = ownership.statistics()
        if wanted is None:
            self.rest()
        return done

    def rest(self) -> None:
        """Give a model that holds its own weights those back, once a pass is over."""
        if self.ownership is not None and self.ownership.store is None:
            self.ownership.follow()

    def _check_thawed(self, wanted: Sequence[bool]) -> None:
        for entry, is_wanted in zip(self.entries, wanted, strict=False):
            if is_wanted and entry.kind != "trainable":
                raise ShimError(
                    f"The host trains {entry.path!r}, but it is frozen in the wrapped model, "
                    "which gives no gradient for it. Freeze it in the host too, or unfreeze it "
                    "in the model."
                )


def constraint_of(entry: Entry) -> Any:
    is_keras = isinstance(entry, Wrapped) and entry.weights.backend.name == "keras"
    return entry.slot.handle.constraint if is_keras else None  # type: ignore[attr-defined]
