"""Shims that aren't ours: by their weights where those are all they save, or else as bytes."""

from typing import Any

from thinc.shims import Shim

from thinc_shims.arrays import aligned_copy, module_of, on
from thinc_shims.shims import views
from thinc_shims.shims.shim import FrameworkShim
from thinc_shims.shims.weights import PARAMETERS

from .plan import Part, RestorePlan, refusal
from .records import Record, Writer
from .shims import WrappedShim, read_saved, save_gradient


class ShimPart(Part):
    obj: Shim

    def __init__(self, shim: Shim, path: str, prefix: str) -> None:
        super().__init__(shim, path)
        self.prefix = prefix


def foreign_part(shim: Shim, path: str, prefix: str, kind: str | None = None) -> ShimPart:
    """Return the part for a shim, or the one that takes a record of the type `kind`."""
    support = views.support_for(shim)
    is_viewed = support is not None and support.is_transparent(shim)
    is_viewed &= views.view_of(shim) is not None if kind is None else kind == ViewedShim.type
    return (ViewedShim if is_viewed else ForeignShim)(shim, path, prefix)


class ForeignShim(ShimPart):
    """A shim that is stored as its own bytes, with any gradients that it shows."""

    type = "foreign shim"

    def save(self, writer: Writer) -> Record:
        writer.owners[self.obj.id] = self.path
        record = {"state": writer.value(self.path, self.obj.to_bytes())}
        if (view := views.view_of(self.obj)) is not None:
            weights = view.weights
            record["gradients"] = {
                path: save_gradient(writer, f"{self.path}/{path}", gradient, is_often_zero=True)
                for slot, path in weights.slots.items()
                if weights.kinds[slot] == "trainable"
                and (gradient := weights.gradient(slot)) is not None
            }
        return record

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        shim = self.obj
        plan.owners[source] = shim.id
        plan.attempt(self.path, shim.from_bytes, plan.saved.value(record["state"]), shim.to_bytes())
        plan.matched.append(self.path)
        names = record.get("gradients", {})
        plan.change(self._set_gradients, {x: y and plan.saved.read(y) for x, y in names.items()})

    def _set_gradients(self, gradients: dict[str, Any]) -> None:
        if (view := views.view_of(self.obj)) is None:
            return
        weights = view.weights
        for slot in weights.of_kind(*PARAMETERS):
            path, value, gradient = weights.slots[slot], weights.read(slot), None
            if path in gradients and weights.kinds[slot] == "trainable":
                xp, saved = module_of(value), gradients[path]
                gradient = xp.zeros_like(value) if saved is None else on(xp, aligned_copy(saved))
            weights.set_gradient(slot, gradient)


class ViewedShim(ShimPart):
    """One of Thinc's own shims, whose model is stored as a wrapped one is."""

    type = WrappedShim.type

    def wrapped(self, view: FrameworkShim | None = None) -> WrappedShim:
        view = view or views.view_of(self.obj) or FrameworkShim(None)
        return WrappedShim(view, self.path, self.prefix, None)

    def own_names(self) -> list[str]:
        return self.wrapped().own_names()

    def _support(self) -> views.ThincShimSupport:
        support = views.support_for(self.obj)
        assert support is not None
        return support

    def save(self, writer: Writer) -> Record:
        writer.owners[self.obj.id] = self.path
        writer.version = max(writer.version, 2)
        record = self.wrapped().save(writer)
        if (shell := self._support().shell(self.obj)) is not None:
            record["shell"] = writer.value(f"{self.path}#shell", shell)
        return record

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        shim = self._with_saved_shell(record, plan)
        if (view := views.view_of(shim)) is None:
            raise refusal(self.prefix, "its shim holds no model yet. Initialize it first")
        plan.owners[source] = shim.id
        # Thinc's shim sets the mode of the whole model for each pass.
        progress = dict(record.get("progress", {}))
        progress.pop("evaluating", None)
        self.wrapped(view).check({**record, "progress": progress}, source, plan)
        plan.change(lambda: vars(self.obj).update(vars(shim), cfg=view.cfg))

    def _with_saved_shell(self, record: Record, plan: RestorePlan) -> Shim:
        """Return the shim, or a copy with a new model if it was saved with another shell.

        A model that fits is kept, because spacy-transformers rounds the config that it loads.
        """
        shim, support = self.obj, self._support()
        if "shell" not in record or (own := support.shell(shim)) is None:
            return shim
        shell = plan.saved.value(record["shell"])
        if support.is_same_shell(own, shell):
            return shim
        saved = read_saved(record, plan.saved)
        if saved.left_out:
            raise refusal(
                self.prefix,
                "its frozen weights were left out, and it lacks the config or the tokenizer that "
                "it had then. Initialize it from the same pretrained model first",
            )
        arrays = {path: saved.read(path) for path in (*saved.tensors, *saved.aliases)}
        return support.rebuilt(shim, shell, arrays)
