"""The random stream that Keras uses where a layer has no seed generator."""

import contextlib

import numpy
from keras.src.backend.common.global_state import set_global_attribute

from ...shims.keras import randomness


def stream_states() -> dict[str, numpy.ndarray]:
    state = randomness.get_state()
    return {} if state is None else {"keras": numpy.array(state, "uint32")}


def keep_streams(stack: contextlib.ExitStack) -> None:
    if (state := randomness.get_state()) is None:  # It is made on first use, from Python's stream.
        stack.callback(set_global_attribute, "global_seed_generator", None)
    stack.callback(randomness.set_state, state)
