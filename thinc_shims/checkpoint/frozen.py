"""Choosing the frozen weights that a checkpoint leaves out. One that is in doubt is saved."""

import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from thinc.model import Model

from thinc_shims import tree
from thinc_shims.arrays import overlapping
from thinc_shims.devices import device_of
from thinc_shims.shims import resuming
from thinc_shims.shims.shim import FrameworkShim, is_filled
from thinc_shims.shims.weights import PARAMETERS
from thinc_shims.storage.manifest import DTYPES
from thinc_shims.tree import NativeWeight, Weight, WrappedWeight

from .foreign_shims import ViewedShim
from .layers import Layer
from .plan import Part
from .shims import WrappedShim

UNTRAINED: weakref.WeakKeyDictionary[Any, list[Model]] = weakref.WeakKeyDictionary()
"""By checkpoint, models that count as frozen because the training loop passes over them."""


def base_weights(parts: Iterable[Part], untrained: Collection[Model]) -> set[Any]:
    """Return the identities of the weights that are unchanged, and frozen wherever they lie."""
    resting = {node.id for model in untrained for _, node in tree.nodes(model)}
    found: dict[Any, Weight] = {}
    kept: set[Any] = set()
    resting_shims = {id(x) for model in untrained for node in model.walk() for x in node.shims}
    for part in parts:
        is_resting = id(part.obj) in resting_shims
        part = part.wrapped() if isinstance(part, ViewedShim) else part
        if isinstance(part, Layer):
            is_resting = part.obj.id in resting
            names = filter(part.obj.has_param, part.obj.param_names)
            weights: list[Weight] = [NativeWeight(name, part.obj, name) for name in names]
        elif isinstance(part, WrappedShim) and is_filled(part.obj):
            own = part.obj.weights
            weights = [WrappedWeight("", own, slot) for slot in own.of_kind(*PARAMETERS)]
            kept.update(_always_saved(part.obj))
        else:
            continue
        for weight in weights:
            found[weight.identity] = weight
            is_frozen = weight.kind == "frozen" or is_resting
            if not is_frozen or weight.is_changed() or weight.value.dtype.name not in DTYPES:
                kept.add(weight.identity)
    return found.keys() - kept - set(_sharing_memory(list(found.values()), kept))


def _always_saved(shim: FrameworkShim) -> Iterator[Any]:
    """Yield the slots whose values a script might not be able to make again."""
    weights = shim.weights
    if resuming.has_callback(shim):  # Loading through a callback may replace any weight.
        yield from weights.slots
    hold = weights.internals.training_hold()
    # Each merge of an adapter and its undoing rounds the weight, which so drifts from its base.
    merged = set() if hold is None else set(map(id, hold.exposed_weights()))
    for slot, kind in weights.kinds.items():
        if kind not in PARAMETERS or slot.trained is not None or id(slot.handle) in merged:
            yield slot


def _sharing_memory(weights: list[Weight], kept: set[Any]) -> Iterator[Any]:
    """Yield the weights that change with a saved one, as Thinc's tied layers and views do."""
    for device in {device_of(weight.value) for weight in weights}:
        here = [weight for weight in weights if device_of(weight.value) == device]
        shared = [here[index] for index in overlapping([weight.value for weight in here])]
        saved = [weight.value for weight in shared if weight.identity in kept]
        for weight in shared:
            if len(saved) in overlapping([*saved, weight.value]):
                yield weight.identity
