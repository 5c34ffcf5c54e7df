"""The variables of one wrapped model: summing gradients, stepping and swapping values."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from thinc.optimizers import Optimizer

from .. import devices
from ..arrays import FLOAT32, Array, aligned_copy, aligned_empty, is_plain, module_of, overlapping
from ..devices import device_of, moved
from ..errors import ShimError
from ..optimizers.flat import segments
from ..optimizers.step import Key, Update, is_fused, step, step_tensors
from .backend import Backend, Kind, Variable
from .identity import Owner
from .in_place import located
from .loans import Loans
from .slots import SLOTS, Slot, Tape, can_overwrite, copy_value, replace_value

PARAMETERS = ("trainable", "frozen")
SAVED = (*PARAMETERS, "buffer")

# Statistics are small. Larger buffers are tables and masks, too costly to copy for every batch.
_MAX_STATISTIC = 65536


class Weights:
    def __init__(self, backend: Backend, owner: Owner) -> None:
        self.backend = backend
        self.owner = owner
        self.paths: dict[str, Slot] = {}
        self.slots: dict[Slot, str] = {}  # With the first of its paths.
        self.kinds: dict[Slot, Kind] = {}
        self._listed: list[Variable] = []
        self._source: Any = None  # The object in which the backend gave that list.
        self.trainable: list[Slot] = []
        self.frozen: list[Slot] = []
        self.statistics: list[Slot] = []
        self.moves = 0  # How often the model has changed its device.
        self.lent = 0  # How many blocks of `use_params` are open.
        self._overlapping: set[Slot] | None = None
        self._loans = Loans()
        self.follow_host: Callable[[], None] | None = None

    def refresh(self) -> "Weights":
        """Follow the user's model, whose variables may be added, replaced or frozen at any time."""
        self.settle()
        source = self.backend.variables()
        if source is self._source:
            return self
        # A tuple that comes again is known to be the same, which a list is not.
        listed, self._source = list(source), source if type(source) is tuple else None
        if len(listed) == len(self._listed) and all(map(_same, listed, self._listed)):
            return self
        known = [SLOTS.get(id(handle)) for _, handle, _ in listed]
        taken = {slot.key for slot in known if slot is not None}
        # New dicts, because tapes hold the old ones.
        self.paths, self.slots, self.kinds = {}, {}, {}
        for path, handle, kind in listed:
            slot = SLOTS.get(id(handle))
            if slot is None:
                key = (self.owner, path)
                while key in taken:
                    key = (self.owner, key[1] + "'")
                slot = SLOTS[id(handle)] = Slot(handle, key)
            self.paths[path] = slot
            self.slots.setdefault(slot, path)
            self.kinds.setdefault(slot, kind)
        self._listed = listed
        self._overlapping = None
        self.trainable, self.frozen = self.of_kind("trainable"), self.of_kind("frozen")
        self.statistics = [
            slot for slot in self.of_kind("buffer") if self.read(slot).size <= _MAX_STATISTIC
        ]
        return self

    def of_kind(self, *kinds: str) -> list[Slot]:
        return [slot for slot, kind in self.kinds.items() if kind in kinds]

    def read(self, slot: Slot) -> Array:
        return self.backend.read(slot.handle)

    # Gradients

    def gradient(self, slot: Slot) -> Array | None:
        if self.backend.keeps_gradients:
            return self.backend.held_gradient(slot.handle)
        return slot.gradient

    def set_gradient(self, slot: Slot, array: Array | None) -> None:
        if self.backend.keeps_gradients:
            self.backend.hold_gradient(slot.handle, array)
        else:
            slot.gradient = array

    def accumulate(self, gradients: Iterable[tuple[Any, Any]]) -> None:
        """A step's first gradient stays in the framework's memory; sums go to the flat buffer."""
        for handle, tensor in gradients:
            if (slot := SLOTS.get(id(handle))) is None:  # Made during the forward pass.
                self.refresh()
                slot = SLOTS[id(handle)]
            array = self.backend.as_array(tensor)
            if slot.gradient is not None:
                total = self._gather(slot, slot.gradient)
                total += moved(array, device_of(total))
                array = total
            slot.gradient = array

    def _gather(self, slot: Slot, gradient: Array) -> Array:
        """The gradient, moved to the slot's segment of the flat buffer."""
        xp = module_of(gradient)

        def fits(each: Slot, shape: tuple[int, ...]) -> bool:
            return isinstance(each.segment, xp.ndarray) and each.segment.shape == shape

        if not fits(slot, gradient.shape):
            values = {each: self.read(each) for each in self.of_kind("trainable")}
            values[slot] = gradient
            wanted = {each: value for each, value in values.items() if not fits(each, value.shape)}
            views = segments([value.size for value in wanted.values()], xp)
            for (each, value), view in zip(wanted.items(), views, strict=True):
                each.segment = view.reshape(value.shape)
        segment: Array = slot.segment
        if gradient is not segment:
            segment[...] = gradient
        return segment

    # The optimizer

    def step(self, optimizer: Callable[..., Any]) -> list[str]:
        """Apply and clear the gradients. If any aren't finite, only clear them, and name those."""
        backend = self.backend
        for slot in self.slots:
            if slot.host is not None:
                slot.host.refuse_step()
        for slot in self.frozen:
            self.set_gradient(slot, None)
        if not devices.HAS_CUPY:
            return self._step(optimizer)
        backend.fence()
        with devices.selected(backend.gpu_id):
            return self._step(optimizer)

    def _step(self, optimizer: Callable[..., Any]) -> list[str]:
        backend = self.backend
        is_free = backend.in_place and not self.overlapping() and not Tape.reading_any(self.slots)
        if not (is_free and is_fused(optimizer) and (found := located(self))):
            return self._step_arrays(optimizer)
        self._loans.cancel()
        return self._finish(found[0], step_tensors(optimizer, found[1], backend._pool))

    def _step_arrays(self, optimizer: Callable[..., Any]) -> list[str]:
        slots, gradients = [], []
        for slot in self.trainable:
            if (gradient := self.gradient(slot)) is not None and gradient.size:
                slots.append(slot)
                gradients.append(gradient)
            elif gradient is not None:
                self.set_gradient(slot, None)
        if not slots:
            return []
        backend, handles = self.backend, [slot.handle for slot in slots]
        values = backend._read_all(handles)
        updates = [self._update(optimizer, *x) for x in zip(slots, values, gradients, strict=True)]
        self._loans.cancel()
        if not isinstance(optimizer, Optimizer):
            optimizer = self._loans.through(optimizer)
        refused = step(optimizer, updates, backend._pool)
        is_simple = not backend.in_place and not Tape.reading_any(self.slots)
        if not refused and is_simple and all(value.dtype == FLOAT32 for value in values):
            backend._write_all(handles, [update.result for update in updates])
        elif not refused:
            for slot, value, update in zip(slots, values, updates, strict=True):
                if update.result is not value:
                    self._store(slot, value, update.result, update.weights)
        return self._finish(slots, refused)

    def _finish(self, slots: list[Slot], refused: list[Key]) -> list[str]:
        self.backend.fence()
        for slot in slots:
            self.set_gradient(slot, None)
        if refused:
            return [self.slots[slot] for slot in slots if slot.key in refused]
        self.backend.changed([slot.handle for slot in slots])
        return []

    def settle(self) -> None:
        """Take over what an optimizer function has done to the weights since it returned."""
        if self.follow_host is not None:
            self.follow_host()
        if not self._loans:
            return
        slots = {slot.key: slot for slot in self.slots}
        changed = [(slots[key], array) for key, array in self._loans.changes() if key in slots]
        for slot, array in changed:
            value = self.read(slot)
            self._store(slot, value, aligned_copy(array.reshape(value.shape)), value)
        self.backend.changed([slot.handle for slot, _ in changed])

    def _update(self, optimizer: Any, slot: Slot, value: Array, gradient: Array) -> Update:
        if gradient.shape != value.shape:
            raise ShimError(
                f"{self.slots[slot]!r} has shape {value.shape}, but its gradient has shape "
                f"{gradient.shape}. Resize weights between steps, not within one."
            )
        gradient = moved(gradient, device_of(value))
        if not is_plain(gradient):
            if gradient.dtype.kind == "c":
                raise ShimError(
                    f"{self.slots[slot]!r} is complex, and Thinc's optimizers take real weights. "
                    "Store it as pairs of floats."
                )
            gradient = self._gather(slot, gradient)
        if self.backend.in_place and slot in self.overlapping():
            if not can_overwrite(self.backend, slot):
                raise ShimError(
                    f"{self.slots[slot]!r} shares its memory with another weight, and a pending "
                    "backprop still needs that memory. Tie them by using one parameter for both."
                )
            value = aligned_copy(value, FLOAT32)
            return Update(slot.key, value, gradient, value.copy())
        if not is_plain(value):
            value = slot.float32(value)
            return Update(slot.key, value, gradient, value)
        # Only the fused step is sure not to fail between one tensor and the next.
        if can_overwrite(self.backend, slot) and is_fused(optimizer):
            return Update(slot.key, value, gradient, value)
        result = aligned_empty(value.shape, FLOAT32, device_of(value))
        return Update(slot.key, value, gradient, result)

    def overlapping(self) -> set[Slot]:
        """Weights that are views of one another, such as a matrix and its transpose."""
        if self._overlapping is None:
            slots = self.of_kind(*PARAMETERS) if self.backend.in_place else []
            self._overlapping = {slots[i] for i in overlapping([self.read(x) for x in slots])}
        return self._overlapping

    def _store(self, slot: Slot, old: Array, new: Array, start: Array) -> None:
        if slot in self.overlapping():  # Each adds its own step to the one memory.
            new = old + (new - start)
        slot.master = new if old.dtype.itemsize < FLOAT32.itemsize else None
        if old.dtype == FLOAT32 and not can_overwrite(self.backend, slot):
            replace_value(self.backend, slot, new)
        else:
            copy_value(self.backend, slot, new)

    @contextlib.contextmanager
    def using(self, params: Mapping[Key, Array]) -> Iterator[None]:
        own, other = {}, {}
        for slot in self.of_kind(*PARAMETERS):
            if slot.key in params:
                own[slot], given = self.read(slot), params[slot.key]
                shape = own[slot].shape
                if given.shape not in (shape, (own[slot].size,)):
                    raise ShimError(
                        f"use_params got shape {given.shape} for {self.slots[slot]!r}, which has "
                        f"shape {shape}. Pass the averages of this model's own optimizer."
                    )
                given = moved(given, device_of(own[slot])).reshape(shape)
                other[slot] = aligned_copy(given, own[slot].dtype)
        self.lent += bool(other)
        try:
            for slot, value in other.items():
                replace_value(self.backend, slot, value)
            self.backend.changed([slot.handle for slot in other])
            yield
        finally:
            self.lent -= bool(other)
            for slot, value in own.items():
                replace_value(self.backend, slot, value)

    # Copies

    def progress(self) -> dict[str, tuple[Key, Array | None, Array | None]]:
        """What a copy of the model needs in order to go on training."""
        slots = self.of_kind(*PARAMETERS)
        return {self.slots[slot]: (slot.key, self.gradient(slot), slot.master) for slot in slots}

    def resume(self, progress: Mapping[str, tuple[Any, Array | None, Array | None]]) -> None:
        for path, (key, gradient, master) in progress.items():
            slot = self.paths[path]
            key[0].claim()
            slot.key, slot.master = key, master
            self.set_gradient(slot, None if gradient is None else aligned_copy(gradient))


def _same(first: Variable, second: Variable) -> bool:
    return first[1] is second[1] and first[0] == second[0] and first[2] == second[2]
