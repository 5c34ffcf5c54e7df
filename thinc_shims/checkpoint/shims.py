"""Wrapped models: what their own bytes hold, and what training adds to that."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Mapping

from thinc.model import Model

from thinc_shims.arrays import Array, aligned_copy, module_of, on
from thinc_shims.errors import LoadError, ShimError, listed
from thinc_shims.interrupts import uninterrupted
from thinc_shims.row_gradient import RowGradient, map_gradient
from thinc_shims.shims import loading, resuming
from thinc_shims.shims.base_weights import digest_of
from thinc_shims.shims.building import try_copy
from thinc_shims.shims.error_context import ErrorContext
from thinc_shims.shims.rollback import Rollback
from thinc_shims.shims.serialization import SavedShim, from_contents, holds, version_of
from thinc_shims.shims.shim import FrameworkShim, settings_of
from thinc_shims.shims.slots import Slot
from thinc_shims.shims.weights import PARAMETERS, Weights
from thinc_shims.tree import WrappedWeight

from . import sparse
from .deferred_restore import DeferredRestore
from .plan import Part, RestorePlan, Target, refusal
from .records import Reader, Record, Writer
from .settings import freezing_note, settings_notes, settings_record


class WrappedShim(Part):
    type = "shim"
    obj: FrameworkShim

    def __init__(self, shim: FrameworkShim, path: str, prefix: str, node: Model | None) -> None:
        super().__init__(shim, path)
        self.prefix = prefix  # It comes before the paths of the weights.
        self.node = node

    def own_names(self) -> list[str]:
        names = {} if self.obj.module is None else self.obj.weights.saved_paths()
        return [f"{self.prefix}/{name}" for name in names] or [self.path]

    def save(self, writer: Writer) -> Record:
        shim, prefix = self.obj, self.prefix
        if self.node is not None and DeferredRestore.on(self.node):
            raise ShimError(
                f"Can't save {prefix!r}: restored weights are waiting for it to be built. "
                "Call initialize(X) first."
            )
        _, meta, tensors, aliases = resuming.contents(shim, writer.base)
        writer.version = max(writer.version, version_of(meta))
        weights = None if shim.module is None else shim.weights
        record = {"prefix": prefix, "meta": meta, "tensors": list(tensors), "aliases": aliases}
        slots = {} if weights is None else weights.paths
        for name, array in tensors.items():
            if slots.get(name) in writer.base:
                writer.leave_out(f"{prefix}/{name}", array)
            else:
                writer.tensor(f"{prefix}/{name}", array, slots.get(name))
        if weights is None:
            return record
        writer.has_other_weights |= weights.swaps > 0
        gradients: Record = {}
        masters, groups = {}, weights.groups()
        for slot in weights.of_kind(*PARAMETERS):
            local = weights.slots[slot]
            name = f"{prefix}/{local}"
            writer.weights[slot.key].append(name)
            is_sparse = slot in groups and groups[slot].sparse
            gradient = weights.pending_gradient(slot) if is_sparse else weights.gradient(slot)
            if isinstance(gradient, RowGradient):
                gradients[local] = sparse.save_gradient(writer, f"{name}#gradient", gradient)
            elif gradient is not None:
                gradients[local] = save_gradient(writer, name, gradient, weights.is_view)
            if slot.master is not None:
                masters[local] = writer.tensor(f"{name}#master", slot.master)
        progress = writer.value(self.path, resuming.get_progress(shim))
        record |= {"gradients": gradients, "masters": masters, "progress": progress}
        return record | _finetuning(weights, writer)

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        shim = self.obj
        saved = read_saved(record, plan.saved)
        own = None if shim.module is None else shim.backend.name
        if saved.framework is None:
            plan.missing += self.own_names() if own else []
            return
        if own not in (None, saved.framework):
            raise refusal(self.prefix, f"it was saved from {saved.framework}, but here is in {own}")
        restoring = _Restoring(self, saved, record, plan)
        try:
            restoring.check()
        except LoadError as error:
            raise refusal(self.prefix, restoring.problem(error)) from error


def save_gradient(writer: Writer, name: str, gradient: Array, is_often_zero: bool) -> str | None:
    """Store a weight's gradient. None stands for the zeros that Thinc leaves after a step."""
    if is_often_zero and not gradient.any():
        return None
    return writer.tensor(f"{name}#gradient", gradient)


def _finetuning(weights: Weights, writer: Writer) -> Record:
    """Record the settings, and which weights are no longer those of the base."""
    found = [WrappedWeight("", weights, slot) for slot in weights.of_kind(*PARAMETERS)]
    record = settings_record(weights.settings, (x.name for x in found), with_frozen=False)
    is_tuned = record or weights.settings.frozen or writer.omits_base
    if is_tuned and (changed := [x.name for x in found if x.is_changed()]):
        record["changed"] = changed
    return record


class _Restoring:
    """All that was saved of one wrapped model, held so that it can outlast the open file."""

    def __init__(
        self, part: WrappedShim, saved: SavedShim, record: Record, plan: RestorePlan
    ) -> None:
        self.shim, self.node, self.prefix = part.obj, part.node, part.prefix
        self.saved, self.plan, self.stored_prefix = saved, plan, record["prefix"]
        read = plan.saved.read
        self.gradients = {
            path: read(item)
            if isinstance(item, str)
            else sparse.read_gradient(plan.saved, item, saved.tensors[path].shape)
            for path, item in record["gradients"].items()
            if item is not None
        }
        self.zero_gradients = record["gradients"].keys() - self.gradients.keys()
        self.settings, self.changed = record.get("settings", {}), set(record.get("changed", ()))
        self.digests: dict[Slot, str] = {}  # Those of the unchanged weights, before the restore.
        self.masters = {path: read(name) for path, name in record["masters"].items()}
        self.progress = plan.saved.value(record["progress"])
        self.targets: dict[str, Target] = {}
        self.loaded: loading.LoadResult | None = None  # The outcome, once the weights are in.
        self._rollback: Rollback | None = None

    def problem(self, error: LoadError) -> str:
        return str(error).replace("Can't load '", f"Can't load '{self.prefix}/")

    def check(self) -> None:
        if self.shim.module is not None:
            self._check_base(self.shim.weights)
        shim, saved, plan = self.shim, self.saved, self.plan
        if resuming.ignores_callback(shim, saved):
            plan.unused.append(f"{self.prefix}#serialize_model")
        if resuming.uses_callback(shim, saved):
            return self._plan_own_code(None if shim.module is None else shim.weights)
        if shim.module is None:
            self.loaded = resuming.rebuild_model(shim, saved)
            weights, found = self.loaded.weights, self.loaded.plan
            assert weights is not None and found is not None
            weights.refresh()
        else:
            weights = shim.weights
            if shim.backend.is_lazy():
                trial = try_copy(shim.backend)
                weights = loading.built(
                    saved, weights if trial is None else Weights(trial, shim.id, settings_of(shim))
                )
                is_whole = saved.tensors.keys() <= weights.paths.keys()
                if weights.backend.is_lazy() and not is_whole and self.node is not None:
                    return self._defer(self.node)
            if loading.needs_hooks(saved, weights):
                return self._plan_own_code(weights)
            found = loading.make_plan(saved, weights, strict=False, rebuilt=False)
            if found.extra:  # It runs the model's own code, which may refuse.
                old = copy.deepcopy(weights.backend.extra_state())
                plan.attempt(self.prefix, weights.backend.set_extra_state, found.extra, old)
        self._report(weights, found)
        self._aim({path: slot for slot, path in found.sources.items()})
        plan.change(self._apply)
        plan.closing.append(self._mark_seeded)

    def _check_base(self, weights: Weights) -> None:
        """Refuse another base, and note the weights' values in order to tell later what changed."""
        saved = self.saved
        # A lazy model would make up a weight that it lacks, and a model's own code would miss it.
        needs_all = weights.backend.is_lazy() or loading.needs_hooks(saved, weights)
        self.saved = loading.on_base(saved, weights, needs_all)
        self.digests = {
            slot: digest_of(weights.read(slot))
            for slot in weights.of_kind(*PARAMETERS)
            if slot.changed is not True and weights.slots[slot] not in saved.left_out
        }

    def _mark_changed(self, weights: Weights, sources: Mapping[Slot, str]) -> None:
        for slot in weights.of_kind(*PARAMETERS):
            source = sources.get(slot, weights.slots[slot])
            before = self.saved.left_out.get(source, self.digests.get(slot))
            if source in self.saved.left_out and self._rollback is None:
                continue  # Only the model's own code could have touched it.
            if source in self.changed or before is None or before != digest_of(weights.read(slot)):
                slot.changed = True

    def _report(self, weights: Weights, found: loading.LoadPlan) -> None:
        plan, sources = self.plan, {x: y for x, y in found.sources.items() if x in weights.slots}
        plan.missing += [f"{self.prefix}/{path}" for path in found.missing]
        plan.unused += [f"{self.prefix}/{path}" for path in found.unused]
        plan.matched += [f"{self.prefix}/{weights.slots[slot]}" for slot in sources]
        if found.rounded:
            plan.notes.append(f"{self.prefix!r} has narrower floats than it was saved with.")
        plan.notes += self._differing_settings(weights, sources)

    # Where the model's own code loads it, only running that code tells whether the data fits.

    def _plan_own_code(self, weights: Weights | None) -> None:
        paths = {} if weights is None else weights.paths
        self._aim({path: paths.get(path) for path in self.saved.tensors})
        self.plan.attempt(self.prefix, lambda step: step(), self._run_own_code, self._undo)
        self.plan.change(self._apply)
        self.plan.closing.append(self._mark_seeded)

    def _run_own_code(self) -> None:
        shim, saved = self.shim, self.saved
        weights = None if shim.module is None else shim.weights
        self._rollback = None if weights is None else Rollback(weights)
        has_callback = resuming.uses_callback(shim, saved)
        try:
            if has_callback:
                weights = resuming.load_callback(shim, weights, saved)
            assert weights is not None
            loading.built(saved, weights)
            if has_callback and saved.has_extra and holds(weights, saved):
                found = loading.unchanged(saved, weights)  # The callback has run any hooks.
            elif loading.needs_hooks(saved, weights):
                found = loading.run_hooks(saved, weights, strict=False, rebuilt=False)
            else:
                found = loading.overwrite(saved, weights)
        except LoadError as error:
            raise LoadError(self.problem(error)) from error
        if self.plan.strict and (found.missing or found.unused):
            raise LoadError(
                f"{loading.differences(found.missing, found.unused)} To restore the rest, pass "
                "strict=False"
            )
        self.loaded = loading.LoadResult(weights, plan=found)
        self._report(weights, found)
        made = [weights.slots[x] for x in weights.trainable if x not in found.sources]
        if made := [path for path in made if path not in found.missing]:
            self.plan.notes.append(
                f"The loading code of {self.prefix!r} made {listed(made)} from other tensors, so "
                "the saved optimizer state and gradients don't apply to these."
            )

    def _undo(self) -> None:
        if self._rollback is not None:
            self._rollback.undo()

    def _differing_settings(self, weights: Weights, sources: Mapping[Slot, str]) -> list[str]:
        """Describe any freezing, groups or modes that differ from the saved ones.

        These are the script's to set, and a script that resumes may skip that step.
        """
        if not self.plan.strict:
            return []
        sources = {x: path for x, path in sources.items() if weights.kinds.get(x) in PARAMETERS}
        frozen = set(self.saved.frozen)
        each = (
            freezing_note(f"{self.prefix}/{path}", path in frozen, weights.kinds[slot] == "frozen")
            for slot, path in sources.items()
        )
        names = {weights.slots[slot]: path for slot, path in sources.items()}
        notes = next(filter(None, each), [])
        notes += settings_notes(self.prefix, self.settings, settings_of(self.shim), names)
        kept = loading.kept_state_notes(self.saved, weights.backend)
        notes += [f"{self.prefix!r} has {note}" for note in kept]
        if self.progress.get("evaluating", now := weights.internals.evaluating_layers()) != now:
            notes.append(
                f"{self.prefix!r} was saved with other layers in eval mode than it has here. "
                "To go on as before, set their modes again."
            )
        return notes

    def _aim(self, slots: dict[str, Slot | None]) -> None:
        for path, slot in slots.items():
            name = f"{self.stored_prefix}/{path}"
            self.targets[path] = self.plan.target(name, f"{self.prefix}/{path}", slot)

    def _defer(self, node: Model) -> None:
        def apply() -> None:
            with uninterrupted(), ErrorContext(self.shim):
                self._check_base(self.shim.weights)  # It may have been changed since.
                sources = self._apply(strict=self.plan.strict)
            self._mark_seeded()
            for note in self._differing_settings(self.shim.weights, sources):
                warnings.warn(note, stacklevel=1)

        self._aim(dict.fromkeys(self.saved.tensors))
        self.plan.deferred += [f"{self.prefix}/{path}" for path in self.saved.tensors]
        self.plan.change(DeferredRestore, node, self.shim, apply)

    def _apply(self, strict: bool = False) -> dict[Slot, str]:
        """Put everything in place, and return the saved path that each variable came from."""
        shim, saved, progress = self.shim, self.saved, self.progress
        loaded = self.loaded or resuming.load_weights(shim, saved, strict)
        weights, found = loaded.weights, loaded.plan
        assert weights is not None and found is not None
        resuming.finish_load(shim, weights, saved)
        loading.drop_gradients(weights.refresh(), found.missing)
        self._mark_changed(weights, found.sources)
        self._rollback = None
        if self.node is not None:
            DeferredRestore.cancel(self.node)
        for slot, path in found.sources.items():
            if path not in self.targets or slot not in weights.slots:  # It may have been tied.
                continue
            xp = module_of(weights.read(slot))
            if path in self.masters:
                slot.master = on(xp, self.masters[path])
            if path in self.gradients and weights.kinds[slot] == "trainable":
                gradient = map_gradient(aligned_copy, self.gradients[path])
                weights.set_gradient(slot, map_gradient(functools.partial(on, xp), gradient))
            elif path in self.zero_gradients and weights.kinds[slot] == "trainable":
                weights.set_gradient(slot, xp.zeros_like(weights.read(slot)))
            self.targets[path].found(slot.key, xp)
        dropout = None if self.node is None else self.node.attrs.get("dropout_rate")
        resuming.set_progress(shim, progress, dropout)
        return found.sources

    def _mark_seeded(self) -> None:
        resuming.mark_seeded(self.shim, self.progress["random"])


def read_saved(record: Record, reader: Reader) -> SavedShim:
    names = {path: f"{record['prefix']}/{path}" for path in record["tensors"]}
    left_out = {path: reader.digest(x) for path, x in names.items() if x in reader.left_out}
    arrays = {path: reader.read(name) for path, name in names.items() if path not in left_out}
    forms, aliases = {path: reader.info(name) for path, name in names.items()}, record["aliases"]
    saved = from_contents(record["meta"], forms, aliases, lambda x: arrays[aliases.get(x, x)])
    return dataclasses.replace(saved, left_out=left_out)
