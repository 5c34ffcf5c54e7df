"""Reaching the weights of a model that one of Thinc's own shims holds.

A *view* is a shim of ours around the same model. It never runs or steps the model, and gives each
weight the optimizer key that Thinc's shim uses.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy
from thinc.shims import Shim

from thinc_shims import _thinc
from thinc_shims.framework import imported_frameworks

from .settings import Settings
from .shim import FrameworkShim, settings_of, shim_in_place
from .weights import PARAMETERS

SETTINGS = "thinc_shims_settings"
"""The attribute under which a layer or shim of Thinc's own has its weights' settings."""

_views: WeakKeyDictionary[Shim, FrameworkShim] = WeakKeyDictionary()


class ThincShimSupport:
    """What is known of Thinc's own shim for one framework, and of its subclasses."""

    def accepts(self, shim: Shim) -> bool:
        """Tell whether the shim keeps its gradients in its model, and steps by their paths."""
        raise NotImplementedError

    def is_transparent(self, shim: Shim) -> bool:
        """Tell whether the model's state, the `cfg` and the `shell` are all that it saves."""
        raise NotImplementedError

    def shell(self, shim: Shim) -> bytes | None:
        """Return what a shim that makes its own model saves besides the model's state."""
        return None

    def rebuilt(self, shim: Shim, shell: bytes, arrays: Mapping[str, numpy.ndarray]) -> Shim:
        """Return a shallow copy of the shim, which has made its model from a `shell`."""
        raise NotImplementedError

    def is_same_shell(self, first: bytes, second: bytes) -> bool:
        return first == second


def support_for(shim: Shim) -> ThincShimSupport | None:
    """Return the way into a shim that isn't ours, or None if its weights are hidden."""
    found = (framework.thinc_shim for framework in imported_frameworks())
    return next((each for each in found if each is not None and each.accepts(shim)), None)


def view_of(shim: Shim) -> FrameworkShim | None:
    """Return the view of a shim that isn't ours, or None if it shows no model."""
    module: Any = support_for(shim) and _thinc.model_in(shim)
    if module is None:
        return None
    view = _views.get(shim)
    if view is None or view.module is not module:  # Loading may replace the model.
        settings: Settings | None = vars(shim).get(SETTINGS)
        view = _views[shim] = shim_in_place(module, shim.id, settings)
        weights = view.weights
        weights.is_view = True
        frozen = settings_of(view).frozen.intersection(weights.paths)
        weights.set_frozen({weights.paths[path] for path in frozen}, True)
    view.cfg, weights = shim.cfg, view.weights
    for slot in weights.of_kind(*PARAMETERS):
        # Thinc's step leaves no trace but a gradient of zeros.
        slot.changed = slot.changed or weights.internals.held_tensors([slot.handle])[0] is not None
    return view


def describe_hidden(node: Any, shim: Shim) -> str:
    """Say that a shim of another package hides its weights."""
    return (
        f"layer {node.name!r} holds a {type(shim).__module__}.{type(shim).__name__}, whose weights "
        "can't be reached. Wrap its model with thinc_shims."
    )
