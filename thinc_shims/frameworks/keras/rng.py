"""Keras's global random state, which layers without a seed generator use."""

import contextlib
from typing import Any

import keras
import numpy

from thinc_shims.backend.runtime import GlobalRng

from . import _compat


class GeneratorSaver:
    """The checkpoint saver for a `keras.random.SeedGenerator`."""

    @staticmethod
    def accepts(obj: Any) -> bool:
        return isinstance(obj, keras.random.SeedGenerator)

    @staticmethod
    def get_state(obj: keras.random.SeedGenerator) -> list[int]:
        return obj.state.numpy().tolist()

    @staticmethod
    def set_state(obj: keras.random.SeedGenerator, state: list[int]) -> None:
        obj.state.assign(numpy.array(state).astype(obj.state.dtype))


class KerasRng(GlobalRng):
    saver = GeneratorSaver

    def seed(self, seed: int) -> None:
        if (generator := _compat.global_generator()) is None:
            keras.utils.set_random_seed(seed)
        else:  # It changes in place, because graphs that were traced earlier go on reading it.
            GeneratorSaver.set_state(generator, [seed % 2**30, 0])

    def get_state(self) -> list[int] | None:
        # Making the generator would draw from Python's RNG, and so change the run.
        generator = _compat.existing_global_generator()
        return None if generator is None else GeneratorSaver.get_state(generator)

    def set_state(self, state: list[int] | None) -> None:
        if state is not None and (generator := _compat.global_generator()) is not None:
            GeneratorSaver.set_state(generator, state)

    def arrays(self) -> dict[str, numpy.ndarray]:
        state = self.get_state()
        return {} if state is None else {"keras": numpy.array(state, "uint32")}

    def preserve(self, stack: contextlib.ExitStack) -> None:
        if (state := self.get_state()) is None:  # It is made on first use, from Python's RNG.
            stack.callback(_compat.forget_global_generator)
        stack.callback(self.set_state, state)


RNG = KerasRng()
