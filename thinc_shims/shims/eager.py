"""What the frameworks that record a graph as they run have in common."""

from typing import Any

from thinc.types import ArgsKwargs

from .. import structures
from .backend import Backend
from .tensors import full


def private(backend: Backend, inputs: ArgsKwargs) -> ArgsKwargs:
    """Copies, which the model may change in place and the caller can't."""
    if len(inputs.args) == 1 and not inputs.kwargs and backend.is_tensor(inputs.args[0]):
        return ArgsKwargs((inputs.args[0].clone(),), {})
    found = structures.leaves(inputs, backend.is_tensor)
    copies = {key: tensor.clone() for key, tensor in {id(x): x for x in found}.items()}
    return structures.replace(inputs, backend.is_tensor, [copies[id(x)] for x in found])


def backward_arguments(backend: Backend, request: ArgsKwargs) -> tuple[list[Any], list[Any]]:
    """Read the arguments of the framework's `autograd.backward`."""

    def bind(tensors: Any, grad_tensors: Any = None, retain_graph: Any = None) -> Any:
        backend.retain_graph = backend.retain_graph or bool(retain_graph)
        return [tensors] if backend.is_tensor(tensors) else list(tensors), grad_tensors

    roots, gradients = bind(*request.args, **request.kwargs)
    if gradients is None:
        gradients = [None] * len(roots)
    elif backend.is_tensor(gradients) or len(roots) == 1 != len(gradients):
        gradients = [gradients]
    if len(roots) != len(gradients):
        return roots, list(gradients)
    # A scalar is a loss, and needs no gradient.
    return roots, [
        full(backend, root.shape, 1) if gradient is None and set(root.shape) <= {1} else gradient
        for root, gradient in zip(roots, gradients, strict=True)
    ]
