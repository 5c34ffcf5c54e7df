"""One seed for every framework."""

import numbers
import sys

import numpy
import thinc.util

from ..errors import ShimError
from ..shims.lookup import FRAMEWORKS, require
from ..shims.process import Seeds


def fix_random_seed(seed: int = 0) -> None:
    """Seed Python, NumPy, CuPy, each imported framework, and the dropout of wrapped models."""
    if not isinstance(seed, numbers.Integral):
        raise ShimError(f"The seed must be an integer, not {seed!r}.")
    seed = int(seed)
    seed_frameworks(seed % 2**32)
    thinc.util.fix_random_seed(seed)
    Seeds.generator = numpy.random.default_rng(seed % 2**64)


def imported_frameworks() -> list[str]:
    return [name for name, entry in FRAMEWORKS.items() if sys.modules.get(entry.packages[0])]


def seed_frameworks(seed: int) -> list[str]:
    """Seed the imported frameworks that Thinc doesn't, and say which are imported."""
    for name in imported_frameworks():
        require(name).BACKENDS[0].seed(seed)
    return imported_frameworks()
