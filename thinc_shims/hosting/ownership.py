"""Who holds a hosted model's weights, and how the Thinc model keeps showing them.

The model borrows the host's memory, with no copy. Each way into the model's weights first calls
`follow`, so that it shows the host's latest values and the host gets what the user assigned.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy
from thinc.backends import ParamServer
from thinc.model import Model

from thinc_shims import _thinc
from thinc_shims.arrays import (
    ALIGNMENT,
    Array,
    address_of,
    aligned_copy,
    is_adoptable,
    is_equal,
    is_float,
    is_same_memory,
    writable_view,
)
from thinc_shims.backend.contract import SAVED
from thinc_shims.backend.modes import TrainingHold
from thinc_shims.devices import device_of, moved
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import uninterrupted
from thinc_shims.optimizers.step import refuse_optimizer
from thinc_shims.shims.weights import Weights
from thinc_shims.tree import (
    NativeWeight,
    Weight,
    WrappedWeight,
    named_weights,
    read_all,
    replace_all,
)


class Store(Protocol):
    """A host's variables, in the order of the weights."""

    applies_constraints: bool
    """Whether the host's optimizers put a variable through its constraint."""

    def get(self, index: int) -> Array | None:
        """Return a view of the value, or None while the host has moved it out of reach."""

    def put(self, index: int, array: Array) -> None:
        """Take the array, and leave the old memory unchanged."""


def hosted_weights(model: Model) -> list[Weight]:
    """List what a host takes over: the weights of `parameters(model)`, and the statistics."""
    weights = named_weights(model, SAVED)
    for weight in weights:
        if isinstance(weight, NativeWeight) and not is_float(weight.read().dtype):
            weight.kind = "buffer"
    return weights


def constraint_of(weight: Weight) -> Any:
    """Return the function that a weight goes through after each step, or None."""
    if not isinstance(weight, WrappedWeight):
        return None
    return weight.holder.internals.constraint(weight.slot.handle)


class Ownership:
    """A host's claim on the weights of a Thinc model.

    Without a store, the weights rest in the model, and it borrows others pass by pass.
    """

    def __init__(self, model: Model, host: Any, store: Store | None) -> None:
        self.model, self.store = model, store
        self.host, self.host_name = weakref.ref(host), type(host).__name__
        self.weights = hosted_weights(model)
        # This tells which weights are known to take an array's memory, and not a copy.
        self._adopts: dict[Weight, bool] = {}
        self.lock = threading.RLock()
        self.is_released = False
        self._busy_thread: int | None = None
        self._seen: dict[Any, Any] = {}
        self._own: dict[int, Array] = {}
        self._given_back: dict[int, Array] = {}
        self._superseded: dict[int, Array] = {}
        self._holders = holders = self._by_holder(range(len(self.weights)))
        # These are the weights whose constraints are left to us.
        self.constrained = [
            index
            for index, weight in enumerate(self.weights)
            if constraint_of(weight) is not None and not (store and store.applies_constraints)
        ]
        # For each of those that has got a gradient, this has the host's value at that time.
        self._unstepped: dict[int, Array] = {}
        # Making these may fail, so it comes before any change.
        servers = {
            holder: HostedParamServer(_thinc.param_server(holder), self, indices)
            for holder, indices in holders.items()
            if isinstance(holder, Model)
        }
        self.holds = [
            hold for holder in holders if holder not in servers and (hold := self._hold(holder))
        ]
        # These are the values that the host last saw. Another means that the user has assigned it.
        self.shown = {weight: weight.read() for weight in self.weights}
        for weight in self.weights:
            weight.expect_unseen_steps()
        for holder, indices in holders.items():
            if holder in servers:
                _thinc.set_param_server(holder, servers[holder])
            else:
                holder.follow_host = functools.partial(self.follow, indices)
                holder.host_lock = self.lock
        for weight in self.weights:
            if isinstance(weight, WrappedWeight):
                weight.slot.host = self
        self.follow()

    def _hold(self, holder: Weights) -> TrainingHold | None:
        """Keep a wrapped model in training mode, if evaluation mode may change its weights.

        A LoRA layer adds its adapter to a frozen weight there, and takes it out for training. A
        step in between would make it take out another adapter than it added.
        """
        if (hold := holder.internals.training_hold()) is None:
            return None
        before = {index: self.weights[index].read().copy() for index in self._holders[holder]}
        if hold.take():
            changed = [i for i, x in before.items() if not is_equal(x, self.weights[i].read())]
            if not (changed or holder.frozen):  # An adapter that is still zero changes nothing.
                hold.undo()
                return None
            if self.store is not None:
                for index in changed:
                    self.store.put(index, aligned_copy(self.weights[index].read()))
            return hold
        return hold if holder.frozen else None

    def hold_modes(self) -> None:
        """Undo the user's switches to evaluation mode, as a step may follow."""
        for hold in self.holds:
            with uninterrupted(), self.lock:
                if self.store is None:
                    self.follow()
                hold.take()

    def refuse_step(self) -> None:
        if self.host() is None:
            self.release()
            return
        raise ShimError(
            f"The weights of {self.model.name!r} belong to a {self.host_name}, whose optimizer "
            'trains them. To use finish_update, host the model with owner="thinc", or call '
            "release() on the host."
        )

    def release(self) -> None:
        """Leave the model with the host's values, in memory of its own."""
        with uninterrupted(), self.lock:
            if self.is_released:
                return
            self.follow()
            self.is_released = True
            for weight in self.weights:
                if self.store is not None:
                    weight.replace(aligned_copy(weight.read()))
                if isinstance(weight, WrappedWeight):
                    weight.slot.host = weight.holder.follow_host = weight.holder.host_lock = None
                else:
                    served = _thinc.param_server(weight.holder)
                    plain = ParamServer(*_thinc.tables_of(served), proxy=served.proxy)
                    _thinc.set_param_server(weight.holder, plain)
            while self.holds:
                self.holds.pop().undo()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Make the model keep, inside the block, the values that it has borrowed."""
        with self.lock:
            before, self._busy_thread = self._busy_thread, threading.get_ident()
            try:
                yield
            finally:
                self._busy_thread = before

    def follow(self, indices: Sequence[int] | None = None, *, overrule: bool = False) -> None:
        """Make the model show its owner's values. With `overrule`, drop what the user assigned."""
        if self._busy_thread == threading.get_ident() or self.is_released:
            return
        with uninterrupted(), self.busy():
            if self.is_released:  # Another thread may have held the lock.
                return
            if self.store is None:
                own, self._own = self._own, {}
                self._given_back |= own
                for holder in self._by_holder(own).values():
                    replace_all({self.weights[i]: own[i] for i in holder})
                return
            indices = range(len(self.weights)) if indices is None else indices
            # A host that assigns its variables one by one must not pay for the whole model on each.
            if not (overrule and len(indices) == 1):
                self._refresh(self._by_holder(indices))
            self._borrow({i: _borrowable(self.store, i) for i in indices}, overrule=overrule)
            if self._unstepped:
                self._constrain(self._stepped(indices))

    def _by_holder(self, indices: Iterable[int]) -> dict[Any, list[int]]:
        holders: dict[Any, list[int]] = {}
        for index in indices:
            holders.setdefault(self.weights[index].holder, []).append(index)
        return holders

    def expect_step(self, gradients: Sequence[Array | None], wanted: Sequence[bool]) -> None:
        """Note the constrained weights that get a gradient, whose next change will be a step."""
        for index in self.constrained if self.store is not None else ():
            if wanted[index] and gradients[index] is not None and index not in self._unstepped:
                self._unstepped[index] = self.weights[index].read().copy()

    def _stepped(self, indices: Iterable[int]) -> list[int]:
        waiting = self._unstepped
        return [
            index
            for index in indices
            if index in waiting and not is_equal(self.weights[index].read(), waiting[index])
        ]

    def constrain(self, indices: Collection[int] = ()) -> None:
        """Apply the constraints of these weights, and of those that the host has stepped."""
        if not (indices or self._unstepped):
            return
        with uninterrupted(), self.lock:
            for index in indices:
                self._unstepped.pop(index, None)
            self.follow(self.constrained)
            if not self.is_released:
                with self.busy():
                    self._constrain(indices)

    def _constrain(self, indices: Collection[int]) -> None:
        for holder, chosen in self._by_holder(indices).items():
            slots = [holder.paths[self.weights[index].name] for index in chosen]
            holder.backend.changed([slot.handle for slot in slots])
        for index in indices:
            self._unstepped.pop(index, None)
        if self.store is not None:  # It takes the new values as it does those that a user assigns.
            self._borrow({index: self.store.get(index) for index in indices})

    def borrow(self, values: Sequence[Array | None], temporary: bool) -> None:
        """Give the model these values, and its own for None. Call it while `busy`.

        temporary: The memory is valid only until the host's callback returns.
        """
        self._refresh(self._holders)
        given = {i: self._own.get(i) if x is None else x for i, x in enumerate(values)}
        # A graph may have read a variable for a second call before the first replaced its value.
        superseded, self._superseded = self._superseded, {}
        for index, old in superseded.items():
            if self.store is not None and is_same_memory(given[index], old):
                self._superseded[index], given[index] = old, self.store.get(index)
        for index in self._borrow(given, temporary=temporary):
            if not temporary:
                self._superseded[index] = given[index]

    def _borrow(
        self, values: dict[int, Array | None], temporary: bool = False, overrule: bool = False
    ) -> list[int]:
        """Give the model these values, and return the weights that the user had assigned.

        The host has then taken the values of those.
        """
        assigned = []
        for indices in self._by_holder([i for i, x in values.items() if x is not None]).values():
            chosen, changes, own = [self.weights[index] for index in indices], {}, {}
            for index, weight, now in zip(indices, chosen, read_all(chosen), strict=True):
                value = values[index]
                if (
                    self.store is not None
                    and not overrule
                    and not is_equal(now, self.shown[weight])
                ):
                    value = self._take_over(self.store, index, now)
                    assigned.append(index)
                self.shown[weight] = now
                if (value := _fitted(weight, value, now, temporary)) is not None:
                    changes[weight], own[index] = value, now
            if self.store is None:
                self._own |= {i: self._kept(i, x) for i, x in own.items() if i not in self._own}
            replace_all(changes)
            for weight, value in changes.items() if self.store is not None else ():
                self.shown[weight] = value if self._adopts.get(weight) else weight.read()
                is_adopted = weight.kind != "buffer" and is_same_memory(self.shown[weight], value)
                self._adopts[weight] = is_adopted
        return assigned

    def _kept(self, index: int, now: Array) -> Array:
        """Return the array in which to keep a weight's own value, reusing the last if it can.

        A new view would own the last one, and each pass would add a link to that chain.
        """
        last = self._given_back.pop(index, None)
        return last if last is not None and is_same_memory(last, now) else writable_view(now)

    def _take_over(self, store: Store, index: int, assigned: Array) -> Array:
        path, held = self.weights[index].path, store.get(index)
        if held is None or held.shape != assigned.shape:
            raise ShimError(
                f"{path!r} was assigned in the Thinc model, and the {self.host_name} that owns it "
                "can't take the new value. Assign it through the host, or call release() first."
            )
        value = aligned_copy(assigned, held.dtype)
        self._unstepped.pop(index, None)
        store.put(index, value)
        taken = store.get(index)
        return value if taken is None else taken

    def statistics(self) -> dict[int, Array]:
        """Copy the statistics after a pass, for the host to keep. Call it while `busy`."""
        found: dict[int, Array] = {}
        for index, weight in enumerate(self.weights):
            if weight.kind == "buffer":
                if not found:
                    self._refresh(self._holders)
                self.shown[weight] = weight.read()
                found[index] = aligned_copy(self.shown[weight])
        return found

    def _refresh(self, holders: Iterable[Any]) -> None:
        """Follow these wrapped models, which may replace a variable or freeze it."""
        for holder in holders:
            if isinstance(holder, Model):
                continue
            # The tables are new objects after any change.
            if holder.refresh().kinds is self._seen.get(holder):
                continue
            for index in self._holders[holder]:
                weight: Any = self.weights[index]
                if weight.name not in holder.paths:
                    raise ShimError(
                        f"{weight.path!r} has left the model since it was hosted. Call release() "
                        "before changing a model's structure, and then host it again."
                    )
                weight.slot = holder.paths[weight.name]
                weight.slot.host, weight.kind = self, holder.kinds[weight.slot]
            if added := [x for x in holder.of_kind("trainable") if x.host is None]:
                raise ShimError(
                    f"{holder.slots[added[0]]!r} was added to the model after it was hosted, so "
                    "nothing would train it. Call release(), and host the model again."
                )
            self._seen[holder] = holder.kinds


def _borrowable(store: Store, index: int) -> Array | None:
    """Return the host's value of a weight, after aligning it in the host if need be.

    Unaligned memory would be copied, and the model would miss the host's steps in place.
    """
    value = store.get(index)
    is_dense = isinstance(value, numpy.ndarray) and value.size and value.flags.c_contiguous
    if is_dense and address_of(value) % ALIGNMENT:
        store.put(index, aligned_copy(value))
        return store.get(index)
    return value


def _fitted(weight: Weight, value: Array, now: Array, temporary: bool) -> Array | None:
    """Return `value` in a form that the weight can take, or None if it has that value already."""
    if value.shape != now.shape:
        raise ShimError(
            f"{weight.path!r} has shape {now.shape} in the Thinc model, but the host gave "
            f"shape {value.shape}. Give each weight the model's shape."
        )
    value = writable_view(moved(value, device_of(now)))
    # The model changes its statistics in place, so those are copied too.
    if not temporary and weight.kind != "buffer" and value.dtype == now.dtype:
        if is_same_memory(value, now):
            return None
        if is_adoptable(value):
            return value
    if value.dtype == now.dtype and is_equal(value, now):
        return None
    return aligned_copy(value, now.dtype)


class HostedParamServer(ParamServer):
    """The server of a native layer's weights while a host owns them."""

    def __init__(self, plain: ParamServer, owner: Ownership, indices: list[int]) -> None:
        super().__init__(*_thinc.tables_of(plain), proxy=plain.proxy)
        self.owner, self.indices = owner, indices

    def get_param(self, model_id: int, name: str) -> Array:
        self.owner.follow(self.indices)
        return super().get_param(model_id, name)

    def set_param(self, model_id: int, name: str, value: Array) -> None:
        self.owner.follow(self.indices)
        super().set_param(model_id, name, value)
        self.owner.follow(self.indices)

    def has_grad(self, model_id: int, name: str) -> bool:
        # This is all that finish_update asks of a layer that has no gradient.
        if (optimizer := _thinc.finishing_optimizer()) is not None:
            if not callable(optimizer):
                refuse_optimizer(optimizer)
            self.owner.refuse_step()
        return super().has_grad(model_id, name)

    def __reduce__(self) -> tuple[Any, ...]:
        self.owner.follow(self.indices)
        return ParamServer, _thinc.tables_of(self)
