"""The variables of one wrapped model: their values, gradients and device."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any
from weakref import WeakSet

import numpy
from thinc.backends import get_current_ops

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, module_of, overlapping, segments
from thinc_shims.backend.contract import SAVED, Backend, Kind, Variable
from thinc_shims.backend.effects import Snapshot, is_statistic
from thinc_shims.backend.lookup import internals_of
from thinc_shims.backend.runtime import Runtime
from thinc_shims.devices import device_of, moved
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import guarded
from thinc_shims.optimizers.groups import DEFAULT_GROUP, ParamGroup
from thinc_shims.optimizers.sparse import RowAverages
from thinc_shims.optimizers.table import Key
from thinc_shims.row_gradient import RowGradient, map_gradient

from .deferred_updates import DeferredUpdates
from .settings import Settings, group_of
from .slots import SLOTS, KeyId, OpenTapes, Slot, Tape

PARAMETERS = ("trainable", "frozen")


class Weights:
    """The table of a wrapped model's variables, by path and by slot."""

    def __init__(self, backend: Backend, key_id: KeyId, settings: Settings | None = None) -> None:
        self.backend = backend
        self.settings = settings or Settings()
        self.internals = internals_of(backend)
        self.runtime: Runtime = self.internals.framework.runtime
        self.key_id = key_id
        self.paths: dict[str, Slot] = {}
        self.slots: dict[Slot, str] = {}  # Each has the first of its paths.
        self.kinds: dict[Slot, Kind] = {}
        self._listed: list[Variable] = []
        self._by_handle: dict[int, Slot] = {}
        self._source: Any = None  # The object in which the backend gave that list.
        self.trainable: list[Slot] = []
        self.trainable_handles: list[Any] = []
        self.step_plan: Any = None
        self.may_need_example = True  # Once its backend needs none, it isn't asked again.
        # A backend from outside may have streams to order even where there is no CuPy.
        self.needs_fence = devices.HAS_CUPY or self.internals is not backend
        self.stepped: list[Slot] | None = None  # The last `trainable` that was marked as changed.
        self.frozen: list[Slot] = []
        self.statistics: list[Slot] = []
        self.moves = 0  # How often the model has changed its device.
        self.swaps = 0  # How many blocks of `use_params` are open.
        self._overlapping: set[Slot] | None = None
        self.deferred = DeferredUpdates()
        self.tapes = OpenTapes(self)
        self.peers: WeakSet[Weights] | None = None  # The other models that share a variable.
        self.is_in_step = False  # Whether it has had a training pass since its last update.
        self.is_view = False  # Whether one of Thinc's own shims runs and steps the model.
        self._groups: tuple[Any, int, dict[Slot, ParamGroup]] = (None, 0, {})
        # A host that owns the weights sets these.
        self.follow_host: Callable[[], None] | None = None
        self.host_lock: Any = None

    def refresh(self) -> "Weights":
        """Follow the user's model, whose variables may be added, replaced or frozen at any time."""
        if self.follow_host is not None or self.deferred:
            self.flush()
        source = self.backend.variables()
        if source is self._source:
            return self
        # A tuple that comes again is known to be the same, which a list is not.
        listed, self._source = list(source), source if type(source) is tuple else None
        if self.settings.frozen and not self.internals.can_freeze:
            listed = [_frozen_if_in(self.settings.frozen, each) for each in listed]
        if len(listed) == len(self._listed) and all(map(_same, listed, self._listed)):
            return self
        known = [SLOTS.get(id(handle)) for _, handle, _ in listed]
        # A variable that has left this model keeps its key, if another model still has it.
        known += [slot for peer in self.peers or () for slot in peer.slots]
        taken = {slot.key for slot in known if slot is not None}
        before = self.paths
        # These are new dicts, because tapes hold the old ones.
        self.paths, self.slots, self.kinds = {}, {}, {}
        for path, handle, kind in listed:
            slot = SLOTS.get(id(handle))
            if slot is None:
                key = (self.key_id, path)
                while key in taken:
                    key = (self.key_id, key[1] + "'")
                slot = SLOTS[id(handle)] = Slot(handle, key)
            if path in before:  # A variable that replaces another may have been made of it.
                slot.changed = slot.changed or before[path].changed
            for other in self.tapes.watch(slot):
                self._meet(other)
                other._meet(self)
            self.paths[path] = slot
            self.slots.setdefault(slot, path)
            self.kinds.setdefault(slot, kind)
        self._listed = listed
        self._by_handle = {id(slot.handle): slot for slot in self.slots}
        self._overlapping = None
        self.trainable, self.frozen = self.of_kind("trainable"), self.of_kind("frozen")
        self.trainable_handles, self.step_plan = [slot.handle for slot in self.trainable], None
        self.statistics = [
            slot
            for slot, kind in self.kinds.items()
            if is_statistic(self.backend, slot.handle, kind)
        ]
        return self

    def _meet(self, other: "Weights") -> None:
        self.peers = WeakSet() if self.peers is None else self.peers
        self.peers.add(other)

    def of_kind(self, *kinds: str) -> list[Slot]:
        return [slot for slot, kind in self.kinds.items() if kind in kinds]

    def saved_paths(self) -> dict[str, Slot]:
        """Return every path of the variables that are saved."""
        return {path: slot for path, slot in self.paths.items() if self.kinds[slot] in SAVED}

    def read(self, slot: Slot) -> Array:
        return self.backend.read(slot.handle)

    def copy_statistics(self) -> Snapshot:
        """Take the snapshot that `is_statistic` selects, without listing the variables again."""
        copies = self.internals.copy_all([slot.handle for slot in self.statistics])
        return dict(zip(map(self.slots.__getitem__, self.statistics), copies, strict=True))

    def forget_memory(self) -> None:
        """Take note that the model's own code may have given its variables other memory."""
        self._overlapping = None

    # Settings

    def groups(self) -> dict[Slot, ParamGroup]:
        """Return the groups of the trainable weights that have any but the default one.

        The first model to finish its update steps a shared weight. So the settings of each peer
        that takes part in this step count too.
        """
        settings = self.settings
        if self.peers and (
            peers := [x for x in self.peers if x.is_in_step and x.settings.has_groups]
        ):
            return self._find_groups([self, *peers])
        if not settings.has_groups:
            return {}
        if self._groups[0] is not self.slots or self._groups[1] != settings.version:
            self._groups = (self.slots, settings.version, self._find_groups([self]))
        return self._groups[2]

    def _find_groups(self, holders: list["Weights"]) -> dict[Slot, ParamGroup]:
        groups = {
            slot: group_of([(x.settings, x.slots[slot]) for x in holders if slot in x.slots])
            for slot in self.trainable
        }
        return {slot: group for slot, group in groups.items() if group != DEFAULT_GROUP}

    def paths_of(self, slots: Collection[Slot]) -> list[str]:
        return [path for path, slot in self.paths.items() if slot in slots]

    def set_frozen(self, slots: Collection[Slot], frozen: bool) -> None:
        """Freeze or unfreeze these weights. Each that changes loses its gradient."""
        changing = [x for x in slots if (self.kinds[x] == "frozen") != frozen]
        self.internals.set_frozen([slot.handle for slot in changing], frozen)
        self.settings.set_frozen(self.paths_of(slots), frozen)
        self._source = None
        for slot in changing:
            self.set_gradient(slot, None)
        self.refresh()

    # Writing

    def mark_stepped(self) -> None:
        """Note that the trainable weights are no longer those that the model came with."""
        self.stepped = self.trainable
        for slot in self.trainable:
            slot.changed = True

    def can_overwrite(self, slot: Slot) -> bool:
        """Tell whether a variable's memory may be changed where it lies."""
        return self.backend.in_place and slot.host is None and not Tape.reading((slot,))

    def replace(self, values: Mapping[Slot, Array]) -> None:
        """Hand these arrays to their variables. Pending backprops keep the old memory."""
        self.keep_for_tapes(values.keys())
        self.internals.write_all([slot.handle for slot in values], list(values.values()))

    def compact(self) -> None:
        """Let the framework lay the weights out anew, unless they lie in a host's memory."""
        if self.needs_fence and self.follow_host is None:
            self.internals.compact()

    def keep_for_tapes(self, slots: Collection[Slot]) -> None:
        """Give the pending backprops the memory of these variables, which are to get other."""
        for tape in Tape.reading(slots):
            for slot in slots:
                if slot in tape.slots and slot not in tape.replaced:
                    tape.replaced[slot] = self.read(slot)

    def assign(self, slot: Slot, array: Array) -> None:
        """Copy `array` into a variable, in the variable's type and on its device."""
        current = self.read(slot)
        array = moved(array, device_of(current))
        if self.can_overwrite(slot):
            current[...] = array
            self.backend.write(slot.handle, current)
        else:
            self.replace({slot: aligned_copy(array, current.dtype)})

    def store(self, results: Iterable[tuple[Slot, Array, Array, Array]]) -> None:
        """Write an optimizer's results into the variables, unless its kernel has done that.

        Each is a slot, its value, and its weights in float32 before and after the step.
        """
        adopted, shared = {}, self.overlapping()
        for slot, value, before, after in results:
            if after is value:
                continue
            if slot in shared:  # Each adds its own step to the one memory.
                after = value + (after - before)
            slot.master = after if value.itemsize < FLOAT32.itemsize else None
            if value.dtype == FLOAT32 and not self.can_overwrite(slot):
                adopted[slot] = after
            else:
                self.assign(slot, after)
        self.replace(adopted)

    # Gradients

    def gradient(self, slot: Slot) -> Array | None:
        if self.backend.keeps_gradients:
            return self.backend.held_gradient(slot.handle)
        gradient = slot.gradient
        return gradient.dense() if isinstance(gradient, RowGradient) else gradient

    def stored_gradient(self, slot: Slot) -> Array | RowGradient | None:
        """Return a gradient as it is, and a sparse one with each of its rows once."""
        if self.backend.keeps_gradients:
            return self.internals.held_rows(slot.handle) or self.gradient(slot)
        if isinstance(slot.gradient, RowGradient):
            slot.gradient = slot.gradient.coalesced()
        return slot.gradient

    def pending_gradient(self, slot: Slot) -> Array | RowGradient | None:
        """Return a gradient in the form that `set_gradient` needs to go on bit for bit."""
        if self.backend.keeps_gradients:
            return self.internals.held_terms(slot.handle) or self.gradient(slot)
        return slot.gradient

    def scale_gradient(self, slot: Slot, factor: float) -> None:
        gradient = slot.gradient
        if self.backend.keeps_gradients:
            self.internals.scale_held_gradient(slot.handle, factor)
        elif isinstance(gradient, RowGradient):
            slot.gradient = gradient * factor
        elif gradient is not None:  # The framework's memory may not be written.
            slot.gradient = self._segment(slot, gradient)
            module_of(gradient).multiply(gradient, FLOAT32.type(factor), out=slot.gradient)

    def set_gradient(self, slot: Slot, array: Array | RowGradient | None) -> None:
        if not self.backend.keeps_gradients:
            slot.gradient = array
        elif type(array) is RowGradient:
            self.internals.hold_rows(slot.handle, array)
        else:
            self.backend.hold_gradient(slot.handle, array)

    def accumulate(self, gradients: Iterable[tuple[Any, Any]]) -> None:
        """Add a backward pass's gradients to those of the step.

        A step's first gradient stays in the framework's memory. Sums go to the flat buffer.
        """
        for handle, tensor in gradients:
            if (slot := self._by_handle.get(id(handle)) or SLOTS.get(id(handle))) is None:
                self.refresh()  # The forward pass has made it.
                slot = SLOTS[id(handle)]
            array = tensor if type(tensor) is numpy.ndarray else self.backend.as_array(tensor)
            if slot.gradient is None:
                pass
            elif isinstance(array, RowGradient) and isinstance(slot.gradient, RowGradient):
                array = slot.gradient + array
            else:
                total = self.gather(slot, self.gradient(slot))
                array = array.dense() if isinstance(array, RowGradient) else array
                total += moved(array, device_of(total))
                array = total
            slot.gradient = array

    def gather(self, slot: Slot, gradient: Array) -> Array:
        """Move a gradient to the slot's segment of the flat buffer, and return that segment."""
        segment = self._segment(slot, gradient)
        if gradient is not segment:
            segment[...] = gradient
        return segment

    def _segment(self, slot: Slot, gradient: Array) -> Array:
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
        return slot.segment

    # Other values

    def flush(self) -> None:
        """Take over the values that a host, or an optimizer function, has changed meanwhile."""
        if self.follow_host is not None:
            self.follow_host()
        if self.deferred:
            with guarded(), self.internals.updating():
                self._take_deferred()

    def _take_deferred(self) -> None:
        slots, results = {slot.key: slot for slot in self.slots}, []
        for key, array in self.deferred.changes():
            if key in slots:
                value = self.read(slots[key])
                results.append((slots[key], value, value, aligned_copy(array.reshape(value.shape))))
        self.store(results)
        self.backend.changed([slot.handle for slot, *_ in results])

    def overlapping(self) -> set[Slot]:
        """Find the weights that are views of one another, such as a matrix and its transpose."""
        if self._overlapping is None:
            slots = self.of_kind(*PARAMETERS) if self.backend.in_place else []
            self._overlapping = {slots[i] for i in overlapping([self.read(x) for x in slots])}
        return self._overlapping

    def swap_in(self, params: Mapping[Key, Array], own: dict[Slot, Array]) -> None:
        """Give the weights other values by optimizer key, and put their own ones into `own`."""
        other = {}
        for slot in self.of_kind(*PARAMETERS):
            if slot.key in params:
                value, given = self.read(slot), params[slot.key]
                if given.shape not in (value.shape, (value.size,)):
                    raise ShimError(
                        f"use_params got shape {given.shape} for {self.slots[slot]!r}, which has "
                        f"shape {value.shape}. Pass the averages of this model's own optimizer."
                    )
                if isinstance(given, RowAverages):
                    trained = value if slot.trained is None else slot.trained
                    given = given.dense(trained if slot.master is None else slot.float32(trained))
                given = moved(given, device_of(value)).reshape(value.shape)
                other[slot] = aligned_copy(given, value.dtype)
        if other:
            with self.internals.updating():
                own.update({slot: self.read(slot) for slot in other})
                for slot in other:
                    slot.trained = own[slot] if slot.trained is None else slot.trained
                self.swaps += 1
                self.replace(other)
                self.backend.changed([slot.handle for slot in other])
                self.compact()

    def swap_back(self, own: dict[Slot, Array]) -> None:
        """Undo `swap_in`, and empty `own`."""
        with self.internals.updating():
            self.replace(own)
        for slot, value in own.items():
            slot.trained = None if slot.trained is value else slot.trained
        self.swaps -= 1
        own.clear()

    # Copies

    def training_state(self) -> dict[str, tuple[Any, ...]]:
        """Return what a copy of the model needs in order to go on training."""
        return {
            self.slots[slot]: (slot.key, self.pending_gradient(slot), slot.master, slot.changed)
            for slot in self.of_kind(*PARAMETERS)
        }

    def resume(self, progress: Mapping[str, tuple[Any, ...]]) -> None:
        """Restore what `training_state` gave."""
        # A weight that one of Thinc's own shims holds too has that shim's plain id in its key.
        plain = {key for key, *_ in progress.values() if not isinstance(key[0], KeyId)}
        in_use = plain and plain.intersection(slot.key for slot in SLOTS.values())
        for path, (key, gradient, master, *rest) in progress.items():
            slot = self.paths[path]
            if key not in plain:
                key[0].reserve()
            slot.key, slot.master = slot.key if key in in_use else key, master
            slot.changed = rest[0] if rest else True  # The first release's pickles don't tell.
            self.set_gradient(slot, map_gradient(aligned_copy, gradient))


def _frozen_if_in(paths: Collection[str], variable: Variable) -> Variable:
    path, handle, kind = variable
    return path, handle, "frozen" if kind == "trainable" and path in paths else kind


def _same(first: Variable, second: Variable) -> bool:
    return first[1] is second[1] and first[0] == second[0] and first[2] == second[2]


def move(weights: Weights, gpu_id: devices.Device) -> None:
    """Move a model and its pending gradients to a device.

    The optimizer's state and the float32 masters follow in the next step.
    """
    backend = weights.backend
    before = backend.gpu_id
    backend.fence()
    backend.to_device(gpu_id)
    if backend.gpu_id == before:
        return
    weights.moves += 1
    for slot in weights.refresh().slots:
        slot.segment = None
        if slot.gradient is not None:
            move_here = functools.partial(moved, device=device_of(weights.read(slot)))
            slot.gradient = map_gradient(move_here, slot.gradient)


def follow_thinc(backend: Backend) -> None:
    """Move a newly wrapped model to the GPU after `require_gpu`, where Thinc's own layers go."""
    if get_current_ops().name == "cupy" and not internals_of(backend).has_chosen_device:
        move_or_warn(backend, devices.current_gpu())


def move_or_warn(backend: Backend, gpu_id: devices.Device) -> None:
    """Move a model that has no gradients yet, or else say why it stays where it is."""
    try:
        backend.to_device(gpu_id)
    except ShimError as error:
        place = "CPU" if gpu_id is None else "GPU"
        warnings.warn(
            f"{type(backend.module).__name__} won't use the {place}. {error}", stacklevel=1
        )
