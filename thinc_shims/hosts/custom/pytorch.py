"""A PyLayer through `torch.autograd.Function`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from ...errors import ShimError
from .call import Call
from .framework import Framework, Template


class Torch(Framework):
    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, torch.Tensor)

    def is_float(self, tensor: Any) -> bool:
        return tensor.dtype.is_floating_point or tensor.dtype.is_complex

    def is_traced(self, tensor: Any) -> bool:
        return torch.compiler.is_compiling()

    def detach(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def version(self, tensor: Any) -> int:
        return 0 if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version

    def template(self, tensor: Any) -> Template:
        return Template(tuple(tensor.shape), tensor.dtype, tensor.device)

    def zeros(self, template: Template) -> Any:
        return torch.zeros(template.shape, dtype=template.dtype, device=template.rest)

    def conform(self, gradient: Any, template: Template, name: str) -> Any:
        return gradient.to(template.dtype) if self.is_float(template) else None

    def untracked(self, name: str) -> contextlib.AbstractContextManager:
        return torch.no_grad()

    def attach(self, call: Call, inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        outputs = [tensor.detach() for tensor in outputs]
        values = call.select(outputs)
        if not values:
            return outputs
        kept = [tensor.detach() for tensor in kept]
        if not torch.compiler.is_compiling():
            attached = Eager.apply(call, *inputs, *outputs, *kept)
        elif torch._C._are_functorch_transforms_active():
            # The compiler would inline `forward` and never call `backward`.
            raise ShimError(
                f"torch.compile can't keep {call.op.__name__}.backward inside a torch.func "
                "transform such as vmap or grad. Leave that transform uncompiled."
            )
        elif not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            return outputs
        else:
            # Views, because the compiler refuses one tensor as two arguments.
            attached = Compiled.apply(call, *[x.view_as(x) for x in inputs], *outputs, *kept)
        return call.merge(attached[: len(values)], outputs)


def _split(call: Call, tensors: Sequence) -> tuple[Sequence, Sequence, Sequence]:
    first, second = len(call.inputs), len(call.inputs) + len(call.outputs)
    return tensors[:first], tensors[first:second], tensors[second:]


def _backward(call: Call, kept: Sequence, gradients: Sequence) -> tuple:
    d_inputs = call.backward(kept, call.spread(gradients))
    return (None, *d_inputs, *[None] * (len(call.outputs) + len(kept)))


class Eager(torch.autograd.Function):
    """The hidden tensors are further outputs, so a second derivative that needs them shows."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *tensors: Any) -> tuple:
        _, outputs, kept = _split(call, tensors)
        # An argument returned as it is would be a view, which can't be changed in place.
        return tuple([x.detach() for x in (*call.select(outputs), *call.hidden(kept))])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        call = ctx.call = inputs[0]
        sources, outputs, kept = _split(call, inputs[1:])
        count = sum(call.differentiable)
        outputs = call.merge(output[:count], outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*call.tracked(kept, sources, outputs, output[count:]))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        count = sum(ctx.call.differentiable)
        if any(gradient is not None for gradient in gradients[count:]):
            raise ctx.call.no_second_derivative()
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return _backward(ctx.call, ctx.saved_tensors, gradients[:count])


class Compiled(torch.autograd.Function):
    """The compiler can't trace `set_materialize_grads`, and has no second derivatives."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple:
        _, outputs, kept = _split(call, tensors)
        ctx.call = call
        ctx.save_for_backward(*kept)
        return tuple([tensor.clone() for tensor in call.select(outputs)])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        return _backward(ctx.call, ctx.saved_tensors, gradients)


TORCH = Torch()
