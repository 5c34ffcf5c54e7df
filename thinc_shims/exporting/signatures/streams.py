"""The global random streams, which a model may draw from without holding them."""

import contextlib
import importlib
import random
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy
from thinc.compat import has_cupy_gpu

from ...shims.process import Seeds
from ...training import randomness


def support(framework: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.on_{framework}")


def _frameworks() -> list[ModuleType]:
    return list(map(support, randomness.frameworks()))


def states() -> dict[str, numpy.ndarray]:
    state: Any = numpy.random.get_state()
    found = {
        "python": numpy.array(random.getstate()[1], "uint32"),
        "numpy": numpy.append(state[1], numpy.uint32(state[2])),
    }
    for framework in _frameworks():
        found |= framework.stream_states()
    return found


@contextlib.contextmanager
def kept() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        if Seeds.generator is not None:
            bits = Seeds.generator.bit_generator
            stack.callback(setattr, bits, "state", bits.state)
        if has_cupy_gpu:  # Its state can't be read, so another stream stands in.
            import cupy

            stack.callback(cupy.random.set_random_state, cupy.random.get_random_state())
            cupy.random.set_random_state(cupy.random.RandomState(0))
        for framework in _frameworks():
            framework.keep_streams(stack)
        yield
