"""Runs on a GPU with inputs of our own making, which must be harmless and exact."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from thinc_shims.errors import ShimError

from ._compat import PassiveMode

_aten = torch.ops.aten


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        cudnn = torch.backends.cudnn
        _without_tf32(stack, torch.backends.cuda.matmul, lambda matmul: [matmul])
        _without_tf32(stack, cudnn, lambda _: [cudnn.conv, cudnn.rnn])
        stack.enter_context(BoundsChecks())
        yield


def _without_tf32(stack: contextlib.ExitStack, library: Any, operators: Any) -> None:
    try:
        changes: list[Any] = [(library, "allow_tf32", False)] if library.allow_tf32 else []
    except RuntimeError:  # From 2.9, torch refuses this flag once the user has set the newer ones.
        changes = [(each, "fp32_precision", "ieee") for each in operators(library)]
    for owner, name, value in changes:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


class BoundsChecks(PassiveMode):
    """A mode that checks indices and probabilities before the operations that take them.

    On a GPU those operations assert their ranges in the kernel, and CUDA never recovers.
    """

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.embedding.default:
            _check_bounds(args[1], 0, len(args[0]) - 1)
        elif func in (_aten.index_select.default, _aten.gather.default) and args[0].ndim:
            _check_bounds(args[2], 0, args[0].shape[args[1]] - 1)
        elif func is _aten.index.Tensor:
            for size, index in zip(args[0].shape, args[1], strict=False):
                if index is not None and index.dtype in (torch.bool, torch.uint8):
                    break  # A mask stands for several axes.
                if index is not None:
                    _check_bounds(index, -size, size - 1)
        elif func is _aten.binary_cross_entropy.default:
            _check_bounds(args[0], 0, 1)
            _check_bounds(args[1], 0, 1)
        return func(*args, **(kwargs or {}))


def _check_bounds(values: torch.Tensor, least: int, most: int) -> None:
    if not ((values >= least) & (values <= most)).all():
        raise ShimError(f"An index or probability is out of range: it must be {least} to {most}.")
