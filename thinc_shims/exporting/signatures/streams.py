"""The global random streams, which a model may draw from without holding them."""

import contextlib
import importlib
import random
import sys
from collections.abc import Iterator
from types import ModuleType

import numpy
from thinc.compat import has_cupy_gpu

from ...shims.process import Seeds


def support(framework: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.on_{framework}")


def _frameworks() -> list[ModuleType]:
    """JAX has no global stream."""
    names = filter(sys.modules.get, ("torch", "paddle", "tensorflow", "keras"))
    return list(map(support, names))


def states() -> dict[str, numpy.ndarray]:
    _, keys, position, *_ = numpy.random.get_state()
    found = {
        "python": numpy.array(random.getstate()[1], "uint32"),
        "numpy": numpy.append(keys, numpy.uint32(position)),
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
            stack.enter_context(framework.streams_kept())
        yield
