"""One wrapped model's part in loading plain arrays into a tree, in steps that the tree orders."""

import contextlib
from collections.abc import Hashable, Iterator

import numpy

from thinc_shims.backend.contract import SAVED
from thinc_shims.errors import UNCHANGED, LoadError

from . import loading
from .building import try_copy
from .rollback import Rollback
from .serialization import SavedShim
from .shim import FrameworkShim
from .turns import Turn
from .weights import Weights


class ArrayLoad:
    """The arrays that go to one model, by its own paths. The model keeps all its other state.

    `check` changes nothing, `undo` takes back `run_own_code`, and `finish` is for good. Both that
    write do so in the mode of an update, in which a LoRA layer has its adapter unmerged.
    """

    def __init__(self, prefix: str, shim: FrameworkShim) -> None:
        self.prefix, self.shim, self.weights = prefix, shim, shim.weights
        self.arrays: dict[str, numpy.ndarray] = {}
        self.plan: loading.LoadPlan | None = None
        self._planned = self.weights  # For a lazy model, this becomes a copy that has been built.
        self._known = len(self.weights.paths)
        self._rollback: Rollback | None = None

    def paths(self) -> list[str]:
        """List the paths of the variables that are saved, as they will be after the load."""
        return list(self._planned.saved_paths())

    def has(self, path: str) -> bool:
        return path in self.weights.paths and self.weights.kinds[self.weights.paths[path]] in SAVED

    def identity(self, path: str) -> Hashable:
        """Return a value that is equal for all paths of a variable, in any wrapped model."""
        return self.weights.paths[path] if self.has(path) else (self, path)

    def missing(self) -> list[str]:
        return self.paths() if self.plan is None else self.plan.missing

    def check(self) -> None:
        """Make the plan, unless only the model's own code can tell whether the arrays fit."""
        if not self.arrays:
            return
        with self._turn():
            if self.weights.swaps:
                raise LoadError(
                    "Can't load inside use_params, whose end would bring the old weights back. "
                    f"Load before or after it. {UNCHANGED}"
                )
            saved, weights = self._saved(), self.weights
            if weights.backend.is_lazy():
                if (other := try_copy(weights.backend)) is None:
                    return
                weights = loading.built(saved, Weights(other, weights.key_id))
            if not loading.needs_hooks(saved, weights):
                self.plan = loading.make_plan(saved, weights, strict=False, rebuilt=False)
                self._planned = weights

    def run_own_code(self) -> None:
        """Load a model for which `check` could make no plan."""
        if not self.arrays or self.plan is not None:
            return
        with self._turn():
            saved, weights = self._saved(), self.weights
            self._rollback = Rollback(weights)
            loading.built(saved, weights)
            with loading.apart_from_host(weights), weights.internals.updating():
                if loading.needs_hooks(saved, weights):
                    self.plan = loading.run_hooks(saved, weights, strict=False, rebuilt=False)
                else:
                    self.plan = loading.overwrite(saved, weights)

    def check_built(self, strict: bool) -> None:
        """Refuse to leave weights unmade, unless they are clearly not among the arrays."""
        weights, unused = self._planned, self.plan.unused if self.plan else []
        is_half_built = len(weights.paths) != self._known
        is_unfinished = (strict or is_half_built) and weights.internals.awaits_weights()
        if is_unfinished or (unused and weights.backend.is_lazy()):
            found = loading.differences([], [self.prefix + path for path in unused])
            advice = f"{found} {loading.UNBUILT}".lstrip()
            raise LoadError(f"{self.shim.label}: {advice}{UNCHANGED}")

    def undo(self) -> None:
        if self._rollback is not None:
            with Turn(self.weights):
                self._rollback.undo()

    def finish(self) -> None:
        if (plan := self.plan) is None:
            return
        with self._turn():
            weights = self.weights
            if self._planned is not weights:
                loading.built(plan.saved, weights)
                plan = loading.make_plan(plan.saved, weights, strict=False, rebuilt=False)
            if self._rollback is None:
                with weights.internals.updating():
                    loading.apply(plan, weights, rebuilt=False)
            loading.drop_gradients(weights, plan.missing)
            self.shim._clean_statistics = None
            weights.flush()  # A host takes the new values over.

    def _saved(self) -> SavedShim:
        return SavedShim(self.weights.backend.name, has_extra=False).holding(self.arrays)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Keep other threads from the model, and give errors the paths of the tree."""
        with self.shim._loading(), Turn(self.weights):
            self.weights.backend.fence()
            try:
                yield
            except LoadError as error:
                error.args = (str(error).replace("Can't load '", f"Can't load '{self.prefix}"),)
                raise
            self.weights.backend.fence()
