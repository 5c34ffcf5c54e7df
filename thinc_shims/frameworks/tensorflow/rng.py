"""TensorFlow's global random state, and that of a traced `tf.Module`."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import tensorflow as tf

from thinc_shims.backend.runtime import GlobalRng
from thinc_shims.rng import Seeds

from . import _compat


class GeneratorSaver:
    """The checkpoint saver for a `tf.random.Generator`."""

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
    """A generator whose state can be saved, from which a traced `tf.Module` draws its numbers.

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
        """Seed the graph that is being traced, and in training replace its random operations."""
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
            # The model's own tf.functions are left alone: they would keep our variable alive.
            if kind in _STAND_INS and place.get("graph") is graph:
                return [self._draw(kind, inputs, outputs[0])]
            self.hidden.update({kind} & _STATEFUL)
            return None

        with _compat.op_callback(replace):
            yield
        traced = graph.as_graph_def()
        bodies = [function.node_def for function in traced.library.function]
        if _compat.why_no_op_callbacks():
            bodies.append(traced.node)
        self.hidden |= {node.op for body in bodies for node in body} & _STATEFUL

    def _draw(self, kind: str, inputs: Sequence[tf.Tensor], output: tf.Tensor) -> tf.Tensor:
        shape, *bounds = inputs
        seed = self._made().make_seeds(1)[:, 0]
        drawn = _STAND_INS[kind](shape, seed, *bounds, dtype=output.dtype)
        drawn.set_shape(output.shape)
        _compat.empty_random_op(output.op, shape)
        return drawn

    def _made(self) -> tf.random.Generator:
        if self._generator is None:
            with tf.init_scope():
                self._generator = tf.random.Generator.from_seed(self._seed)
        return self._generator

    def get_state(self) -> tuple[int | None, Any]:
        return self._seed, self._generator and self._generator.state.numpy()

    def seek(self, state: tuple[int | None, Any]) -> bool:
        """Go to another position of the same generator, if `state` is one. The graphs follow."""
        if self._generator is None or state[0] != self._seed or state[1] is None:
            return False
        self._generator.reset(state[1])
        return True

    def set_state(self, state: tuple[int | None, Any]) -> None:
        """Restore what `get_state` gave. The caller must then forget the graphs traced so far."""
        self._seed, self._generator = state[0], None
        if state[1] is not None:
            self._made().reset(state[1])


class TensorFlowRng(GlobalRng):
    saver = GeneratorSaver

    def seed(self, seed: int) -> None:
        tf.random.set_seed(seed)

    def get_state(self) -> dict[str, Any]:
        source, generator = _compat.operation_seeds(), _compat.global_generator()
        return {
            "seed": _compat.global_seed(),
            "operations": None if source is None else numpy.array(source.getstate()[1], "uint32"),
            "generator": None if generator is None else generator.state.numpy(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        tf.random.set_seed(state["seed"])
        if state["operations"] is not None and (source := _compat.operation_seeds()):
            source.setstate((source.VERSION, tuple(state["operations"].tolist()), None))
        if state["generator"] is not None:
            tf.random.get_global_generator().reset(state["generator"])

    def position(self) -> numpy.ndarray | None:
        return self.arrays().get("tensorflow")

    def seek(self, position: numpy.ndarray | None) -> None:
        if position is not None:
            tf.random.get_global_generator().reset(position)

    def arrays(self) -> dict[str, numpy.ndarray]:
        generator = _compat.global_generator()
        return {} if generator is None else {"tensorflow": generator.state.numpy()}

    def preserve(self, stack: contextlib.ExitStack) -> None:
        """Arrange for the state to be as it is now when `stack` closes.

        This avoids `set_seed`, which would restart each operation that has a seed of its own.
        """
        if (generator := _compat.global_generator()) is not None:
            stack.callback(generator.state.assign, generator.state.numpy())
        if source := _compat.operation_seeds():
            # Operations get other seeds, because a kernel that has run with one keeps a count.
            stack.callback(_compat.set_operation_seeds, source)
            _compat.set_operation_seeds(random.Random("signature"))


RNG = TensorFlowRng()
