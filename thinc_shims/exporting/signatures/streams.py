"""The global random streams, which a model may draw from without holding them."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator

import numpy

from ...shims.process import Seeds


def _paddle():  # type: ignore[no-untyped-def]
    return sys.modules.get("paddle")


def states() -> dict[str, numpy.ndarray]:
    _, keys, position, *_ = numpy.random.get_state()
    return {"numpy": numpy.append(keys, numpy.uint32(position))}


@contextlib.contextmanager
def kept() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        if Seeds.generator is not None:
            bits = Seeds.generator.bit_generator
            stack.callback(setattr, bits, "state", copy.deepcopy(bits.state))
        for name in ("torch", "paddle"):
            if module := sys.modules.get(name):
                stack.callback(module.set_rng_state, module.get_rng_state())
        yield
