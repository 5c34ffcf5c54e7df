"""The backward pass."""

from collections.abc import Sequence
from typing import Any

import paddle

from ...arrays import Array
from .tensors import to_array, to_tensor


def backward(
    roots: Sequence[paddle.Tensor],
    gradients: Sequence[Any],
    inputs: Sequence[paddle.Tensor],
    weights: Sequence[paddle.Tensor],
    retain_graph: bool,
) -> tuple[list[Any], list[Array | None]]:
    """A tensor or None for each input, and an array or None for each weight.

    Their own `grad` stays as it was. `paddle.grad` would miss the weights inside `recompute`, which
    runs its own backward pass.
    """
    pairs = [
        # A copy, because Paddle sums into the gradient that it is given.
        (root, _like(root, gradient.detach()).clone())
        for root, gradient in zip(roots, gradients, strict=True)
        if gradient is not None and not root.stop_gradient
    ]
    sources = [*inputs, *weights]
    before = _take(sources)
    try:
        if pairs:
            paddle.autograd.backward(*map(list, zip(*pairs, strict=True)), retain_graph)
    finally:
        found = _take(sources)
        for source, gradient in zip(sources, before, strict=True):
            if gradient is not None:
                source.grad = to_tensor(gradient)
    return [x if x is None else to_tensor(x) for x in found[: len(inputs)]], found[len(inputs) :]


def _like(root: paddle.Tensor, gradient: paddle.Tensor) -> paddle.Tensor:
    return gradient if gradient.dtype == root.dtype else gradient.astype(root.dtype)


def _take(sources: Sequence[paddle.Tensor]) -> list[Any]:
    """A PyLayer may give one tensor as two gradients, so read all first, and part those."""
    taken: list[Any] = []
    addresses = set()
    for source in sources:
        gradient = source._grad_ivar()
        if gradient is not None:
            address, gradient = gradient.is_dense() and gradient.data_ptr(), to_array(gradient)
            gradient = gradient.copy() if address and address in addresses else gradient
            addresses.add(address)
        taken.append(gradient)
    for source, gradient in zip(sources, taken, strict=True):
        if gradient is not None:
            source.clear_gradient(False)  # By keyword, set_to_zero is ignored.
    return taken
