"""The rule of Thinc's stock `Optimizer`, for all tensors in one kernel."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
from thinc.optimizers import Optimizer

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, address_of
from thinc_shims.errors import ShimError

from . import cpu, kernels, state, threads
from .table import ADAPTIVE, MOMENTUM, PLAIN, Key, Shared, Tensors

_MAX_AVERAGE_DECAY = 0.9999


def tensors_of(updates: Sequence[Any], device: devices.Device) -> Tensors:
    find = address_of if device is not None else lambda array: kernels.address(array.ravel())
    rows = [(W.size, find(W), find(dW), find(result)) for _, W, dW, result in updates]
    return Tensors([x.key for x in updates], [x.weights.shape for x in updates], rows, device)


def fused_step(
    optimizer: Optimizer,
    tensors: Tensors,
    pool: threads.Pool = threads.POOL,
    rate_scale: float = 1.0,
) -> list[Key]:
    """Step all tensors. If some gradients aren't finite, change nothing and return their keys."""
    table = numpy.array(tensors.rows, numpy.int64)
    if tensors.device is None:
        return _step(optimizer, tensors, cpu.Passes(table, pool), rate_scale)
    from . import cuda

    with devices.selected(tensors.device):
        return _step(optimizer, tensors, cuda.Passes(table, tensors.device), rate_scale)


def _step(optimizer: Optimizer, tensors: Tensors, passes: Any, rate_scale: float) -> list[Key]:
    has_moments = optimizer.use_radam or optimizer.b2 > 0
    if not optimizer.use_radam and optimizer.b2 > 0 and optimizer.b1 <= 0:
        raise ShimError("Thinc has no rule for beta1 = 0 with beta2 > 0. Use a beta1 above 0.")
    penalty, decay = optimizer.L2, 0.0
    if optimizer.L2_is_weight_decay:
        penalty, decay = 0.0, rate_scale * optimizer.learn_rate * optimizer.L2
    keys, squares = tensors.keys, passes.squares(float(penalty))
    if not math.isfinite(sum(squares)):
        return [key for key, total in zip(keys, squares, strict=True) if not math.isfinite(total)]

    states = zip(
        state.addresses(optimizer.mom1 if has_moments else None, tensors, flat=True),
        state.addresses(optimizer.mom2 if has_moments else None, tensors, flat=True),
        state.addresses(optimizer.averages, tensors, flat=False),
        strict=True,
    )
    counts = [optimizer.nr_update[key] + 1 for key in keys]
    rules = {count: _rule(optimizer, count, rate_scale) for count in set(counts)}
    clip = optimizer.grad_clip
    settings = [
        (*rules[count], clip / norm if clip and norm >= clip else 1.0)
        for count, norm in zip(counts, map(math.sqrt, squares), strict=True)
    ]
    passes.update(
        numpy.array(list(states), numpy.int64),
        numpy.array(settings, FLOAT32),
        Shared(*map(float, (optimizer.b1, optimizer.b2, optimizer.eps, penalty, decay))),
    )
    optimizer.nr_update.update(zip(keys, counts, strict=True))
    return []


def _rule(optimizer: Optimizer, count: int, rate_scale: float) -> tuple[int, float, float]:
    """Return the direction, step size and weight in the average for a tensor's nth update."""
    beta1, beta2, rate = optimizer.b1, optimizer.b2, optimizer.learn_rate
    averaging = 1 - min((1 + count) / (10 + count), _MAX_AVERAGE_DECAY)
    if optimizer.use_radam:
        count += 1  # Thinc's RAdam counts from two.
        rate /= 1 - beta1**count
        faded = beta2**count
        longest = 2 / (1 - beta2) - 1
        length = longest - 2 * count * faded / (1 - faded)
        if length < 5:
            return MOMENTUM, rate, averaging
        variance = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        return ADAPTIVE, rate * math.sqrt((1 - faded) * variance), averaging
    rate *= rate_scale  # Thinc's RAdam leaves it out.
    if beta2 > 0:
        return ADAPTIVE, rate * math.sqrt(1 - beta2**count) / (1 - beta1**count), averaging
    return PLAIN, rate, averaging
