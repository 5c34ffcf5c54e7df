"""Refusing a model that a host can't take, and an operation on weights that a host owns."""

import gc
from collections.abc import Iterable
from typing import Any

from thinc.model import Model

from thinc_shims import _thinc
from thinc_shims.errors import ShimError
from thinc_shims.optimizers.groups import DEFAULT_GROUP
from thinc_shims.shims.shim import FrameworkShim, active_loss_scale
from thinc_shims.tree import Weight, WrappedWeight, has_params

from .ownership import HostedParamServer, hosted_weights


def check_ready(model: Any, host_owns: bool) -> None:
    """Refuse a model that can't be hosted as it is."""
    if not isinstance(model, Model):
        raise ShimError(
            f"Can't host a {type(model).__name__}: it is not a Thinc Model. "
            "Pass another framework's model through wrap first."
        )
    for node in model.walk():  # Unlike our own walk, this meets the shim of a DataParallel.
        shims = [shim for shim in node.shims if isinstance(shim, FrameworkShim)]
        if host_owns and len(shims) < len(node.shims):
            raise ShimError(
                f"Layer {node.name!r} has a shim whose weights a host can't reach. Make it with "
                'thinc_shims.wrap, or pass owner="thinc".'
            )
        if host_owns and any(map(active_loss_scale, shims)):
            raise ShimError(
                f"Layer {node.name!r} scales its loss, and only finish_update adjusts that scale. "
                'Pass owner="thinc", or use bfloat16 without a grad_scaler.'
            )
        if not has_params(node) or any(shim.backend.is_lazy() for shim in shims):
            raise ShimError(
                f"Layer {node.name!r} has no weights yet. Call model.initialize(X) before hosting."
            )
    for weight in hosted_weights(model) if host_owns else ():
        if weight.kind == "trainable" and weight.param_group != DEFAULT_GROUP:
            raise ShimError(
                f"{weight.path!r} has settings from param_group or lr_scale, which the host's "
                'optimizer would ignore. Pass owner="thinc", or make the group in that optimizer.'
            )


def check_free(model: Model) -> None:
    """Refuse a model any of whose weights has a host that is still in use."""
    for weight in hosted_weights(model):
        if (owner := _live_owner(weight)) is not None:
            raise ShimError(
                f"{weight.path!r} already belongs to a {owner.host_name}, and a weight can't have "
                "two owners. Use that one again, call its release(), or host model.copy()."
            )


def refuse_hosted(weights: Iterable[Weight], remedy: str) -> None:
    """Refuse an operation that only `finish_update` would carry out, if a host trains a weight."""
    for weight in weights:
        if (owner := _live_owner(weight)) is not None:
            raise ShimError(
                f"{weight.path!r} belongs to a {owner.host_name}, whose optimizer trains it. "
                f'{remedy}, host the model with owner="thinc", or call release() on the host.'
            )


def _live_owner(weight: Weight) -> Any:
    """Return the claim of a weight's host. One whose host is gone is released."""
    if (owner := _owner_of(weight)) is None:
        return None
    if owner.host() is not None:
        gc.collect()  # Keras's layers are freed no other way.
    if owner.host() is not None:
        return owner
    owner.release()
    return None


def _owner_of(weight: Weight) -> Any:
    if isinstance(weight, WrappedWeight):
        return weight.slot.host
    server = _thinc.param_server(weight.holder)
    return server.owner if isinstance(server, HostedParamServer) else None
