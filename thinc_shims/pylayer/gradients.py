"""Checking what a PyLayer's `backward` takes and returns."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from thinc_shims import pytree
from thinc_shims.errors import ShimError
from thinc_shims.pytree import TreeDef, is_placeholder

from .ops import TensorOps, TensorSpec


def check_signature(op: Any, count: int) -> None:
    """Refuse a `backward` that doesn't take `ctx` and `count` gradients."""
    signature = inspect.signature(op.backward)
    try:
        signature.bind(None, *[None] * count)
    except TypeError:
        raise ShimError(
            f"{op.__name__}.forward returned {count} tensor(s), but its backward takes "
            f"{signature}. Give backward ctx and one parameter for each returned tensor, "
            "non-differentiable ones included."
        ) from None


def checked(
    op: Any,
    ops: TensorOps,
    arguments: TreeDef,
    inputs: Sequence[TensorSpec],
    result: Any,
) -> list:
    """Check what `backward` returned, and list a gradient or None for each input tensor."""
    method = f"{op.__name__}.backward"
    gradients = []
    for (name, gradient), spec in zip(_paired(method, arguments, result), inputs, strict=True):
        if gradient is not None:
            if not ops.is_tensor(gradient):
                raise ShimError(
                    f"{method} returned a {type(gradient).__name__} as the gradient of {name}. "
                    "Return a tensor of the same framework, or None."
                )
            shape = ops.spec(gradient).shape
            if not _fits(shape, spec.shape):
                raise ShimError(
                    f"{method} returned a gradient of shape {shape} for {name}, which has shape "
                    f"{spec.shape}. Return the gradients in the order of forward's "
                    "parameters, and sum over any axes along which an input was broadcast."
                )
            gradient = ops.conform(gradient, spec, f"{method}'s gradient of {name}")
        gradients.append(gradient)
    return gradients


def _paired(method: str, treedef: TreeDef, result: Any) -> list[tuple[str, Any]]:
    arguments = treedef.skeleton
    names = [path for name, value in arguments.items() for path in TreeDef(value).paths(name)]
    given = list(result) if isinstance(result, (tuple, list)) else [result]
    if len(given) == len(names) and all(pytree.children(x) is None for x in given):
        for name, value in arguments.items():
            if _is_unordered(value):
                raise ShimError(
                    f"{method} returned the gradients of the dict in {name} by position, but "
                    "compilers reorder a dict's keys. Return them in a dict with the same keys."
                )
        return list(zip(names, given, strict=True))
    nested = [value for value in arguments.values() if not is_placeholder(value)]
    if len(arguments) == len(nested) == 1 and len(given) > 1:
        given = [result]
    if len(given) != len(arguments):
        raise ShimError(
            f"{method} returned {len(given)} gradient(s), but forward got {len(names)} "
            f"tensor(s): {', '.join(names)}. Return one gradient or None for each tensor, "
            "and nothing for the other arguments."
        )
    pairs = []
    for (name, value), gradient in zip(arguments.items(), given, strict=True):
        try:
            pairs += TreeDef(value).match(gradient, name)
        except ShimError:
            raise ShimError(
                f"{method} returned a gradient for {name} with another number of items, or "
                f"other keys, than {name} has. Give it the structure of that argument, with one "
                f"gradient or None for each tensor. The tensors are {', '.join(names)}."
            ) from None
    return pairs


def _is_unordered(value: Any) -> bool:
    items = pytree.children(value)
    if items is None:
        return False
    holders = [item for item in items.values() if pytree.leaves(item, is_placeholder)]
    return (isinstance(value, Mapping) and len(holders) > 1) or any(map(_is_unordered, holders))


def _fits(shape: Any, other: Any) -> bool:
    if shape is None or other is None:
        return True
    return len(shape) == len(other) and all(
        a is None or b is None or a == b for a, b in zip(shape, other, strict=True)
    )
