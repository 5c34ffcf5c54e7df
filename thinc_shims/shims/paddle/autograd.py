"""The backward pass."""

from collections.abc import Sequence
from typing import Any

import paddle

from .tensors import to_array, to_tensor


def backward(
    roots: Sequence[paddle.Tensor],
    gradients: Sequence[Any],
    sources: Sequence[paddle.Tensor],
    retain_graph: bool,
) -> list[Any]:
    """The gradient of each source, or None. Their own `grad` stays as it was.

    `paddle.grad` would miss the weights inside `recompute`, which runs its own backward pass.
    """
    pairs = [
        # A copy, because Paddle sums into the gradient that it is given.
        (root, gradient.detach().astype(root.dtype).clone())
        for root, gradient in zip(roots, gradients, strict=True)
        if gradient is not None and not root.stop_gradient
    ]
    before = _take(sources)
    try:
        if pairs:
            paddle.autograd.backward(*map(list, zip(*pairs, strict=True)), retain_graph)
    finally:
        found = _take(sources)
        for source, gradient in zip(sources, before, strict=True):
            if gradient is not None:
                source.grad = gradient
    return found


def _take(sources: Sequence[paddle.Tensor]) -> list[Any]:
    """A PyLayer may give one tensor as two gradients, so read all first, and part those."""
    taken: list[Any] = []
    addresses = set()
    for source in sources:
        gradient = source._grad_ivar()
        if gradient is not None:
            array = to_array(gradient)
            address = array.__array_interface__["data"]
            gradient = to_tensor(array.copy() if address in addresses else array)
            addresses.add(address)
        taken.append(gradient)
    for source, gradient in zip(sources, taken, strict=True):
        if gradient is not None:
            source.clear_gradient(False)  # By keyword, set_to_zero is ignored.
    return taken
