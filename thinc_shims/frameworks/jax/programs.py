"""The compiled programs of all JAX models, kept within the process's memory mappings.

On the CPU each kernel of a program takes three mappings, and Linux allows a process 65,530 by
default. XLA aborts the process when it is refused one.
"""

import dataclasses
import gc
import itertools
import threading
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax

from thinc_shims.interrupts import guarded

from .passes import Pass

MAX_PROGRAMS = 256
"""The most that one model keeps, which bounds its memory where mappings don't."""

# Compiled code, with its data, may take two thirds of the mappings that the rest leaves.
_FREE_PER_KERNEL = 1.5

_clock = itertools.count()


@dataclasses.dataclass(eq=False)
class Program:
    """A pass for one kind of input. `failure` says why it couldn't be compiled."""

    run: Pass
    is_compiled: bool
    failure: str = ""
    last_used: int = 0


class ProgramCache:
    """The programs of one model, which go with it, or earlier if the process needs room."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Program] = {}
        with guarded(), _room.lock:
            _room.caches.add(self)

    def get(self, key: Hashable) -> Program | None:
        if (program := self._programs.get(key)) is not None:
            program.last_used = next(_clock)
        return program

    def put(self, key: Hashable, program: Program) -> Program:
        with guarded(), _room.lock:
            program.last_used = next(_clock)
            self._programs[key] = program
            if len(self._programs) > MAX_PROGRAMS:
                self.drop_until(min(self.uses()))
        return program

    def uses(self) -> list[int]:
        """List when each program was last used."""
        return [program.last_used for program in self._programs.values()]

    def drop_until(self, use: int) -> None:
        self._programs = {key: x for key, x in self._programs.items() if x.last_used > use}


class _Room:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.caches: weakref.WeakSet[ProgramCache] = weakref.WeakSet()
        self.has_compiled = True  # Whether JAX has, since the mappings were last counted.
        self.foreign_kernels = 0  # Those that outlived all of JAX's caches.

    def on_event(self, event: str, _seconds: float, **_details: Any) -> None:
        if "compile" in event and "trace" not in event:
            self.has_compiled = True

    def is_short(self) -> bool:
        free, kernels = count_mappings()
        self.foreign_kernels = min(self.foreign_kernels, kernels)
        return free < _FREE_PER_KERNEL * (kernels - self.foreign_kernels)

    def make(self) -> None:
        while self.is_short():
            uses = sorted(use for cache in self.caches for use in cache.uses())
            if not uses:  # Eager operations are compiled for each shape too, and JAX keeps those.
                jax.clear_caches()
                gc.collect()
                self.foreign_kernels = count_mappings()[1]
                return
            for cache in self.caches:
                cache.drop_until(uses[len(uses) // 2])
            gc.collect()


_room = _Room()
jax.monitoring.register_event_duration_secs_listener(_room.on_event)


def make_room() -> None:
    """Drop the programs that were used longest ago, if mappings are running short.

    Call it before anything that may compile. It does nothing unless JAX has compiled meanwhile.
    """
    if _room.has_compiled:
        with guarded(), _room.lock:
            _room.has_compiled = False
            _room.make()


def count_mappings() -> tuple[int, int]:
    """Return how many mappings are free, and how many hold code that was compiled at run time.

    Both are 0 on a system that shows no limit.
    """
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        mappings = Path("/proc/self/maps").read_bytes()
    except OSError:
        return 0, 0
    return limit - mappings.count(b"\n"), mappings.count(b"xp 00000000 00:00 0 ")
