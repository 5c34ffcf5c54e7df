"""TensorFlow's global random streams, as plain data."""

from typing import Any

import numpy
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops


def get_state() -> dict[str, Any]:
    eager, generator = context.context(), stateful_random_ops.global_generator
    is_seeded = eager._seed is not None
    return {
        "seed": int(eager._seed) if is_seeded else None,
        # Under a global seed, each eager operation takes its own seed from this.
        "operations": numpy.array(eager._rng.getstate()[1], "uint32") if is_seeded else None,
        "generator": None if generator is None else generator.state.numpy(),
    }


def set_state(state: dict[str, Any]) -> None:
    tf.random.set_seed(state["seed"])
    if state["operations"] is not None:
        source = context.context()._rng
        source.setstate((source.VERSION, tuple(state["operations"].tolist()), None))
    if state["generator"] is not None:
        tf.random.get_global_generator().reset(state["generator"])


class GeneratorSaver:
    @staticmethod
    def accepts(obj: Any) -> bool:
        return isinstance(obj, tf.random.Generator)

    @staticmethod
    def get_state(obj: tf.random.Generator) -> numpy.ndarray:
        return obj.state.numpy()

    @staticmethod
    def set_state(obj: tf.random.Generator, state: numpy.ndarray) -> None:
        obj.reset(state)
