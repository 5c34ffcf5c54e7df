"""Handing the mask of a padded batch to a JAX function or a module."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from thinc.types import ArgsKwargs

from thinc_shims.backend.masks import cannot_pass_mask, masked_inputs

from .calling import KEYS

# LayerNorm is left out, because it would give NaN where all features are masked.
_ACROSS_POSITIONS = ("BatchNorm", "GroupNorm", "InstanceNorm")
_SUPPLIED = (*KEYS, "rngs", "state", "inference")


def with_mask(function: Callable[..., Any], inputs: ArgsKwargs, module: Any = None) -> ArgsKwargs:
    """Arrange `(padded, mask)` for `function`, which is the `__call__` of any `module`."""
    padded, mask = inputs.args
    signature = inspect.signature(function)
    if _is_stock(module):
        return ArgsKwargs((padded,), _stock_arguments(module, signature, padded, mask))
    if _package_of(module) == "equinox":
        for layer in filter(_takes_mask, getattr(module, "layers", ())):
            raise cannot_pass_mask(module, layer)
    return masked_inputs(signature.parameters.values(), padded, mask, _SUPPLIED)


def _package_of(module: Any) -> str:
    """Name the package whose code a call of the module runs."""
    owners = (cls for cls in type(module).__mro__ if "__call__" in vars(cls))
    return next(owners, object).__module__.partition(".")[0]


def _is_stock(module: Any) -> bool:
    return _package_of(module) == "flax"


def _takes_mask(layer: Any) -> bool:
    """Tell whether a member of Equinox's `Sequential`, or of one inside it, takes a mask."""
    if _package_of(layer) == "equinox":  # Its `Lambda` holds a function or a module as `fn`.
        inside = [layer.fn] if hasattr(layer, "fn") else getattr(layer, "layers", ())
        if any(map(_takes_mask, inside)):
            return True
    return callable(layer) and "mask" in inspect.signature(layer).parameters


def _stock_arguments(
    module: Any, signature: inspect.Signature, padded: Any, mask: Any
) -> dict[str, Any]:
    if "seq_lengths" in signature.parameters:
        lengths = mask.sum(axis=1)
        return {
            "seq_lengths": lengths,
            "keep_order": True,
            "time_major": False,
            "return_carry": False,
        }
    if "inputs_q" in signature.parameters:
        # NNX's attention refuses to run until it is told.
        decode = {"decode": False} if "decode" in signature.parameters else {}
        return {"mask": mask[:, None, None, :], **decode}
    if any(cls.__name__ in _ACROSS_POSITIONS for cls in type(module).__mro__):
        return {"mask": jnp.broadcast_to(mask[:, :, None], padded.shape)}
    for layer in getattr(module, "layers", ()):
        if not inspect.isroutine(layer) and _wants_mask(layer, padded, mask):
            raise cannot_pass_mask(module, layer)
    return {}


def _wants_mask(layer: Any, padded: Any, mask: Any) -> bool:
    signature = inspect.signature(layer.__call__)
    if _is_stock(layer):
        return bool(_stock_arguments(layer, signature, padded, mask))
    return "mask" in signature.parameters
