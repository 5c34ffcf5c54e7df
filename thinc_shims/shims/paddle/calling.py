"""What is changed in a layer for the length of one pass, and then put back."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy
import paddle
from paddle import nn

from ...arrays import BFLOAT16, FLOAT32, aligned_copy
from .. import modes
from . import tensors
from .variables import BATCH_NORMS, Member

_HALVES = {paddle.float16: numpy.dtype("float16"), paddle.bfloat16: BFLOAT16}


class Turn:
    """Threads take turns, because a pass swaps weights, gradients and Paddle's global caches."""

    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(Turn, "lock", threading.RLock()))


@contextlib.contextmanager
def swapped(obj: Any, name: str, value: Any) -> Iterator[None]:
    before, vars(obj)[name] = vars(obj)[name], value
    try:
        yield
    finally:
        vars(obj)[name] = before


def in_mode(layers: Sequence[nn.Layer], training: bool) -> contextlib.AbstractContextManager[None]:
    if training:
        layers = modes.to_train(layers, lambda layer: isinstance(layer, BATCH_NORMS))
    return modes.switched(layers, training, _set_mode)


def _set_mode(layer: nn.Layer, training: bool) -> None:
    name = "train" if training else "eval"
    if getattr(type(layer), name) is not getattr(nn.Layer, name):
        # Layer.train and Layer.eval also switch a flag for the whole process.
        tracer = paddle.base.framework._dygraph_tracer()
        with modes.kept(layer.sublayers()), swapped(tracer, "_train_mode", training):
            getattr(layer, name)()
    vars(layer)["training"] = training


def widened(members: Sequence[Member]) -> contextlib.AbstractContextManager[None]:
    """Paddle has no CPU kernels for 16-bit floats, not even addition, so compute in float32."""
    halves = {id(each.tensor): each for each in members if each.tensor.element_size() == 2}
    halves = {key: each for key, each in halves.items() if each.tensor.dtype in _HALVES}
    return _widened(halves.values()) if halves else contextlib.nullcontext()


@contextlib.contextmanager
def _widened(halves: Iterable[Member]) -> Iterator[None]:
    before = [(each, tensors.value_of(each.tensor)) for each in halves]
    try:
        for member, array in before:
            tensors.assign(member.tensor, aligned_copy(array, FLOAT32))
        yield
    finally:
        for member, array in before:
            if member.kind in ("buffer", "transient"):  # The pass may have updated it.
                array = aligned_copy(tensors.value_of(member.tensor), array.dtype)
            tensors.assign(member.tensor, array)
