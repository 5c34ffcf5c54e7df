"""One model, trained by several processes."""

import itertools
import numbers
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from thinc.model import Model
from thinc.shims import Shim

from thinc_shims import _thinc, tree
from thinc_shims.errors import ShimError
from thinc_shims.framework import require
from thinc_shims.optimizers.step import refuse_optimizer

from .replicas import Replicas

TIMEOUT = 600.0
_MAX_TIMEOUT = 7 * 24 * 3600


class DataParallel(Model):
    """A model whose gradients are averaged over the ranks of a `torchrun` job at each update.

    timeout: The seconds that a rank waits for the others before it raises an error.
    """

    def __init__(self, model: Model, *, timeout: float = TIMEOUT) -> None:
        if not isinstance(model, Model):
            raise ShimError(
                f"DataParallel takes a Thinc model, not a {type(model).__name__}. "
                "Pass a framework's model through wrap first."
            )
        if any(isinstance(node, DataParallel) for node in model.walk()):
            raise ShimError("The model already holds a DataParallel. Use one, around all of it.")
        self._enclose(model, timeout)
        self._exchange.start()

    def _enclose(self, model: Model, timeout: float) -> None:
        self._exchange = _Exchange(model, timeout)
        super().__init__(
            "data_parallel", _forward, init=_init, layers=[model], shims=[self._exchange]
        )
        _thinc.share_tables(self, model)

    @property
    def rank(self) -> int:
        group = join(self._exchange.timeout)
        return 0 if group is None else group.rank

    @property
    def world_size(self) -> int:
        group = join(self._exchange.timeout)
        return 1 if group is None else group.size

    # What is saved is the model inside, so that it loads with or without DataParallel.

    @property
    def _stands_for(self) -> Model:
        return self.layers[0]

    def to_dict(self) -> dict:
        return self.layers[0].to_dict()

    def from_dict(self, msg: dict) -> "DataParallel":
        self.layers[0].from_dict(msg)
        return self

    def can_from_dict(self, msg: dict, *, strict: bool = True) -> bool:
        return self.layers[0].can_from_dict(msg, strict=strict)

    def _copy(self, seen: Any = None) -> "DataParallel":
        # One rank alone may take a copy, so it meets the others only when it is trained.
        model = _thinc.copy_layer(self.layers[0], {} if seen is None else seen)
        copied = DataParallel.__new__(DataParallel)
        copied._enclose(model, self._exchange.timeout)
        return copied


def _forward(model: DataParallel, X: Any, is_train: bool) -> tuple[Any, Callable]:
    exchange = model._exchange
    if is_train and exchange.is_due():
        if tree.is_lazy(exchange.model):
            model.layers[0].predict(X)
        exchange.start(final=True)
    return model.layers[0](X, is_train)


def _init(model: DataParallel, X: Any = None, Y: Any = None) -> None:
    model.layers[0].initialize(X, Y)
    model._exchange.start()


class _Exchange(Shim):
    """The shim that averages the gradients before the layers below it step.

    Thinc calls no `finish_update` of an inner layer, but that of its shims, from the top down.
    So as a shim this runs first, wherever the DataParallel is.
    """

    def __init__(self, model: Model, timeout: float) -> None:
        super().__init__(None)
        self.model, self.timeout = model, timeout
        self._replicas: Replicas | None = None
        _exchanges[next(_numbers)] = self

    def is_due(self) -> bool:
        """Tell whether there are ranks that have yet to get the weights."""
        return self._replicas is None and join(self.timeout) is not None

    def start(self, final: bool = False) -> None:
        if (group := join(self.timeout)) is not None:
            replicas = Replicas(group, {"": self.model}, 1 / group.size)
            replicas.start()
            self._replicas = replicas if final or tree.is_built(self.model) else None

    def finish_update(self, optimizer: Any) -> None:
        if not callable(optimizer):
            refuse_optimizer(optimizer)
        self.average(is_early=False)

    def average(self, is_early: bool) -> bool:
        """Average the gradients through `Replicas.step`, if there are ranks."""
        if self.is_due():
            self.start(final=True)
        return self._replicas is not None and self._replicas.step(is_early)

    def to_device(self, device_type: str, device_id: int) -> None:
        pass

    def to_bytes(self) -> bytes:
        return b""

    def from_bytes(self, data: bytes) -> "_Exchange":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_replicas": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _exchanges[next(_numbers)] = self


# These are in the order in which they were made, which is the same on all ranks.
_exchanges: WeakValueDictionary[int, _Exchange] = WeakValueDictionary()
_numbers = itertools.count()


def average_gradients(weights: Sequence[tree.Weight]) -> bool:
    """Exchange the gradients now, in each `DataParallel` that holds any of these weights.

    Returns whether the gradients of Thinc's own layers were dropped for not being finite.
    """
    wanted, is_skipped = {weight.identity for weight in weights}, False
    for exchange in list(_exchanges.values()):
        if join(exchange.timeout) is not None:
            held = tree.named_weights(exchange.model, ("trainable",))
            if any(weight.identity in wanted for weight in held):
                is_skipped |= exchange.average(is_early=True)
    return is_skipped


def join(timeout: float) -> Any:
    """Return the group of all ranks, or None for a process that no launcher started."""
    if not isinstance(timeout, numbers.Real) or not 1 <= timeout <= _MAX_TIMEOUT:
        raise ShimError(f"The timeout must be from 1 to {_MAX_TIMEOUT} seconds, not {timeout!r}.")
    size = os.environ.get("WORLD_SIZE", "")
    launched = size != "" and (size != "1" or "MASTER_ADDR" in os.environ)
    if not launched and "torch.distributed" not in sys.modules:
        return None
    return require(f"{__package__}.transport").join(float(timeout), launched)
