"""Keras's global random stream, as plain data."""

from typing import Any

import keras
import numpy
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.random.seed_generator import global_seed_generator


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


def get_state() -> list[int] | None:
    # Making the generator would draw from Python's stream, and so change the run.
    generator = get_global_attribute("global_seed_generator")
    return None if generator is None else GeneratorSaver.get_state(generator)


def set_state(state: list[int] | None) -> None:
    if state is not None:
        GeneratorSaver.set_state(global_seed_generator(), state)
