"""Checks before those of Paddle's CPU kernels that would read outside their memory, or fail."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle import nn
from paddle.nn.layer.rnn import RNNBase

from ...errors import ShimError
from .calling import swapped
from .tensors import to_array

Arguments = tuple[tuple, dict[str, Any]]


@contextlib.contextmanager
def guarded(layers: Sequence[nn.Layer], traced: bool) -> Iterator[None]:
    """With `traced`, the checks may become part of a program, and can't look at values."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            hook: Any = None
            if isinstance(layer, nn.Embedding):
                # The sparse gradient trains the padding row, and would be made dense anyway.
                stack.enter_context(swapped(layer, "_sparse", False))
                hook = _check_ids_in_graph if traced else _check_ids
            elif isinstance(layer, RNNBase):
                stack.enter_context(_thawed(vars(layer).get("_all_weights", ())))
                hook = _check_steps if traced else _check_lengths
            if hook and type(layer).forward in (nn.Embedding.forward, RNNBase.forward):
                for name, value in (("hooks", hook), ("hooks_with_kwargs_flag", True)):
                    name = f"_forward_pre_{name}"
                    table = OrderedDict([*vars(layer)[name].items(), (-1, value)])
                    stack.enter_context(swapped(layer, name, table))
        yield


@contextlib.contextmanager
def _thawed(weights: Sequence[paddle.Tensor]) -> Iterator[None]:
    """An RNN's backward kernel fails unless it may write the gradient of every weight."""
    frozen = [weight for weight in weights if weight.stop_gradient]
    try:
        for weight in frozen:
            weight.stop_gradient = False
        yield
    finally:
        for weight in frozen:
            weight.stop_gradient = True


def _check_ids(layer: nn.Embedding, args: tuple, kwargs: dict[str, Any]) -> None:
    """The kernel checks no id if there is a `padding_idx`, and otherwise lets -1 through."""
    for ids in (*args, *kwargs.values()):
        _check_range(layer, "ids", ids, layer.weight.shape[0] - 1)


def _check_ids_in_graph(layer: nn.Embedding, args: tuple, kwargs: dict[str, Any]) -> Arguments:
    (ids,), rows = (*args, *kwargs.values()), layer.weight.shape[0]
    flat = paddle.flatten(ids)
    # index_select does check its range, but counts a negative index from the end.
    flat = paddle.where(flat < 0, flat - rows, flat)
    checked = paddle.index_select(paddle.arange(rows, dtype=ids.dtype), flat)
    return (paddle.reshape(checked, paddle.shape(ids)),), {}


def _check_steps(layer: RNNBase, args: tuple, kwargs: dict[str, Any]) -> None:
    shape = tuple((args[0] if args else kwargs["inputs"]).shape)
    if 0 in shape:
        raise ShimError(
            f"{type(layer).__name__} got an empty input of shape {shape}, which Paddle can't "
            "run. Use wrap_sequences, which leaves empty items out."
        )


def _check_lengths(layer: RNNBase, args: tuple, kwargs: dict[str, Any]) -> None:
    _check_steps(layer, args, kwargs)
    steps = (args[0] if args else kwargs["inputs"]).shape[0 if layer.time_major else 1]
    lengths = args[2] if len(args) > 2 else kwargs.get("sequence_length")
    _check_range(layer, "sequence lengths", lengths, steps)


def _check_range(layer: nn.Layer, what: str, tensor: Any, most: int) -> None:
    if isinstance(tensor, paddle.Tensor) and (array := to_array(tensor)).size:
        low, high = array.min(), array.max()
        if low < 0 or high > most:
            raise ShimError(
                f"{type(layer).__name__} got {what} from {low} to {high}. "
                f"Keep them in the range 0 to {most}."
            )
