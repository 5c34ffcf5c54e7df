"""A PyLayer through `torch.autograd.Function`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from thinc_shims.errors import ShimError
from thinc_shims.pylayer.node import Autograd, Node, PyLayerSupport
from thinc_shims.pylayer.ops import TensorSpec

from . import _compat

with torch.inference_mode(False):
    _TRAINED_ONE = torch.ones((), device="cpu", requires_grad=True)


class TorchAutograd(Autograd):
    """torch's autograd, eager or compiled."""

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, torch.Tensor)

    def is_float(self, tensor: Any) -> bool:
        return tensor.dtype.is_floating_point or tensor.dtype.is_complex

    def is_traced(self, tensor: Any) -> bool:
        return torch.compiler.is_compiling()

    def detach(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def isolated(self, tensor: Any) -> Any:
        if not (torch.compiler.is_compiling() or _compat.is_in_transform()):
            return super().isolated(tensor)
        with torch.enable_grad():  # These refuse `requires_grad_`. The outputs are detached later.
            return tensor.clone()

    def flagged(self, copy: Any, is_trained: bool) -> Any:
        if not is_trained or copy.requires_grad:
            return copy
        if torch.compiler.is_compiling():
            with torch.enable_grad():
                return (copy * _TRAINED_ONE).to(copy.dtype)
        return copy if _compat.is_in_transform() else copy.requires_grad_()

    def is_trained(self, tensor: Any) -> bool:
        return tensor.requires_grad

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def version(self, tensor: Any) -> int:
        if torch.compiler.is_compiling() or tensor.is_inference():
            return 0
        return _compat.version_of(tensor)

    def spec(self, tensor: Any) -> TensorSpec:
        return TensorSpec(tuple(tensor.shape), tensor.dtype, tensor.device)

    def zeros(self, spec: TensorSpec) -> Any:
        return torch.zeros(spec.shape, dtype=spec.dtype, device=spec.rest)

    def conform(self, gradient: Any, spec: TensorSpec, name: str) -> Any:
        return gradient.to(spec.dtype) if self.is_float(spec) else None

    def untracked(self, name: str) -> contextlib.AbstractContextManager:
        return torch.no_grad()

    def attach(self, node: Node, inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        outputs = [tensor.detach() for tensor in outputs]
        values = node.select(outputs)
        if not values:
            return outputs
        kept = [tensor.detach() for tensor in kept]
        if not torch.compiler.is_compiling():
            attached = _EagerFunction.apply(node, *inputs, *outputs, *kept)
        elif _compat.is_compiling_transform():
            # The compiler would inline `forward` and never call `backward`.
            raise ShimError(
                f"torch.compile can't keep {node.op.__name__}.backward inside a torch.func "
                "transform such as vmap or grad. Leave that transform uncompiled."
            )
        elif not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            return outputs
        else:
            # The inputs are views, because the compiler refuses one tensor as two arguments.
            attached = _CompiledFunction.apply(
                node, *[x.view_as(x) for x in inputs], *outputs, *kept
            )
        return node.merge(attached[: len(values)], outputs)


def _split(node: Node, tensors: Sequence) -> tuple[Sequence, Sequence, Sequence]:
    first, second = len(node.inputs), len(node.inputs) + len(node.outputs)
    return tensors[:first], tensors[first:second], tensors[second:]


def _backward(node: Node, kept: Sequence, gradients: Sequence) -> tuple:
    d_inputs = node.backward(kept, node.spread(gradients))
    return (None, *d_inputs, *[None] * (len(node.outputs) + len(kept)))


class _EagerFunction(torch.autograd.Function):
    """The node for eager mode.

    The hidden tensors are further outputs, so that a second derivative that needs them shows.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(node: Node, *tensors: Any) -> tuple:
        _, outputs, kept = _split(node, tensors)
        # An argument returned as it is would be a view, which can't be changed in place.
        return tuple([x.detach() for x in (*node.select(outputs), *node.hidden(kept))])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        node = ctx.node = inputs[0]
        sources, outputs, kept = _split(node, inputs[1:])
        count = sum(node.differentiable)
        outputs = node.merge(output[:count], outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*node.tracked(kept, sources, outputs, output[count:]))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        count = sum(ctx.node.differentiable)
        if any(gradient is not None for gradient in gradients[count:]):
            raise ctx.node.no_second_derivative()
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return _backward(ctx.node, ctx.saved_tensors, gradients[:count])


class _CompiledFunction(torch.autograd.Function):
    """The node for `torch.compile`.

    The compiler can't trace `set_materialize_grads`, and has no second derivatives.
    """

    @staticmethod
    def forward(ctx: Any, node: Node, *tensors: Any) -> tuple:
        _, outputs, kept = _split(node, tensors)
        ctx.node = node
        ctx.save_for_backward(*kept)
        return tuple([tensor.clone() for tensor in node.select(outputs)])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        return _backward(ctx.node, ctx.saved_tensors, gradients)


PYLAYER = PyLayerSupport(TorchAutograd())
