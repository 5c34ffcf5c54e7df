"""What all shims in a process have in common: the random seed, and whether it was forked."""

import os

import numpy

from ..errors import ShimError
from .backend import Backend

# By the method that answers for a framework, which all its backends inherit.
_first_run: dict[object, int] = {}


def check_fork(backend: Backend) -> None:
    """Call before running a framework, whose thread pools don't exist in a forked child."""
    framework, pid = type(backend).survive_fork, os.getpid()
    if _first_run.setdefault(framework, pid) == pid:
        return
    if not backend.survive_fork():
        raise ShimError(
            f"{backend.name} ran before this process was forked, and would hang here. Call "
            'multiprocessing.set_start_method("spawn") at the start of the program.'
        )
    _first_run[framework] = pid


class Seeds:
    """The source from which models that hold their own random streams are seeded again."""

    generator: numpy.random.Generator | None = None
    """Replaced by each `fix_random_seed`. A shim draws from it when it next trains."""

    @staticmethod
    def fresh() -> numpy.random.Generator:
        # From NumPy's global state, so that it follows the user's seed.
        return numpy.random.default_rng(numpy.random.randint(2**31))
