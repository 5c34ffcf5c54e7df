"""A PyLayer through Paddle's own, or its `pylayer` operator in a static graph."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from importlib import resources
from typing import Any

import paddle
from paddle.static.nn import static_pylayer

from thinc_shims.errors import ShimError
from thinc_shims.pylayer.node import Autograd, Node, PyLayerSupport, UsedOutputs
from thinc_shims.pylayer.ops import TensorSpec

from . import _compat
from .autograd import refuse_second_backward

# Where `to_static(full_graph=False)` can't keep a call in its graph, it should just run our code.
# Its bytecode translator fails on that.
_compat.never_translate(str(resources.files(__name__.partition(".")[0])) + os.sep)

_IN_METHOD = ContextVar("in_method", default=False)


class EagerAutograd(Autograd):
    """Paddle's autograd in dynamic mode."""

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, paddle.Tensor | paddle.pir.Value)

    def is_float(self, tensor: Any) -> bool:
        return paddle.is_floating_point(tensor) or paddle.is_complex(tensor)

    def detach(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def flagged(self, copy: Any, is_trained: bool) -> Any:
        if is_trained:
            copy.stop_gradient = False
        return copy

    def is_trained(self, tensor: Any) -> bool:
        return not tensor.stop_gradient

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def version(self, tensor: Any) -> int:
        return tensor.inplace_version

    def zeros(self, spec: TensorSpec) -> Any:
        return paddle.zeros(spec.shape, spec.dtype)

    def conform(self, gradient: Any, spec: TensorSpec, name: str) -> Any:
        # It is copied, because Paddle sums into the gradient that it is given.
        return gradient.astype(spec.dtype).clone()

    @contextlib.contextmanager
    def untracked(self, name: str) -> Iterator[None]:
        translator = _compat.set_translator(None)
        try:
            with paddle.no_grad():
                yield
        finally:
            _compat.set_translator(translator)

    def wanted(self, inputs: Sequence) -> list[int]:
        """List the positions of the inputs that need a gradient."""
        return [i for i, x in enumerate(inputs) if not x.stop_gradient and self.is_float(x)]

    def attach(self, node: Node, inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        if not (self.wanted(inputs) and any(node.differentiable) and paddle.is_grad_enabled()):
            return [self.detach(tensor) for tensor in outputs]
        return Joint(node, inputs, kept).join(outputs)[0]


class Joint:
    """The link between one call of a PyLayer and Paddle's graph.

    It holds no output, since the outputs hold it, and Paddle would never free that cycle.
    """

    def __init__(self, node: Node, inputs: Sequence, kept: Sequence) -> None:
        self.node, self.inputs, self.kept = node, inputs, kept
        self.wanted = EAGER.wanted(inputs)
        self.versions = [tensor.inplace_version for tensor in inputs]

    def join(self, outputs: Sequence) -> tuple[list, Sequence]:
        """Attach the outputs to the graph, and return them and the hidden tensors.

        The hidden tensors are further outputs, so that a second derivative that needs them shows.
        """
        outputs = [EAGER.detach(tensor) for tensor in outputs]
        values = self.node.select(outputs)
        results = (*values, *[tensor.detach() for tensor in self.node.hidden(self.kept)])
        # They are passed in a function, as Paddle would take tensors in a tuple for inputs.
        backward = self.backward
        attached = Joined.apply(backward, lambda: results, *[self.inputs[i] for i in self.wanted])
        attached = [attached] if EAGER.is_tensor(attached) else attached
        refuse_second_backward(attached, backward)
        return self.node.merge(attached[: len(values)], outputs), attached[len(values) :]

    def backward(self, gradients: Sequence) -> tuple:
        node, count = self.node, sum(self.node.differentiable)
        if any(gradient is not None for gradient in gradients[count:]):
            raise node.no_second_derivative()
        kept = self._tracked() if paddle.is_grad_enabled() else self.kept
        d_inputs = node.backward(kept, node.spread(gradients[:count]))
        return tuple(
            EAGER.zeros(node.inputs[i]) if d_inputs[i] is None else d_inputs[i] for i in self.wanted
        )

    def _tracked(self) -> list:
        node = self.node
        if self.kept and [tensor.inplace_version for tensor in self.inputs] != self.versions:
            raise ShimError(
                f"Can't prepare a second derivative through {node.op.__name__}: one of its inputs "
                "has since been changed in place. Change a clone of it instead."
            )
        found = dict(zip(node.sources, self.kept, strict=True))
        outputs = [
            found[position] if position in found else EAGER.zeros(spec)
            for position, spec in enumerate(node.outputs, len(self.inputs))
        ]
        return node.tracked(self.kept, self.inputs, *self.join(outputs))


class Joined(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, pull: Callable, results: Callable[[], tuple], *sources: Any) -> tuple:
        ctx.pull = pull
        ctx.set_materialize_grads(False)
        return results()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        return ctx.pull(gradients)


class StaticAutograd(EagerAutograd):
    """Paddle's autograd while it builds a static graph."""

    def is_traced(self, tensor: Any) -> bool:
        return True

    def read(self, argument: Any, name: str) -> Any:
        # `to_static` turns a tensor into a value of its graph only where code names it.
        return _compat.graph_value(argument)

    def detach(self, tensor: Any) -> Any:
        result = tensor.clone()
        result.stop_gradient = True
        return result

    def copy(self, tensor: Any) -> Any:
        return self.detach(tensor)

    def version(self, tensor: Any) -> int:
        return 0

    def spec(self, tensor: Any) -> TensorSpec:
        return TensorSpec(tuple(None if size < 0 else size for size in tensor.shape), tensor.dtype)

    def conform(self, gradient: Any, spec: TensorSpec, name: str) -> Any:
        return gradient

    def convert(self, method: Callable) -> Callable:
        converted = _compat.convert_to_static(method)

        def call(*args: Any, **kwargs: Any) -> Any:
            token = _IN_METHOD.set(True)
            try:
                return converted(*args, **kwargs)
            finally:
                _IN_METHOD.reset(token)

        return call

    def attach(self, node: Node, inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        outputs = [self.detach(tensor) for tensor in outputs]
        wanted, values = self.wanted(inputs), node.select(outputs)
        # A PyLayer inside another's method must not nest two operators.
        if not (wanted and values) or _IN_METHOD.get():
            return outputs
        kept = [self.detach(self.read(tensor, "")) for tensor in kept]
        sources = [inputs[i].clone() for i in wanted]
        ctx, arrivals = _compat.static_context(), UsedOutputs(node)

        def forward(sources: list, outputs: list, kept: list) -> list:
            ctx.save_for_backward(
                *[[x.clone() for x in group] for group in (sources, outputs, kept)]
            )
            return [tensor.clone() for tensor in node.select(outputs)]

        def backward(*gradients: Any) -> list:
            sources, outputs, kept = ctx.saved_tensor()
            given = node.spread(arrivals.real(gradients))
            if node.materialize:
                pairs = zip(given, outputs, strict=True)
                given = [paddle.zeros_like(y) if dy is None else dy for dy, y in pairs]
            d_inputs = node.backward(kept, given)
            d_sources = [_like(x, d_inputs[i]) for i, x in zip(wanted, sources, strict=True)]
            return [*d_sources, *[None] * (len(outputs) + len(kept))]

        attached = static_pylayer(forward, [sources, outputs, kept], backward)
        attached = attached if isinstance(attached, list) else [attached]
        for tensor in attached:
            tensor.stop_gradient = False
        return node.merge(arrivals.watch(attached, _hook), outputs)


def _like(tensor: Any, gradient: Any) -> Any:
    """Give a gradient the very type of its input, unknown sizes included, for the operator."""
    if gradient is None:
        return paddle.zeros_like(tensor)
    gradient = gradient.astype(tensor.dtype)
    if -1 not in (*tensor.shape, *gradient.shape):
        return gradient.clone()
    sizes = paddle.shape(tensor)
    return gradient.reshape([sizes[i] if n < 0 else n for i, n in enumerate(tensor.shape)])


def _hook(tensor: Any, notify: Callable[[], None]) -> Any:
    """Return a copy of the tensor that calls `notify` when its gradient is traced."""

    def backward(gradient: Any) -> Any:
        notify()
        return gradient.clone()

    result = static_pylayer(lambda x: x.clone(), [tensor], backward)
    result.stop_gradient = False
    return result


EAGER, STATIC = EagerAutograd(), StaticAutograd()


class PaddleSupport(PyLayerSupport):
    def autograd(self) -> Autograd:
        return EAGER if paddle.in_dynamic_mode() else STATIC


PYLAYER = PaddleSupport()
