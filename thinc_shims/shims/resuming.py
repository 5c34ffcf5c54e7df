"""What a checkpoint reads and sets in a shim, beyond the weights and their gradients."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

from thinc_shims import rng
from thinc_shims.rng import Seeds

from . import serialization
from .error_context import ErrorContext
from .loading import LoadResult
from .serialization import SavedShim
from .shim import FrameworkShim, is_filled
from .slots import Slot
from .weights import Weights

# The rest of a loss scale is its settings.
_SCALE_STATE = ("scale", "good_steps", "is_used", "has_overflowed")


def contents(shim: FrameworkShim, unread: Collection[Slot]) -> serialization.ContainerContents:
    """Return what `to_bytes` stores, and the variables too where a callback takes their place."""
    weights = shim.weights if is_filled(shim) else None
    arguments = shim.cfg, shim.input_spec, shim._serialize_model, shim._trusts_saved_code
    with ErrorContext(shim):
        return serialization.contents(weights, *arguments, with_variables=True, unread=unread)


def has_callback(shim: FrameworkShim) -> bool:
    return shim._serialize_model is not None


def uses_callback(shim: FrameworkShim, saved: SavedShim) -> bool:
    return saved.callback is not None and shim._deserialize_model is not None


def ignores_callback(shim: FrameworkShim, saved: SavedShim) -> bool:
    """Tell whether the data has state from a callback, and the shim has no means to take it."""
    if saved.callback is None or shim._deserialize_model is not None:
        return False
    return shim._serialize_model is None or not saved.has_extra


def load_callback(shim: FrameworkShim, weights: Weights | None, saved: SavedShim) -> Weights:
    """Hand a callback its state, and return the model that it gives, without adopting that."""
    architecture = {"kind": "callback", "state": saved.callback}
    loaded = shim._load_into(weights, dataclasses.replace(saved, architecture=architecture), False)
    assert loaded.weights is not None
    return loaded.weights


def rebuild_model(shim: FrameworkShim, saved: SavedShim) -> LoadResult:
    """Make and load the model that would fill an empty slot, and leave the slot empty."""
    return shim._load_into(None, saved, strict=False)


def load_weights(shim: FrameworkShim, saved: SavedShim, strict: bool) -> LoadResult:
    return shim._load_into(shim.weights, saved, strict)


def finish_load(shim: FrameworkShim, weights: Weights, saved: SavedShim) -> None:
    """Give the shim a model that has been loaded, and the settings that were saved with it."""
    shim._hold(weights)
    shim.cfg, shim.input_spec = saved.config, saved.inputs or shim.input_spec


def get_progress(shim: FrameworkShim) -> dict[str, Any]:
    """Return the random state, loss scale, clean statistics and modes, as plain data."""
    scale = shim._loss_scale
    return {
        "random": get_rng_state(shim),
        "loss_scale": scale
        and {k: x for k, x in vars(scale.settled()).items() if k in _SCALE_STATE},
        "clean_statistics": shim._clean_statistics,
        "evaluating": shim.weights.internals.evaluating_layers(),
    }


def set_progress(shim: FrameworkShim, progress: dict[str, Any], dropout: float | None) -> None:
    """Restore what `get_progress` gave, except for the modes, which are the script's to set."""
    rng.set_model_state(shim.weights.internals, progress["random"], dropout)
    shim._clean_statistics = progress["clean_statistics"]
    if (scale := shim._loss_scale) and progress["loss_scale"]:
        vars(scale).update(progress["loss_scale"], _checks=())


def get_rng_state(shim: FrameworkShim) -> rng.State:
    """Return the model's random state, and whether it has taken the last `fix_random_seed`."""
    internals = shim.weights.internals
    if warning := internals.rng_warning():
        warnings.warn(f"{shim.label}: {warning}", stacklevel=1)
    is_seeded = Seeds.generator is None or shim._seeds is Seeds.generator
    return {**rng.get_model_state(internals), "is_seeded": is_seeded}


def mark_seeded(shim: FrameworkShim, state: rng.State) -> None:
    """Keep the next pass from seeding the model again, unless it was due to.

    Call this after the random state of the process has been restored.
    """
    shim._seeds = Seeds.generator if state["is_seeded"] else None
