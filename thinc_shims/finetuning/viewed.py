"""Making one of Thinc's own shims obey its weights' settings."""

from collections.abc import Mapping
from typing import Any

from thinc.shims import Shim

from thinc_shims.arrays import Array
from thinc_shims.optimizers.groups import DEFAULT_GROUP, ParamGroup, drop_state, in_group
from thinc_shims.optimizers.step import check_group, refuse_optimizer
from thinc_shims.shims.settings import Settings
from thinc_shims.shims.views import SETTINGS, view_of

from .native import step_rows


def keep_settings(shim: Shim, settings: Settings) -> None:
    """Have a shim obey its view's settings, also in its copies and pickles."""
    vars(shim).update({SETTINGS: settings, "finish_update": _FinishUpdate(shim)})


class _FinishUpdate:
    """A stand-in for a shim's method, which still takes the step."""

    def __init__(self, shim: Shim) -> None:
        self.shim = shim

    def __call__(self, optimizer: Any) -> None:
        if not callable(optimizer):
            refuse_optimizer(optimizer)
        shim, groups = self.shim, {}
        if (view := view_of(shim)) is not None:
            weights = view.weights
            for slot, group in weights.groups().items():
                check_group(optimizer, group, weights.slots[slot])
                groups[weights.slots[slot]] = group
                if group.sparse:  # Thinc's shim takes only a dense gradient.
                    weights.set_gradient(slot, weights.gradient(slot))
            for slot in weights.frozen:
                weights.set_gradient(slot, None)
                if (path := weights.slots[slot]) in weights.settings.frozen:
                    drop_state(optimizer, (shim.id, path))
        type(shim).finish_update(shim, _InGroups(optimizer, groups))


class _InGroups:
    """An optimizer that steps each weight in the group of its path."""

    def __init__(self, optimizer: Any, groups: Mapping[str, ParamGroup]) -> None:
        self.optimizer, self.groups = optimizer, groups

    def __call__(self, key: Any, weights: Array, gradient: Array) -> tuple[Array, Array]:
        group = self.groups.get(key[1], DEFAULT_GROUP)
        if group.sparse:
            return step_rows(self.optimizer, key, weights, gradient, group), gradient
        with in_group(self.optimizer, group):
            return self.optimizer(key, weights, gradient)
