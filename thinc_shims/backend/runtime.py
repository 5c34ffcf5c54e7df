"""The contracts for a framework's devices, threads and random state, which are process-wide."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from thinc_shims import devices
from thinc_shims.errors import ShimError
from thinc_shims.optimizers import threads

from .contract import Backend

# The process in which each runtime first ran.
_first_run: dict[str, int] = {}
# Those that have run in this very process. Asking for its id would take a system call.
_running: set[str] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


class Runtime:
    """A framework's backends, devices and threads."""

    name: str
    """The framework that does the computing. Runtimes of one name share their threads."""

    pool: threads.Pool = threads.POOL
    """The threads of the optimizer's step."""

    def backends(self) -> Sequence[type[Backend]]:
        """List the backends, the most particular first. The first also rebuilds saved models."""
        raise NotImplementedError

    def backend_in_place(self, backend: type[Backend], module: Any) -> Backend:
        """Make a backend that leaves the model on the device where it is."""
        return backend(module)

    def gpu_count(self) -> int:
        return 0

    def describe(self) -> Iterator[str]:
        """Yield the phrases that `thinc-shims info` shows."""
        count = self.gpu_count()
        yield f"{count} GPU{'s' * (count > 1)}" if count else "CPU only"
        if count and not devices.HAS_CUPY:
            yield "which Thinc can't use without CuPy"

    def survive_fork(self, backend: Any) -> bool:
        """Prepare a process that was forked after the framework ran.

        Return False if it would hang.
        """
        return False

    def check_fork(self, backend: Backend) -> None:
        """Refuse to run in a forked child, where the framework would wait for its lost threads."""
        if self.name not in _running:
            refuse_fork(self.name, lambda: self.survive_fork(backend))


def refuse_fork(name: str, survive: Callable[[], bool] = lambda: False) -> None:
    """Note that `name` runs here. If it ran before a fork, raise unless it can `survive`."""
    pid = os.getpid()
    if _first_run.setdefault(name, pid) != pid and not survive():
        raise ShimError(
            f"{name} ran before this process was forked, and would hang here. Call "
            'multiprocessing.set_start_method("spawn") at the start of the program.'
        )
    _first_run[name] = pid
    _running.add(name)


class GlobalRng:
    """A framework's global random state. The defaults suit one that has none."""

    saver: Any = None
    """The checkpoint saver for the framework's generator objects."""

    def seed(self, seed: int) -> None:
        """Seed the state, unless Thinc's `fix_random_seed` does that."""

    def get_state(self) -> Any:
        """Return the state as plain data and NumPy arrays."""

    def set_state(self, state: Any) -> None:
        """Restore what `get_state` gave."""

    def position(self) -> Any:
        """Return as much of the state as `seek` can restore with no other effect."""
        return self.get_state()

    def seek(self, position: Any) -> None:
        """Go to what `position` gave."""
        self.set_state(position)

    def arrays(self) -> dict[str, numpy.ndarray]:
        """Return the state as the named arrays that a signature lists."""
        return {}

    def preserve(self, stack: contextlib.ExitStack) -> None:
        """Arrange for the state to be as it is now when `stack` closes."""
        stack.callback(self.set_state, self.get_state())
