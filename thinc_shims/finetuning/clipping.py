"""Clipping by the norm of all of a tree's gradients."""

import math
import numbers
import warnings
from collections.abc import Sequence

from thinc.model import Model

from thinc_shims import tree
from thinc_shims.arrays import Array, are_finite
from thinc_shims.distributed.parallel import average_gradients
from thinc_shims.errors import UNCHANGED, ShimError
from thinc_shims.hosting.checks import refuse_hosted
from thinc_shims.interrupts import uninterrupted
from thinc_shims.optimizers.step import squared_norm
from thinc_shims.tree import Weight

from .matching import check_model


def clip_grad_norm(model: Model, max_norm: float) -> float:
    """Scale all gradients down to a joint norm of `max_norm`, and return their norm before that.

    Call it between the last backprop and `finish_update`. If the norm is not finite, the whole
    model skips that update. In a `DataParallel` it first averages the gradients over the ranks, so
    every rank must call it.
    """
    check_model(model)
    if isinstance(max_norm, bool) or not isinstance(max_norm, numbers.Real) or not max_norm > 0:
        raise ShimError(f"max_norm must be a number above 0, not {max_norm!r}.")
    for _, problem in tree.hidden_weights(model):
        raise ShimError(f"Can't clip the gradients: {problem}")
    weights = [x for x in tree.named_weights(model, ("trainable",)) if x.kind == "trainable"]
    refuse_hosted(weights, "Clip them in the host")
    is_skipped = average_gradients(weights)
    with uninterrupted():
        found = {x: values for x in weights if (values := x.gradient_values()) is not None}
        for weight, values in found.items():
            if values.dtype.kind == "c":
                raise ShimError(f"{weight.path!r} is complex, and can't be clipped. {UNCHANGED}")
        norm = math.nan if is_skipped else math.sqrt(squared_norm(list(found.values())))
        if not math.isfinite(norm):
            _skip_update(found)
        elif norm > max_norm:
            for weight in found:
                weight.scale_gradient(float(max_norm) / norm)
    return norm


def _skip_update(gradients: dict[Weight, Array]) -> None:
    """Drop all gradients, but for those of the wrapped models that have a non-finite one.

    These refuse their step themselves, and lower their loss scale if they have one.
    """
    finite = are_finite(list(gradients.values()))
    bad = [x for x, is_finite in zip(gradients, finite, strict=True) if not is_finite]
    refusing = {weight.holder for weight in bad if weight.refuses_non_finite}
    for weight in gradients:
        if weight.holder not in refusing:
            weight.set_gradient(None)
    if bad and not refusing:
        _warn(bad)


def _warn(bad: Sequence[Weight]) -> None:
    warnings.warn(
        f"The model skips a step, because the gradient of {bad[0].path!r} holds a NaN or an "
        "infinity. Check the inputs, the loss and the learning rate.",
        RuntimeWarning,
        stacklevel=4,
    )
