"""The changes made to a layer for one pass: modes, 16-bit weights, and checks of the inputs."""

import contextlib
import operator
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import paddle
from paddle import nn

from thinc_shims.arrays import FLOAT32, aligned_copy
from thinc_shims.backend import modes
from thinc_shims.errors import ShimError

from . import _compat, tensors
from .tensors import to_array
from .variables import NamedTensor, batch_norms

AS_IT_IS = contextlib.nullcontext()

_HALVES = {paddle.float16, paddle.bfloat16}
_tensor_of, _size_of = operator.attrgetter("tensor"), paddle.Tensor.element_size


class PassLock:
    """The lock for passes, which swap weights, gradients and Paddle's global caches."""

    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(PassLock, "lock", threading.RLock()))


class _PaddleModes(modes.ModeSwitch):
    is_recursive = False

    def overrides_method(self, cls: Any) -> bool:
        return cls.train is not nn.Layer.train or cls.eval is not nn.Layer.eval

    def call_method(self, layer: Any, training: bool) -> None:
        with _compat.global_mode(training):
            layer.train() if training else layer.eval()

    def set_flag(self, layer: Any, training: bool) -> None:
        vars(layer)["training"] = training

    def sublayers(self, layer: Any) -> Iterable[Any]:
        return layer.sublayers()

    def has_statistics(self, layer: Any) -> bool:
        return isinstance(layer, batch_norms())


MODES = _PaddleModes()


def in_float32(named: Sequence[NamedTensor]) -> contextlib.AbstractContextManager[None]:
    """Cast half-precision variables to float32 inside the block.

    Paddle has no CPU kernels for 16-bit floats, not even for addition.
    """
    if 2 not in map(_size_of, map(_tensor_of, named)):
        return AS_IT_IS
    return _in_float32({id(x.tensor): x for x in named if x.tensor.dtype in _HALVES}.values())


@contextlib.contextmanager
def _in_float32(halves: Iterable[NamedTensor]) -> Iterator[None]:
    before = [(each, tensors.value_of(each.tensor)) for each in halves]
    try:
        for each, array in before:
            tensors.assign(each.tensor, aligned_copy(array, FLOAT32))
        yield
    finally:
        for each, array in before:
            if each.kind in ("buffer", "transient"):  # The pass may have updated it.
                array = aligned_copy(tensors.value_of(each.tensor), array.dtype)
            tensors.assign(each.tensor, array)


Arguments = tuple[tuple, dict[str, Any]]


@contextlib.contextmanager
def checked_inputs(
    layers: Sequence[nn.Layer], traced: bool, sparse: Collection[int]
) -> Iterator[None]:
    """Check the inputs of those of Paddle's CPU kernels that would read outside their memory.

    With `traced`, the checks may become part of a program, and can't look at values. `sparse` has
    the ids of the tables whose gradients may stay sparse.
    """
    with contextlib.ExitStack() as stack:
        for layer in layers:
            hook: Any = None
            if isinstance(layer, nn.Embedding):
                _spare_padding_row(stack, layer, id(layer.weight) in sparse and not traced)
                hook = _check_ids_in_graph if traced else _check_ids
            elif isinstance(layer, _compat.RECURRENT.value):
                stack.enter_context(_unfrozen(vars(layer).get(_compat.FUSED_WEIGHTS, ())))
                hook = _check_steps if traced else _check_lengths
            if hook and _is_stock(layer):
                _compat.add_pre_hook(stack, layer, hook)
        yield


def _spare_padding_row(stack: contextlib.ExitStack, layer: nn.Embedding, is_sparse: bool) -> None:
    """Keep an embedding's padding row from being trained, as Paddle's sparse gradient would."""
    if not is_sparse or (layer.padding_idx is not None and not _is_stock(layer)):
        _compat.make_dense(stack, layer)
    elif layer.padding_idx is not None:
        stack.callback(layer.register_forward_post_hook(_mask_padding, with_kwargs=True).remove)


def _is_stock(layer: nn.Layer) -> bool:
    return type(layer).forward in (nn.Embedding.forward, nn.LSTM.forward)


def _mask_padding(layer: nn.Embedding, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    (ids,) = (*args, *kwargs.values())
    is_real = ids != layer.padding_idx % layer.weight.shape[0]
    return output * is_real.astype(output.dtype).unsqueeze(-1)


@contextlib.contextmanager
def _unfrozen(weights: Sequence[paddle.Tensor]) -> Iterator[None]:
    """Unfreeze an RNN's weights, as its backward kernel must write the gradient of each."""
    frozen = [weight for weight in weights if weight.stop_gradient]
    try:
        for weight in frozen:
            weight.stop_gradient = False
        yield
    finally:
        for weight in frozen:
            weight.stop_gradient = True


def _check_ids(layer: nn.Embedding, args: tuple, kwargs: dict[str, Any]) -> None:
    """Check the ids. The kernel lets -1 through, and any id if there is a `padding_idx`."""
    for ids in (*args, *kwargs.values()):
        _check_range(layer, "ids", ids, layer.weight.shape[0] - 1)


def _check_ids_in_graph(layer: nn.Embedding, args: tuple, kwargs: dict[str, Any]) -> Arguments:
    (ids,), rows = (*args, *kwargs.values()), layer.weight.shape[0]
    flat = paddle.flatten(ids)
    # index_select does check its range, but counts a negative index from the end.
    flat = paddle.where(flat < 0, flat - rows, flat)
    checked = paddle.index_select(paddle.arange(rows, dtype=ids.dtype), flat)
    return (paddle.reshape(checked, paddle.shape(ids)),), {}


def _check_steps(layer: nn.Layer, args: tuple, kwargs: dict[str, Any]) -> None:
    shape = tuple((args[0] if args else kwargs["inputs"]).shape)
    if 0 in shape:
        raise ShimError(
            f"{type(layer).__name__} got an empty input of shape {shape}, which Paddle can't "
            "run. Use wrap_sequences, which leaves empty items out."
        )


def _check_lengths(layer: nn.Layer, args: tuple, kwargs: dict[str, Any]) -> None:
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
