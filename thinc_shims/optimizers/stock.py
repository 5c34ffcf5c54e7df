"""Thinc's optimizers, with the fused step for Thinc's own layers too."""

import collections
import functools
import threading
import warnings
from typing import Any

import numpy
from thinc.optimizers import FloatOrSeq, Optimizer

from thinc_shims.arrays import Array, address_of, aligned_copy, check_numeric, is_plain
from thinc_shims.devices import Device, Download, device_of, take_while
from thinc_shims.errors import UNCHANGED, ShimError

from .table import Key, Tensors

# The steps on a GPU of which the host has yet to learn whether they were skipped.
_unchecked: collections.deque[tuple[Key, Download]] = collections.deque()


class FusedOptimizer(Optimizer):
    __slots__ = ()

    def __call__(
        self, key: Key, weights: Array, gradient: Array, *, lr_scale: float = 1.0
    ) -> tuple[Array, Array]:
        if not _can_fuse(weights, gradient):
            return self._unfused(key, weights, gradient, lr_scale)
        fused = _plan(threading.get_ident(), key, weights.shape, device_of(weights))
        place = [address_of(weights)]
        addresses = (place, [address_of(gradient)], place)
        if not isinstance(weights, numpy.ndarray):
            for earlier, square in take_while(lambda each: each[1].is_done, _unchecked):
                if not numpy.isfinite(square.read()).all():
                    warn_of_skipped_step(earlier)
            _unchecked.append((key, fused.launch(self, addresses, lr_scale)))
        elif fused.run(self, addresses, rate_scale=lr_scale):
            warn_of_skipped_step(key)
        gradient.fill(0)
        return weights, gradient

    def _unfused(
        self, key: Key, weights: Array, gradient: Array, lr_scale: float
    ) -> tuple[Array, Array]:
        """Take Thinc's own step, whose kernel writes past an array that is not contiguous."""
        check_numeric(weights, f"The weight {key[1]!r}")
        check_numeric(gradient, f"The gradient of {key[1]!r}")
        if gradient.size not in (0, weights.size):
            raise ShimError(
                f"{key[1]!r} has shape {weights.shape}, but its gradient has shape "
                f"{gradient.shape}. {UNCHANGED}"
            )
        given = (weights, gradient)
        safe = [x if _is_safe(x) else aligned_copy(x) for x in given]
        results = list(super().__call__(key, safe[0], safe[1], lr_scale=lr_scale))
        for index, array in enumerate(given):
            if array is not safe[index] and _is_writable(array):
                array[...] = results[index]
                results[index] = array
        return results[0], results[1]


@functools.lru_cache(1024)
def _plan(_thread: int, key: Key, shape: tuple[int, ...], device: Device) -> Any:
    """Return a tensor's `FusedStep`. Each thread has its own, since a run writes to its tables."""
    from .fused import FusedStep  # This imports numba, which inference does without.

    return FusedStep(Tensors([key], [shape], device))


def warn_of_skipped_step(key: Key) -> None:
    warnings.warn(
        f"Skipped a step of {key[1]!r} in layer {key[0]}, because its gradient holds a NaN "
        "or an infinity. Check the inputs, the loss and the learning rate.",
        RuntimeWarning,
        stacklevel=3,
    )


def _can_fuse(weights: Array, gradient: Array) -> bool:
    return (
        weights.shape == gradient.shape
        and weights.size > 0
        and is_plain(weights)
        and is_plain(gradient)
        and device_of(weights) == device_of(gradient)
        and (not isinstance(weights, numpy.ndarray) or weights.flags.writeable)
        and (not isinstance(gradient, numpy.ndarray) or gradient.flags.writeable)
    )


def _is_writable(array: Array) -> bool:
    return not isinstance(array, numpy.ndarray) or array.flags.writeable


def _is_safe(array: Array) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative and _is_writable(array)


def Adam(
    learn_rate: FloatOrSeq = 0.001,
    *,
    L2: FloatOrSeq = 0.0,
    beta1: FloatOrSeq = 0.9,
    beta2: FloatOrSeq = 0.999,
    eps: FloatOrSeq = 1e-8,
    grad_clip: FloatOrSeq = 1.0,
    L2_is_weight_decay: bool = True,
    use_averages: bool = True,
) -> Optimizer:
    """Make a `thinc.api.Adam` that steps in one compiled pass over each tensor."""
    return FusedOptimizer(**locals())


def RAdam(
    learn_rate: FloatOrSeq = 0.001,
    *,
    beta1: FloatOrSeq = 0.9,
    beta2: FloatOrSeq = 0.999,
    eps: FloatOrSeq = 1e-8,
    L2: FloatOrSeq = 0.0,
    L2_is_weight_decay: bool = True,
    grad_clip: FloatOrSeq = 1.0,
    use_averages: bool = True,
) -> Optimizer:
    """Make a `thinc.api.RAdam` that steps in one compiled pass over each tensor."""
    return FusedOptimizer(**locals(), use_radam=True)


def SGD(
    learn_rate: FloatOrSeq,
    *,
    L2: FloatOrSeq = 0.0,
    grad_clip: FloatOrSeq = 1.0,
    L2_is_weight_decay: bool = True,
    use_averages: bool = True,
) -> Optimizer:
    """Make a `thinc.api.SGD` that steps in one compiled pass over each tensor."""
    return FusedOptimizer(**locals(), beta1=0.0, beta2=0.0)
