"""TensorFlow's global random state, and that of a traced `tf.Module`."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import stateful_random_ops

from thinc_shims.backend.runtime import GlobalRng
from thinc_shims.rng import Seeds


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


_STAND_INS = {
    "RandomUniform": tf.random.stateless_uniform,
    "RandomUniformInt": tf.random.stateless_uniform,
    "RandomStandardNormal": tf.random.stateless_normal,
    "TruncatedNormal": tf.random.stateless_truncated_normal,
}
_STATEFUL = {*_STAND_INS, "Multinomial", "RandomGamma", "RandomPoissonV2", "RandomShuffle"}


class TracedRng:
    """Gives a traced `tf.Module` its random numbers from a generator whose state can be saved.

    An operation such as the one in `tf.nn.dropout` keeps its state inside its kernel, where
    nothing can read or set it. So while a training pass is traced, a generator draws in its place.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.hidden: set[str] = set()
        """The operations that were traced and still keep their own position."""
        self._seed = seed
        self._traces = 0
        self._generator: tf.random.Generator | None = None

    @contextlib.contextmanager
    def tracing(self, training: bool) -> Iterator[None]:
        if not tf.inside_function():
            yield
            return
        graph = tf.compat.v1.get_default_graph()
        if self._seed is None:
            self._seed = int(Seeds.fresh().integers(2**31))
        if graph.seed is not None:
            # Under a global seed every graph draws the same numbers, and so would every clone.
            self._traces += 1
            graph.seed = int(numpy.random.default_rng([self._seed, self._traces]).integers(2**30))
        if not training:
            yield
            return

        # Eager operations, such as those that make the generator, give their name by position.
        def replace(
            kind: str, inputs: Any, _attrs: Any, outputs: Any, *_: Any, **place: Any
        ) -> Any:
            # Not inside the model's own tf.functions, which outlive us and would keep our variable.
            if kind in _STAND_INS and place.get("graph") is graph:
                return [self._draw(kind, inputs, outputs[0])]
            self.hidden.update({kind} & _STATEFUL)
            return None

        op_callbacks.add_op_callback(replace)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(replace)
        for function in graph._functions.values():
            self.hidden |= {node.op for node in function.cached_definition.node_def} & _STATEFUL

    def _draw(self, kind: str, inputs: Sequence[tf.Tensor], output: tf.Tensor) -> tf.Tensor:
        shape, *bounds = inputs
        seed = self._made().make_seeds(1)[:, 0]
        drawn = _STAND_INS[kind](shape, seed, *bounds, dtype=output.dtype)
        drawn.set_shape(output.shape)
        output.op._update_input(0, tf.zeros_like(shape))  # It still runs, so leave it no work.
        return drawn

    def _made(self) -> tf.random.Generator:
        if self._generator is None:
            with tf.init_scope():
                self._generator = tf.random.Generator.from_seed(self._seed)
        return self._generator

    def get_state(self) -> tuple[int | None, Any]:
        return self._seed, self._generator and self._generator.state.numpy()

    def set_state(self, state: tuple[int | None, Any]) -> None:
        """The graphs that were traced until now must be forgotten."""
        self._seed, self._generator = state[0], None
        if state[1] is not None:
            self._made().reset(state[1])


class TensorFlowRng(GlobalRng):
    saver = GeneratorSaver

    def seed(self, seed: int) -> None:
        tf.random.set_seed(seed)

    def get_state(self) -> dict[str, Any]:
        eager, generator = context.context(), stateful_random_ops.global_generator
        is_seeded = eager._seed is not None
        return {
            "seed": int(eager._seed) if is_seeded else None,
            # Under a global seed, each eager operation takes its own seed from this.
            "operations": numpy.array(eager._rng.getstate()[1], "uint32") if is_seeded else None,
            "generator": None if generator is None else generator.state.numpy(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        tf.random.set_seed(state["seed"])
        if state["operations"] is not None:
            source = context.context()._rng
            source.setstate((source.VERSION, tuple(state["operations"].tolist()), None))
        if state["generator"] is not None:
            tf.random.get_global_generator().reset(state["generator"])

    def arrays(self) -> dict[str, numpy.ndarray]:
        generator = stateful_random_ops.global_generator
        return {} if generator is None else {"tensorflow": generator.state.numpy()}

    def preserve(self, stack: contextlib.ExitStack) -> None:
        """Without `set_seed`, which would restart each operation that has a seed of its own."""
        if (generator := stateful_random_ops.global_generator) is not None:
            stack.callback(generator.state.assign, generator.state.numpy())
        if hasattr(eager := context.context(), "_rng"):
            # Other seeds for operations, because a kernel that has run with one keeps a count.
            stack.callback(setattr, eager, "_rng", eager._rng)
            eager._rng = random.Random("signature")


RNG = TensorFlowRng()
