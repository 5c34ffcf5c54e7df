"""Giving a pass that a host recomputes the random numbers of its first run.

Gradient checkpointing restores at most the host's own generator. A guest also draws from NumPy's,
from other frameworks', and from the streams that its wrapped models hold.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy
from thinc.model import Model

from thinc_shims.arrays import Array, aligned_copy, is_equal
from thinc_shims.backend.trace_cache import BoundedCache
from thinc_shims.rng import Seeds, global_rngs
from thinc_shims.shims.shim import BEFORE_TRAINING_PASS
from thinc_shims.shims.slots import Slot
from thinc_shims.shims.weights import Weights
from thinc_shims.tree import foreign_shims, nodes

MAX_REPLAYS = 4096
"""For how many of a guest's latest passes that drew random numbers the states are kept."""


class PassId(NamedTuple):
    """The way in which a host tells a recomputed pass from a new one."""

    key: Hashable
    """A value that only the runs of this pass have."""

    restored: str | None = None
    """The framework whose generator the host restores by itself."""

    advance: Callable[[], Any] | None = None
    """A function that makes the next pass's key another."""


class ReplayLog:
    """The random states from which a guest's latest passes started."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._has_foreign_shims = any(foreign_shims(model))
        self._has_native_dropout = any(
            "dropout_rate" in node.attrs and not node.shims for _, node in nodes(model)
        )
        self._starts: BoundedCache[dict[Hashable, Any]] = BoundedCache(MAX_REPLAYS)
        self._seeds = Seeds.generator, Seeds.restores

    @contextlib.contextmanager
    def running(self, pass_id: PassId) -> Iterator[None]:
        """Note what the block draws from, or let it draw the same if this pass has run before."""
        # After fix_random_seed or a restore, old keys come again.
        if self._seeds != (seeds := (Seeds.generator, Seeds.restores)):
            self._starts, self._seeds = BoundedCache(MAX_REPLAYS), seeds
        start = self._starts.get(pass_id.key)
        run = _Run(start or {}, pass_id.restored)
        token = BEFORE_TRAINING_PASS.set(run.watch_model)
        try:
            run.watch("python", random.getstate, random.setstate)
            run.watch("numpy", _get_numpy, numpy.random.set_state)
            if self._has_native_dropout and (xp := self._model.ops.xp) is not numpy:
                # CuPy's state can't be read, so a generator that follows NumPy's stands in.
                run.undo.callback(xp.random.set_random_state, xp.random.get_random_state())
                xp.random.set_random_state(xp.random.RandomState(numpy.random.randint(2**31)))
            if self._has_foreign_shims:  # These don't announce their passes.
                run.watch_frameworks(*global_rngs())
            yield
        finally:
            BEFORE_TRAINING_PASS.reset(token)
            run.undo.close()
        if start is None and (start := run.used()):
            self._starts.put(pass_id.key, start)
        if start and pass_id.advance is not None:
            pass_id.advance()


class _Run:
    """One run of a pass. It sets each source of random numbers to its state in `start`."""

    def __init__(self, start: dict[Hashable, Any], restored: str | None) -> None:
        self._start, self._restored = start, restored
        self._found: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self.undo = contextlib.ExitStack()

    def watch(self, source: Hashable, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        if source in self._found:
            return
        state = get()
        self._found[source] = get, state
        if source in self._start and not _is_same(state, self._start[source]):
            self.undo.callback(put, state)
            put(self._start[source])

    def watch_frameworks(self, *names: str) -> None:
        if wanted := set(names) - {self._restored} - self._found.keys():
            for name, rng in global_rngs().items():
                if name in wanted:
                    self.watch(name, rng.position, rng.seek)

    def watch_model(self, weights: Weights) -> None:
        internals = weights.internals
        self.watch_frameworks(internals.framework.name, weights.runtime.name)
        self.watch(internals, internals.get_traced_rng, internals.set_traced_rng)
        if streams := weights.of_kind("rng"):
            get = functools.partial(_get_streams, weights, streams)
            self.watch(weights, get, functools.partial(_put_streams, weights))

    def used(self) -> dict[Hashable, Any]:
        """Return the first state of each source that has moved on since."""
        found = self._found.items()
        return {source: state for source, (get, state) in found if not _is_same(state, get())}


_get_numpy = functools.partial(numpy.random.get_state, legacy=False)


def _get_streams(weights: Weights, slots: list[Slot]) -> dict[Slot, Array]:
    arrays = weights.internals.read_all([slot.handle for slot in slots])
    return {slot: array.copy() for slot, array in zip(slots, arrays, strict=True)}


def _put_streams(weights: Weights, state: dict[Slot, Array]) -> None:
    for slot, array in state.items():
        weights.backend.write(slot.handle, aligned_copy(array))


def _is_same(first: Any, second: Any) -> bool:
    """Compare two states, which are plain data and arrays."""
    if type(first) is not type(second):
        return False
    if hasattr(first, "shape"):
        return is_equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_is_same(first[x], second[x]) for x in first)
    if isinstance(first, tuple) and any(hasattr(x, "shape") for x in (*first, *second)):
        return all(map(_is_same, first, second))
    return bool(first == second)
