"""TensorFlow's global random streams."""

import contextlib
import random
from collections.abc import Iterator

import numpy
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops


def stream_states() -> dict[str, numpy.ndarray]:
    generator = stateful_random_ops.global_generator
    return {} if generator is None else {"tensorflow": generator.state.numpy()}


@contextlib.contextmanager
def streams_kept() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if (generator := stateful_random_ops.global_generator) is not None:
            stack.callback(generator.state.assign, generator.state.numpy())
        if hasattr(eager := context.context(), "_rng"):
            # Other seeds for operations, because a kernel that has run with one keeps a count.
            stack.callback(setattr, eager, "_rng", eager._rng)
            eager._rng = random.Random("signature")
        yield
