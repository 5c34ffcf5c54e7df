"""The rule of Thinc's stock `Optimizer`, for all tensors in one kernel.

The state stays in the optimizer's own dicts, in the shapes that it would give them, so that it
can be read, replaced or pickled, and so that fused and plain steps can alternate.
"""

import math
from collections.abc import Sequence

import numpy
from thinc.optimizers import Optimizer

from ..arrays import FLOAT32, Array, on
from ..errors import ShimError
from . import kernels
from .flat import segments
from .step import Key, Update

_ABSENT = numpy.empty(0, FLOAT32)
_MAX_AVERAGE_DECAY = 0.9999


def fused_step(optimizer: Optimizer, updates: Sequence[Update]) -> list[Key]:
    has_moments = optimizer.use_radam or optimizer.b2 > 0
    if not optimizer.use_radam and optimizer.b2 > 0 and optimizer.b1 <= 0:
        raise ShimError("Thinc has no rule for beta1 = 0 with beta2 > 0. Use a beta1 above 0.")
    penalty = 0.0 if optimizer.L2_is_weight_decay else optimizer.L2
    decay = optimizer.learn_rate * optimizer.L2 if optimizer.L2_is_weight_decay else 0.0

    table = numpy.empty((len(updates), kernels.COLUMNS), numpy.int64)
    for row, (_, weights, gradient, result) in enumerate(updates):
        kernels.bind_tensor(table, row, weights.ravel(), gradient.ravel(), result.ravel())
    norms = kernels.norms(table, penalty).tolist()
    if not math.isfinite(sum(norms)):
        return [u.key for u, norm in zip(updates, norms, strict=True) if not math.isfinite(norm)]

    states = zip(
        _state(optimizer.mom1 if has_moments else None, updates, flat=True),
        _state(optimizer.mom2 if has_moments else None, updates, flat=True),
        _state(optimizer.averages, updates, flat=False),
        strict=True,
    )
    clip = optimizer.grad_clip
    rules: dict[int, tuple[int, float, float]] = {}
    settings = []
    for row, (update, norm, state) in enumerate(zip(updates, norms, states, strict=True)):
        kernels.bind_state(table, row, *state)
        count = optimizer.nr_update[update.key] + 1
        if count not in rules:
            rules[count] = _rule(optimizer, count)
        settings.append((*rules[count], clip / norm if clip and norm >= clip else 1.0))
    kernels.update(
        table,
        numpy.array(settings, FLOAT32),
        optimizer.b1,
        optimizer.b2,
        optimizer.eps,
        penalty,
        decay,
    )
    for update in updates:
        optimizer.nr_update[update.key] += 1
    return []


def _state(state: dict[Key, Array] | None, updates: Sequence[Update], flat: bool) -> list[Array]:
    """One kind of state for each tensor. What is missing is allocated in one buffer."""
    if state is None:
        return [_ABSENT] * len(updates)
    missing = [update for update in updates if update.key not in state]
    if missing:
        views = segments([update.weights.size for update in missing])
        for update, view in zip(missing, views, strict=True):
            state[update.key] = view if flat else view.reshape(update.weights.shape or 1)
    arrays = []
    for key, weights, _, _ in updates:
        array = state[key]
        if type(array) is not numpy.ndarray or array.dtype != FLOAT32 or not array.flags.carray:
            array = state[key] = numpy.array(on(numpy, array), FLOAT32, order="C")
        if array.size != weights.size:
            raise ShimError(
                f"The optimizer holds state of size {array.size} for {key[1]!r}, which now has "
                f"shape {weights.shape}. Use a new optimizer after resizing a weight."
            )
        arrays.append(array.ravel())
    return arrays


def _rule(optimizer: Optimizer, count: int) -> tuple[int, float, float]:
    """The direction, the step size and the weight in the average for a tensor's nth update."""
    beta1, beta2, rate = optimizer.b1, optimizer.b2, optimizer.learn_rate
    averaging = 1 - min((1 + count) / (10 + count), _MAX_AVERAGE_DECAY)
    if optimizer.use_radam:
        count += 1  # Thinc's RAdam counts from two.
        rate /= 1 - beta1**count
        faded = beta2**count
        longest = 2 / (1 - beta2) - 1
        length = longest - 2 * count * faded / (1 - faded)
        if length < 5:
            return kernels.MOMENTUM, rate, averaging
        variance = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        return kernels.ADAPTIVE, rate * math.sqrt((1 - faded) * variance), averaging
    if beta2 > 0:
        return kernels.ADAPTIVE, rate * math.sqrt(1 - beta2**count) / (1 - beta1**count), averaging
    return kernels.PLAIN, rate, averaging
