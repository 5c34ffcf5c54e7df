"""A PyLayer through `tf.custom_gradient`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from thinc_shims.errors import ShimError
from thinc_shims.pylayer.node import Autograd, Node, PyLayerSupport, UsedOutputs
from thinc_shims.pylayer.ops import TensorSpec

from . import _compat


class TensorFlowAutograd(Autograd):
    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, tf.Tensor | tf.Variable) or _compat.is_composite(obj)

    def is_float(self, tensor: Any) -> bool:
        return tensor.dtype.is_floating or tensor.dtype.is_complex

    def is_traced(self, tensor: Any) -> bool:
        return not tf.executing_eagerly()

    def read(self, argument: Any, name: str) -> Any:
        if not isinstance(argument, tf.Tensor | tf.Variable | tf.IndexedSlices):
            raise ShimError(
                f"{name} takes and returns dense tensors, not a {type(argument).__name__}. "
                "Use its values, or make it dense."
            )
        return tf.convert_to_tensor(argument)

    def detach(self, tensor: Any) -> Any:
        return tf.stop_gradient(tensor)

    def copy(self, tensor: Any) -> Any:
        return tf.convert_to_tensor(tensor)  # The gradient of a gather comes as IndexedSlices.

    def spec(self, tensor: Any) -> TensorSpec:
        shape = tensor.shape
        if shape.is_fully_defined():
            return TensorSpec(tuple(shape), tensor.dtype)
        sizes = tf.shape(tf.convert_to_tensor(tensor))
        return TensorSpec(None if shape.rank is None else tuple(shape), tensor.dtype, sizes)

    def zeros(self, spec: TensorSpec) -> Any:
        return tf.ensure_shape(tf.zeros(_sizes(spec), spec.dtype), spec.shape)

    def conform(self, gradient: Any, spec: TensorSpec, name: str) -> Any:
        if not self.is_float(spec):
            return None
        gradient = tf.cast(self.read(gradient, name), spec.dtype)
        if spec.rest is None and gradient.shape.is_fully_defined():
            return gradient
        found, sizes = tf.shape(gradient), _sizes(spec)
        # Each starts with its rank, and both are cut to one length, as `equal` would broadcast.
        first, second = (tf.concat([tf.shape(x), x], 0) for x in (found, sizes))
        length = tf.minimum(tf.size(first), tf.size(second))
        message = f"{name} has the wrong shape. Return the input's shape. Found and expected:"
        fits = tf.reduce_all(first[:length] == second[:length])
        with tf.control_dependencies([tf.debugging.Assert(fits, [message, found, sizes], 32)]):
            # XLA drops assertions, but not a reshape.
            return tf.ensure_shape(tf.reshape(gradient, sizes), spec.shape)

    def convert(self, method: Callable) -> Callable:
        return method if tf.executing_eagerly() else _compat.with_autograph(method)

    @contextlib.contextmanager
    def untracked(self, name: str) -> Iterator[None]:
        with tf.GradientTape() as tape:
            yield
        if variables := tape.watched_variables():
            raise ShimError(
                f"{name}.forward uses the trainable variable {variables[0].name}, which is not "
                "among its arguments, so it would get no gradient. Pass it as an argument."
            )

    def attach(self, node: Node, inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        name = node.op.__name__
        outputs = [tf.stop_gradient(self.read(tensor, name)) for tensor in outputs]
        kept = [tf.stop_gradient(self.read(tensor, name)) for tensor in kept]
        values, arrivals = node.select(outputs), UsedOutputs(node)
        if not values:
            return outputs

        def refuse() -> None:
            raise node.no_second_derivative()

        def backward(*gradients: Any) -> list:
            floats = [tensor for tensor in inputs if self.is_float(tensor)]
            hidden = [_hook(tensor, refuse, floats) for tensor in node.hidden(kept)]
            tracked = node.tracked(kept, inputs, attached, hidden)
            d_inputs = node.backward(tracked, node.spread(arrivals.real(gradients)))
            return [*d_inputs, *[None] * len(values)]

        @tf.custom_gradient
        def joined(*tensors: Any) -> tuple[list, Callable]:
            return list(tensors[len(inputs) :]), backward

        attached = node.merge(arrivals.watch(joined(*inputs, *values), _hook), outputs)
        return attached


def _sizes(spec: TensorSpec) -> Any:
    return tf.constant(spec.shape, tf.int32) if spec.rest is None else spec.rest


def _hook(tensor: Any, notify: Callable[[], None], sources: Sequence = ()) -> Any:
    """Return `tensor` as if it depended on `sources` too. Taking its gradient calls `notify`."""

    def backward(gradient: Any) -> list:
        notify()
        return [gradient, *[None] * len(sources)]

    return tf.custom_gradient(lambda first, *rest: (first, backward))(tensor, *sources)


PYLAYER = PyLayerSupport(TensorFlowAutograd())
