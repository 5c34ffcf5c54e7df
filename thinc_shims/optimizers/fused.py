"""The rule of Thinc's stock `Optimizer`, for all tensors in one kernel."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
from thinc.optimizers import Optimizer

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32
from thinc_shims.devices import Download
from thinc_shims.errors import ShimError

from . import cpu, threads
from .groups import DEFAULT_GROUP, ParamGroup
from .state import StateTable
from .table import (
    ADAPTIVE,
    MOMENTUM,
    PLAIN,
    SCALE,
    SIZE,
    WEIGHTS,
    Addresses,
    Key,
    Shared,
    Tensors,
    average_decay,
)


class FusedStep:
    """The tables for the step of some tensors, which serve again wherever those then lie."""

    def __init__(self, tensors: Tensors, groups: Sequence[ParamGroup] | None = None) -> None:
        self.tensors = tensors
        self._groups = groups if groups and set(groups) != {DEFAULT_GROUP} else None
        sizes = list(map(math.prod, tensors.shapes))
        self._table = numpy.empty((len(sizes), 4), numpy.int64)
        self._table[:, SIZE] = sizes
        self._addresses = self._table.T[WEIGHTS:]
        self._settings = numpy.empty((len(sizes), SCALE + 1), FLOAT32)
        self._no_penalties = numpy.zeros(len(sizes), FLOAT32)
        self._states = StateTable(tensors, sizes)
        self._on_cpu = cpu.Passes(self._table) if tensors.device is None else None

    def squared_norm(self, addresses: Sequence[int], pool: threads.Pool) -> float:
        """Sum the squares of the tensors at these addresses."""
        with devices.selected(self.tensors.device):
            return sum(self._passes((addresses,) * 3, pool).squares(self._no_penalties))

    def run(
        self,
        optimizer: Optimizer,
        addresses: Addresses,
        pool: threads.Pool = threads.POOL,
        rate_scale: float = 1.0,
    ) -> list[Key]:
        """Step all tensors. If some gradients aren't finite, change nothing and return their keys.

        `rate_scale` is the `lr_scale` argument of Thinc's optimizer.
        """
        if self._on_cpu is not None:
            return self._step(optimizer, self._passes(addresses, pool), rate_scale)
        with devices.selected(self.tensors.device):
            return self._step(optimizer, self._passes(addresses, pool), rate_scale)

    def _passes(self, addresses: Any, pool: threads.Pool) -> Any:
        self._addresses[...] = addresses
        if self._on_cpu is not None:
            self._on_cpu.pool = pool
            return self._on_cpu
        from . import cuda

        assert self.tensors.device is not None
        return cuda.Passes(self._table, self.tensors.device)

    def launch(self, optimizer: Optimizer, addresses: Addresses, rate_scale: float) -> Download:
        """Step one tensor on a GPU without waiting. Return its gradient's squared norm.

        If that isn't finite, the tensor and its moments stay as they are, but the step counts.
        """
        with devices.selected(self.tensors.device):
            passes = self._passes(addresses, threads.POOL)
            square = passes.square(self._penalties(optimizer))
            states, counts = self._prepare(optimizer, rate_scale)
            clip = float(optimizer.grad_clip or 0)
            passes.update(states, self._settings, _shared(optimizer), square, clip)
            optimizer.nr_update.update(zip(self.tensors.keys, counts, strict=True))
            return Download(square)

    def _step(self, optimizer: Optimizer, passes: Any, rate_scale: float) -> list[Key]:
        keys, settings = self.tensors.keys, self._settings
        squares = passes.squares(self._penalties(optimizer))
        if not math.isfinite(sum(squares)):
            return [key for key, x in zip(keys, squares, strict=True) if not math.isfinite(x)]
        states, counts = self._prepare(optimizer, rate_scale)
        if (clip := optimizer.grad_clip) and math.sqrt(max(squares)) >= clip:
            settings[:, SCALE] = [clip / max(norm, clip) for norm in map(math.sqrt, squares)]
        passes.update(states, settings, _shared(optimizer))
        optimizer.nr_update.update(zip(keys, counts, strict=True))
        return []

    def _penalties(self, optimizer: Optimizer) -> numpy.ndarray:
        """Return the multiple of each tensor that is added to its gradient."""
        if optimizer.L2_is_weight_decay:
            return self._no_penalties
        groups = self._groups or [DEFAULT_GROUP] * len(self._settings)
        return numpy.array([optimizer.L2 if x.L2 is None else x.L2 for x in groups], FLOAT32)

    def _prepare(self, optimizer: Optimizer, rate_scale: float) -> tuple[numpy.ndarray, list[int]]:
        """Fill in the settings. Return the table of states, and each tensor's count of updates."""
        if not optimizer.use_radam and optimizer.b2 > 0 and optimizer.b1 <= 0:
            raise ShimError("Thinc has no rule for beta1 = 0 with beta2 > 0. Use a beta1 above 0.")
        has_moments = optimizer.use_radam or optimizer.b2 > 0
        mom1, mom2 = (optimizer.mom1, optimizer.mom2) if has_moments else (None, None)
        states = self._states.of(mom1, mom2, optimizer.averages)
        counts = [count + 1 for count in map(optimizer.nr_update.__getitem__, self.tensors.keys)]
        if self._groups is None and len(set(counts)) == 1:
            self._settings[...] = _settings(optimizer, counts[0], DEFAULT_GROUP, rate_scale)
        else:
            cases = list(zip(counts, self._groups or [DEFAULT_GROUP] * len(counts), strict=True))
            rules = {case: _settings(optimizer, *case, rate_scale) for case in set(cases)}
            self._settings[...] = list(map(rules.__getitem__, cases))
        return states, counts


def _shared(optimizer: Optimizer) -> Shared:
    return float(optimizer.b1), float(optimizer.b2), float(optimizer.eps)


def _settings(
    optimizer: Optimizer, count: int, group: ParamGroup, rate_scale: float
) -> tuple[float, ...]:
    """Return the row of the table of settings for a tensor's nth update, if it isn't clipped."""
    rate = optimizer.learn_rate * group.lr_scale
    L2 = optimizer.L2 if group.L2 is None else group.L2
    penalty, decay = (0.0, rate_scale * rate * L2) if optimizer.L2_is_weight_decay else (L2, 0.0)
    # Thinc's RAdam leaves `rate_scale` out of its step, though not out of its decay.
    rule, size = _rule(optimizer, count, rate if optimizer.use_radam else rate * rate_scale)
    return rule, size, 1 - average_decay(count), penalty, decay, 1.0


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
