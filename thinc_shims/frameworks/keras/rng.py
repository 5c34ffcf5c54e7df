"""Keras's global random state, which layers without a seed generator use."""

import contextlib
from typing import Any

import keras
import numpy
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute
from keras.src.random.seed_generator import global_seed_generator

from thinc_shims.backend.runtime import GlobalRng


class GeneratorSaver:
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
        # In place, because graphs that were traced earlier go on reading this variable.
        state = global_seed_generator().state
        state.assign(numpy.array([seed % 2**30, 0], state.dtype))

    def get_state(self) -> list[int] | None:
        # Making the generator would draw from Python's stream, and so change the run.
        generator = get_global_attribute("global_seed_generator")
        return None if generator is None else GeneratorSaver.get_state(generator)

    def set_state(self, state: list[int] | None) -> None:
        if state is not None:
            GeneratorSaver.set_state(global_seed_generator(), state)

    def arrays(self) -> dict[str, numpy.ndarray]:
        state = self.get_state()
        return {} if state is None else {"keras": numpy.array(state, "uint32")}

    def preserve(self, stack: contextlib.ExitStack) -> None:
        if (state := self.get_state()) is None:  # It is made on first use, from Python's stream.
            stack.callback(set_global_attribute, "global_seed_generator", None)
        stack.callback(self.set_state, state)


RNG = KerasRng()
