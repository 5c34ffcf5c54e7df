"""Thinc's optimizers, with the fused step for Thinc's own layers too."""

import warnings

import numpy
from thinc.optimizers import FloatOrSeq, Optimizer

from thinc_shims.arrays import Array, address_of, is_plain
from thinc_shims.devices import device_of

from .table import Key, Tensors


class FusedOptimizer(Optimizer):
    __slots__ = ()

    def __call__(
        self, key: Key, weights: Array, gradient: Array, *, lr_scale: float = 1.0
    ) -> tuple[Array, Array]:
        if not _can_fuse(weights, gradient):
            return super().__call__(key, weights, gradient, lr_scale=lr_scale)
        from .fused import fused_step  # This imports numba, which inference does without.

        place = address_of(weights)
        row = (weights.size, place, address_of(gradient), place)
        tensors = Tensors([key], [weights.shape], [row], device_of(weights))
        if fused_step(self, tensors, rate_scale=lr_scale):
            warnings.warn(
                f"Skipped a step of {key[1]!r} in layer {key[0]}, because its gradient holds a NaN "
                "or an infinity. Check the inputs, the loss and the learning rate.",
                RuntimeWarning,
                stacklevel=2,
            )
        gradient.fill(0)
        return weights, gradient


def _can_fuse(weights: Array, gradient: Array) -> bool:
    return (
        weights.shape == gradient.shape
        and weights.size > 0
        and is_plain(weights)
        and is_plain(gradient)
        and device_of(weights) == device_of(gradient)
        and (not isinstance(weights, numpy.ndarray) or weights.flags.writeable)
    )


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
