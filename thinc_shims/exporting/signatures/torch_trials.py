"""Keeping trials with odd sizes and values from doing lasting harm in torch."""

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import ShimError

_aten = torch.ops.aten


class Passive(TorchDispatchMode):
    """Sees each operation, and lets `torch.cond` and `torch.compile` work as they do without it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or the compiler would give up for good on each function that it met here.


class InRange(Passive):
    """On a GPU these operations assert their ranges in the kernel, and CUDA never recovers."""

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.embedding.default:
            _check(args[1], 0, len(args[0]) - 1)
        elif func in (_aten.index_select.default, _aten.gather.default) and args[0].ndim:
            _check(args[2], 0, args[0].shape[args[1]] - 1)
        elif func is _aten.index.Tensor:
            for size, index in zip(args[0].shape, args[1], strict=False):
                if index is not None and index.dtype in (torch.bool, torch.uint8):
                    break  # A mask stands for several axes.
                if index is not None:
                    _check(index, -size, size - 1)
        elif func is _aten.binary_cross_entropy.default:
            _check(args[0], 0, 1)
            _check(args[1], 0, 1)
        return func(*args, **(kwargs or {}))


def _check(values: torch.Tensor, least: int, most: int) -> None:
    if not ((values >= least) & (values <= most)).all():
        raise ShimError(f"An index or probability is out of range: it must be {least} to {most}.")


def prepare(backend: Any, stack: contextlib.ExitStack) -> None:
    if backend.device.type == "cuda":
        stack.enter_context(InRange())
    layers = backend.module.modules() if isinstance(backend.module, torch.nn.Module) else ()
    # Each size would be compiled, and count towards the limit of the user's own module. Others
    # keep the compiler, which torch.cond needs for its gradient.
    if any(hasattr(x, "_orig_mod") or getattr(x, "_compiled_call_impl", None) for x in layers):
        stack.enter_context(torch.compiler.set_stance("force_eager"))
