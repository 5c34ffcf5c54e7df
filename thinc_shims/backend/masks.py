"""Handing the mask of a padded batch to a model of the user's own."""

import inspect
from collections.abc import Callable
from typing import Any

from thinc_shims.errors import ShimError

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def call_masked(function: Callable[..., Any], signature_of: Any, padded: Any, mask: Any) -> Any:
    """Call `function` with the mask where the signature of `signature_of` asks for it.

    `signature_of` may be the model's `forward`, for example.

    The mask goes to a parameter named `mask`, or else comes second. A model that takes one
    argument works on each position alone, and gets none.
    """
    parameters = inspect.signature(signature_of).parameters
    if "mask" in parameters and parameters["mask"].kind is not inspect.Parameter.POSITIONAL_ONLY:
        return function(padded, mask=mask)
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds or sum(kind in POSITIONAL for kind in kinds) > 1:
        return function(padded, mask)
    return function(padded)


def cannot_pass_mask(container: Any, layer: Any) -> ShimError:
    return ShimError(
        f"A {type(container).__name__} can't pass the mask on to its {type(layer).__name__}. "
        "Write a model that takes (padded, mask), or wrap each layer alone."
    )
