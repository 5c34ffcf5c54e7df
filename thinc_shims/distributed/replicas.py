"""Keeping the copies of some models equal across the ranks.

Every exchange opens with a message of one fixed size, in which the ranks say what they are about
to do and with which tensors. So ranks that disagree all raise one error, and none is left waiting.
"""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import xxhash
from thinc.model import Model

from thinc_shims.arrays import FLOAT32, Array, are_finite, module_of, on, on_host
from thinc_shims.backend.contract import SAVED
from thinc_shims.errors import ShimError
from thinc_shims.optimizers.step import squared_norm
from thinc_shims.tree import Weight, hidden_weights, named_weights

from .buckets import GradientBuckets, broadcast
from .buffers import SAME, AgreedBuffers

_ACTIONS = ("starting, or initializing the model", "finishing an update", "clipping gradients")
_START, _STEP, _CLIP = range(3)

_CHECK_EVERY = 100
_SAMPLES = 16


class Replicas:
    """One rank's copy of some models, which it keeps equal to those of the other ranks."""

    def __init__(self, group: Any, models: Mapping[str, Model], scale: float) -> None:
        """Follow `models`. `scale` multiplies the sum of the ranks' gradients."""
        self.group, self.models, self.scale = group, models, scale
        self._layout: list[tuple[Any, ...]] = []
        self._digest = 0
        self._buckets: GradientBuckets | None = None
        self._agreed = AgreedBuffers([])
        self._steps = 0
        self._was_early = False

    def start(self) -> None:
        """Refuse different models, and give every rank the weights and buffers of rank 0."""
        tensors, _ = self._list()
        self._meet(_START)
        self._copy_from_first(tensors)

    def step(self, is_early: bool = False) -> bool:
        """Give every rank the same gradients and buffers.

        is_early: Whether this is for clipping, before the update itself.
        Returns whether the gradients of Thinc's own layers were dropped for not being finite.
        """
        tensors, is_new = self._list()
        # Complex weights are left for their shim to refuse.
        trainable = [x for x in tensors if x.kind == "trainable" and x.value.dtype.kind != "c"]
        buffers = [x for x in tensors if x.kind == "buffer"]
        gradients = [tensor.gradient() for tensor in trainable]
        own_grades = self._agreed.grades([buffer.value for buffer in buffers])
        own = numpy.array([x is not None for x in gradients] + own_grades, "uint8")
        digests, news = self._meet(_CLIP if is_early else _STEP, _digest(own.tobytes()), is_new)
        was_early, self._was_early = self._was_early, is_early
        flags = own[None] if len(set(digests)) == 1 else self.group.gather(own)
        used, grades = numpy.split(flags, [len(trainable)], axis=1)
        if news.any():
            self._copy_from_first(tensors)
        else:
            if self._steps % _CHECK_EVERY == 0 or self._steps == 1:
                self._check_equal([x for x in tensors if x.kind != "buffer"])
            self._share_buffers(buffers, grades)
        self._steps += 1
        if was_early and self._are_equal(gradients):
            return False
        if self._buckets is None:
            self._buckets = GradientBuckets(trainable)
        wanted: Any = used.any(0).tolist()
        totals = self._buckets.add_up(self.group, gradients, wanted, self.scale)
        for index, total in totals.items():
            trainable[index].set_gradient(total)
        natives = [x for index in totals if not (x := trainable[index]).refuses_non_finite]
        return _skip_if_non_finite(natives)

    def _are_equal(self, gradients: Sequence[Array | None]) -> bool:
        """Tell whether the ranks have changed their gradients alike since they were averaged."""
        norm = squared_norm([gradient for gradient in gradients if gradient is not None])
        return len(set(self.group.gather(numpy.array([norm]).view("int64")).ravel().tolist())) == 1

    def _list(self) -> tuple[list[Weight], bool]:
        """List the tensors, and tell whether any is newly added, resized, moved or frozen."""
        tensors = _all_weights(self.models)
        layout = [
            (x.path, x.kind, x.value.dtype, x.value.shape, isinstance(x.value, numpy.ndarray))
            for x in tensors
        ]
        if layout == self._layout:
            return tensors, False
        self._layout, self._buckets, self._agreed = layout, None, AgreedBuffers([])
        self._digest = _digest(repr(self._described()).encode())
        return tensors, True

    def _described(self) -> list[str]:
        return [
            f"{path!r} ({kind}, {dtype}, shape {shape}, on the {'CPU' if on_cpu else 'GPU'})"
            for path, kind, dtype, shape, on_cpu in self._layout
        ]

    def _meet(self, action: int, flags: int = 0, is_new: bool = False) -> Sequence[numpy.ndarray]:
        header = numpy.array([action, self._digest, flags, is_new], "int64")
        actions, layouts, *rest = self.group.gather(header).T
        if rank := int((actions != actions[0]).argmax()):
            raise ShimError(
                f"Rank 0 is {_ACTIONS[actions[0]]}, while rank {rank} is "
                f"{_ACTIONS[actions[rank]]}. Every rank must make these calls in one order, also "
                "when its batch is empty."
            )
        if rank := int((layouts != layouts[0]).argmax()):
            lists = self.group.gather_json(self._described())
            pairs = itertools.zip_longest(lists[0], lists[rank], fillvalue="nothing")
            first, other = next(pair for pair in pairs if pair[0] != pair[1])
            raise ShimError(
                f"The ranks have different models: where rank 0 has {first}, rank {rank} has "
                f"{other}. Build, initialize and freeze the model alike on every rank."
            )
        return rest

    def _copy_from_first(self, tensors: Sequence[Weight]) -> None:
        broadcast(self.group, tensors, 0)
        self._remember([x for x in tensors if x.kind == "buffer"])
        self._steps = 0

    def _remember(self, buffers: Sequence[Weight]) -> None:
        self._agreed = AgreedBuffers([buffer.read() for buffer in buffers])

    def _share_buffers(self, buffers: Sequence[Weight], grades: numpy.ndarray) -> None:
        sources = numpy.where((grades != SAME).any(0), grades.argmax(0), -1).tolist()
        for source in sorted(set(sources) - {-1}):
            chosen = [x for x, each in zip(buffers, sources, strict=True) if each == source]
            broadcast(self.group, chosen, source)
        if set(sources) - {-1}:
            self._remember(buffers)

    def _check_equal(self, weights: Sequence[Weight]) -> None:
        samples = numpy.zeros((len(weights) + 1, _SAMPLES), FLOAT32)
        taken = {index: _sample(x.value) for index, x in enumerate(weights) if x.value.size}
        for index, values in zip(taken, on_host(list(taken.values())), strict=True):
            samples[index] = values.real
        rows = self.group.gather(samples)
        # They needn't be equal, because unlike processors may round the step differently.
        apart = ~numpy.isclose(rows, rows[0], rtol=1e-4, atol=1e-5, equal_nan=True).all(2)
        for rank, index in numpy.argwhere(apart)[:1]:
            raise ShimError(
                f"{weights[index].path!r} has other values on rank {rank} than on rank 0. Give "
                "every rank the same optimizer settings, and load the same weights on all of them."
            )


def _all_weights(models: Mapping[str, Model]) -> list[Weight]:
    """List each weight and buffer once, under the prefix of the first model that has it."""
    found: dict[Any, Weight] = {}
    for prefix, model in models.items():
        for _, problem in hidden_weights(model):
            raise ShimError(f"The gradients can't be shared between ranks: {problem}")
        for weight in named_weights(model, SAVED, prefix):
            found.setdefault(weight.identity, weight)
    return list(found.values())


def _sample(array: Array) -> Array:
    places = numpy.linspace(0, array.size - 1, _SAMPLES).astype(int)
    return array.take(on(module_of(array), places))


def _digest(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1


def _skip_if_non_finite(natives: Sequence[Weight]) -> bool:
    """Drop the gradients of all native layers if any of them is non-finite, and say whether.

    Our shims refuse such a step themselves. Thinc's layers and shims would take one rank's NaN to
    all.
    """
    finite = are_finite([tensor.gradient() for tensor in natives])
    if all(finite):
        return False
    for tensor in natives:
        tensor.set_gradient(None)
    first = next(tensor for tensor, good in zip(natives, finite, strict=True) if not good)
    warnings.warn(
        f"The native layers skipped a step, because the gradient of {first.path!r} holds a NaN "
        "or an infinity on some rank. Check the inputs, the loss and the learning rate.",
        RuntimeWarning,
        stacklevel=6,
    )
    return True
