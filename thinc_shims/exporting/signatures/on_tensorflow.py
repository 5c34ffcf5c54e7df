"""TensorFlow's global random streams."""

import contextlib
import random

import numpy
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops


def stream_states() -> dict[str, numpy.ndarray]:
    generator = stateful_random_ops.global_generator
    return {} if generator is None else {"tensorflow": generator.state.numpy()}


def keep_streams(stack: contextlib.ExitStack) -> None:
    """Without `set_seed`, which would restart each operation that has a seed of its own."""
    if (generator := stateful_random_ops.global_generator) is not None:
        stack.callback(generator.state.assign, generator.state.numpy())
    if hasattr(eager := context.context(), "_rng"):
        # Other seeds for operations, because a kernel that has run with one keeps a count.
        stack.callback(setattr, eager, "_rng", eager._rng)
        eager._rng = random.Random("signature")
