"""Giving parts of a tree their own learning rate or decay, and freezing them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from thinc.model import Model

from thinc_shims import tree
from thinc_shims.arrays import is_float
from thinc_shims.errors import UNCHANGED, ShimError
from thinc_shims.hosting.checks import refuse_hosted
from thinc_shims.interrupts import uninterrupted
from thinc_shims.optimizers.groups import checked_settings
from thinc_shims.shims.slots import Slot
from thinc_shims.shims.turns import Turn
from thinc_shims.shims.views import view_of
from thinc_shims.shims.weights import Weights
from thinc_shims.tree import NativeWeight, Weight

from .matching import Match, matched, matching
from .native import own_settings
from .viewed import keep_settings


def param_group(
    model: Model,
    match: Match,
    *,
    lr_scale: float | None = None,
    L2: float | None = None,
    sparse: bool | None = None,
) -> Model:
    """Change how `finish_update` steps the weights whose paths match, and return the model.

    A setting that is None stays as it is, and any other replaces that of an earlier call.

    match: A glob, or a list of them, over the paths of `parameters(model)`.
    lr_scale: The factor on the optimizer's learning rate.
    L2: The weight decay, in place of the optimizer's.
    sparse: Whether to step only the rows of a table that the batches have touched.
    """
    values = checked_settings(lr_scale=lr_scale, L2=L2, sparse=sparse)
    if not values:
        raise ShimError("param_group has nothing to set. Pass lr_scale, L2 or sparse.")
    weights = _trainable_parts(model, match)
    refuse_hosted(weights, "Make the group in that optimizer")
    for weight in weights if sparse else ():
        if weight.value.ndim < 2:
            raise ShimError(
                f"{weight.path!r} can't be sparse: with shape {weight.value.shape} it is no table "
                f"of rows. Match the embeddings alone. {UNCHANGED}"
            )
    with _holders(model, weights) as holders:
        for holder, slots in holders:
            holder.settings.set_group(holder.paths_of(slots), values)
        for weight in weights:
            if isinstance(weight, NativeWeight):
                own_settings(weight.holder).set_group([weight.name], values)
    return model


def freeze(model: Model, match: Match = "*") -> Model:
    """Stop training the weights whose paths match, and return the model.

    Gradients still pass through them. Each loses its pending gradient, and in the next
    `finish_update` its state in that optimizer.
    """
    return _set_frozen(model, matched(model, match), True)


def unfreeze(model: Model, match: Match = "*") -> Model:
    """Train the weights whose paths match, however they were frozen, and return the model."""
    weights = _trainable_parts(model, match)
    for weight in weights:
        if not weight.can_unfreeze():
            raise ShimError(
                f"{weight.path!r} was frozen in the model itself, and its backend has no way to "
                f"undo that. Unfreeze it there. {UNCHANGED}"
            )
    return _set_frozen(model, weights, False)


def _set_frozen(model: Model, weights: Sequence[Weight], frozen: bool) -> Model:
    refuse_hosted(weights, "Freeze or unfreeze it in the host")
    natives = [weight for weight in weights if isinstance(weight, NativeWeight)]
    with _holders(model, weights) as holders:
        for weight in natives if frozen else ():
            weight.set_gradient(None)
        for weight in natives:
            if frozen or weight.kind == "frozen":
                own_settings(weight.holder).set_frozen([weight.name], frozen)
        for holder, slots in holders:
            holder.set_frozen(slots, frozen)
    return model


def _trainable_parts(model: Model, match: Match) -> list[Weight]:
    """List the matching weights that could be trained. Each glob must match one."""
    found: dict[Weight, None] = {}
    for glob, weights in matching(model, match).items():
        usable = [x for x in weights if x.kind == "trainable" or _could_train(x)]
        if not usable:
            first = weights[0]
            why = "its layer has stop_gradient=True" if first.is_fixed else "it holds no floats"
            raise ShimError(
                f"{glob!r} matches only weights that can't be trained, such as {first.path!r}: "
                f"{why}. {UNCHANGED}"
            )
        found.update(dict.fromkeys(usable))
    return list(found)


def _could_train(weight: Weight) -> bool:
    return not weight.is_fixed and (is_float(weight.value.dtype) or weight.value.dtype.kind == "c")


@contextlib.contextmanager
def _holders(model: Model, chosen: Sequence[Weight]) -> Iterator[list[tuple[Weights, set[Slot]]]]:
    """Yield each wrapped model with those of the weights that it has, all to this thread alone."""
    identities: set[Any] = {weight.identity for weight in chosen}
    found = {shim.weights: None for _, _, shim in tree.visible_models(model)}
    holders = [(x, slots) for x in found if (slots := identities.intersection(x.slots))]
    with uninterrupted(), contextlib.ExitStack() as stack:
        for weights, _ in holders:
            stack.enter_context(Turn(weights))
        for _, _, shim in tree.foreign_shims(model):
            if (view := view_of(shim)) and identities.intersection(view.weights.slots):
                keep_settings(shim, view.weights.settings)
        yield holders
