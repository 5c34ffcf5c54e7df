"""The random stream that Keras uses where a layer has no seed generator."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy
from keras.src.backend.common import global_state

_NAME = "global_seed_generator"


def stream_states() -> dict[str, numpy.ndarray]:
    generator = global_state.get_global_attribute(_NAME)
    return {} if generator is None else {"keras": _state(generator)}


def _state(generator: Any) -> numpy.ndarray:
    return numpy.array(keras.ops.convert_to_numpy(generator.state))


@contextlib.contextmanager
def streams_kept() -> Iterator[None]:
    generator = global_state.get_global_attribute(_NAME)
    state = None if generator is None else _state(generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(_NAME, generator)  # It is made on first use.
        if generator is not None:
            generator.state.assign(state)
