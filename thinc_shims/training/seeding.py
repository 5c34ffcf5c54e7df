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
    for name, framework in FRAMEWORKS.items():
        if framework.packages[0] in sys.modules:
            for backend in require(name).BACKENDS[:1]:
                backend.seed(seed % 2**32)
    thinc.util.fix_random_seed(seed)
    Seeds.generator = numpy.random.default_rng(seed % 2**64)
