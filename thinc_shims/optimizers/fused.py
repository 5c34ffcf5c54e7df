"""The rule of Thinc's stock `Optimizer`, for all tensors in one kernel."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
from thinc.optimizers import Optimizer

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, address_of
from thinc_shims.errors import ShimError

from . import cpu, kernels, state, threads
from .groups import DEFAULT_GROUP, ParamGroup
from .table import ADAPTIVE, MOMENTUM, PLAIN, Key, Shared, Tensors, average_decay


def tensors_of(updates: Sequence[Any], device: devices.Device) -> Tensors:
    find = _address_finder(device)
    rows = [(x.weights.size, find(x.weights), find(x.gradient), find(x.result)) for x in updates]
    return Tensors([x.key for x in updates], [x.weights.shape for x in updates], rows, device)


def _address_finder(device: devices.Device) -> Callable[[Array], int]:
    return address_of if device is not None else lambda array: kernels.address(array.ravel())


def squared_norm(arrays: Sequence[Array], device: devices.Device, pool: threads.Pool) -> float:
    """Sum the squares of C-contiguous float32 arrays on one device, none of which is empty."""
    places = map(_address_finder(device), arrays)
    rows = [(array.size, place, place, place) for array, place in zip(arrays, places, strict=True)]
    with devices.selected(device):
        return sum(_passes(rows, device, pool).squares(numpy.zeros(len(rows), FLOAT32)))


def fused_step(
    optimizer: Optimizer,
    tensors: Tensors,
    pool: threads.Pool = threads.POOL,
    groups: Sequence[ParamGroup] | None = None,
    rate_scale: float = 1.0,
) -> list[Key]:
    """Step all tensors. If some gradients aren't finite, change nothing and return their keys.

    `rate_scale` is the `lr_scale` argument of Thinc's optimizer.
    """
    groups = groups or [DEFAULT_GROUP] * len(tensors.keys)
    if tensors.device is None:
        return _step(optimizer, tensors, _passes(tensors.rows, None, pool), groups, rate_scale)
    with devices.selected(tensors.device):
        passes = _passes(tensors.rows, tensors.device, pool)
        return _step(optimizer, tensors, passes, groups, rate_scale)


def _table(rows: Iterable[Sequence[int]], count: int) -> numpy.ndarray:
    """Do as `numpy.array`, in half its time."""
    return numpy.fromiter(itertools.chain.from_iterable(rows), numpy.int64).reshape(count, -1)


def _passes(rows: Sequence[Sequence[int]], device: devices.Device, pool: threads.Pool) -> Any:
    table = _table(rows, len(rows))
    if device is None:
        return cpu.Passes(table, pool)
    from . import cuda

    return cuda.Passes(table, device)


def _step(
    optimizer: Optimizer,
    tensors: Tensors,
    passes: Any,
    groups: Sequence[ParamGroup],
    rate_scale: float,
) -> list[Key]:
    has_moments = optimizer.use_radam or optimizer.b2 > 0
    if not optimizer.use_radam and optimizer.b2 > 0 and optimizer.b1 <= 0:
        raise ShimError("Thinc has no rule for beta1 = 0 with beta2 > 0. Use a beta1 above 0.")
    keys = tensors.keys
    if optimizer.L2_is_weight_decay:
        penalties = numpy.zeros(len(keys), FLOAT32)
    else:
        penalties = numpy.array([optimizer.L2 if x.L2 is None else x.L2 for x in groups], FLOAT32)
    squares = passes.squares(penalties)
    if not math.isfinite(sum(squares)):
        return [key for key, total in zip(keys, squares, strict=True) if not math.isfinite(total)]

    states = zip(
        state.addresses(optimizer.mom1 if has_moments else None, tensors, flat=True),
        state.addresses(optimizer.mom2 if has_moments else None, tensors, flat=True),
        state.addresses(optimizer.averages, tensors, flat=False),
        strict=True,
    )
    counts = [optimizer.nr_update[key] + 1 for key in keys]
    clip, rules = optimizer.grad_clip, dict[tuple[int, ParamGroup], tuple[float, ...]]()
    settings: list[float] = []
    for case, norm in zip(zip(counts, groups, strict=True), map(math.sqrt, squares), strict=True):
        if (rule := rules.get(case)) is None:
            rule = rules[case] = _settings(optimizer, *case, rate_scale)
        settings += rule
        settings.append(clip / norm if clip and norm >= clip else 1.0)
    passes.update(
        _table(states, len(keys)),
        numpy.fromiter(settings, FLOAT32).reshape(len(keys), -1),
        Shared(*map(float, (optimizer.b1, optimizer.b2, optimizer.eps))),
    )
    optimizer.nr_update.update(zip(keys, counts, strict=True))
    return []


def _settings(
    optimizer: Optimizer, count: int, group: ParamGroup, rate_scale: float
) -> tuple[float, ...]:
    """Return the columns of the table of settings, but for the last, for a tensor's nth update."""
    rate = optimizer.learn_rate * group.lr_scale
    L2 = optimizer.L2 if group.L2 is None else group.L2
    penalty, decay = (0.0, rate_scale * rate * L2) if optimizer.L2_is_weight_decay else (L2, 0.0)
    # Thinc's RAdam leaves `rate_scale` out of its step, though not out of its decay.
    rule, size = _rule(optimizer, count, rate if optimizer.use_radam else rate * rate_scale)
    return rule, size, 1 - average_decay(count), penalty, decay


def _rule(optimizer: Optimizer, count: int, rate: float) -> tuple[int, float]:
    """Return the direction and the step size of a tensor's nth update."""
    beta1, beta2 = optimizer.b1, optimizer.b2
    if optimizer.use_radam:
        count += 1  # Thinc's RAdam counts from two.
        rate /= 1 - beta1**count
        faded = beta2**count
        longest = 2 / (1 - beta2) - 1
        length = longest - 2 * count * faded / (1 - faded)
        if length < 5:
            return MOMENTUM, rate
        variance = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        return ADAPTIVE, rate * math.sqrt((1 - faded) * variance)
    if beta2 > 0:
        return ADAPTIVE, rate * math.sqrt(1 - beta2**count) / (1 - beta1**count)
    return PLAIN, rate
