"""A PyLayer through `jax.custom_vjp`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from thinc_shims.errors import ShimError
from thinc_shims.pylayer.node import Autograd, Node, PyLayerSupport
from thinc_shims.pylayer.ops import TensorSpec

from . import _compat
from .programs import make_room


class JaxAutograd(Autograd):
    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, jax.Array)

    def is_float(self, tensor: Any) -> bool:
        return bool(jnp.issubdtype(tensor.dtype, jnp.inexact))

    def is_traced(self, tensor: Any) -> bool:
        return _compat.is_abstract(tensor)

    def detach(self, tensor: Any) -> Any:
        # Without the copy, two arguments with different gradients could be one object.
        return jnp.array(jax.lax.stop_gradient(tensor))

    def zeros(self, spec: TensorSpec) -> Any:
        return jnp.zeros(spec.shape, spec.dtype)

    def conform(self, gradient: Any, spec: TensorSpec, name: str) -> Any:
        return gradient.astype(spec.dtype) if self.is_float(spec) else None

    def attach(self, node: Node, inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        make_room()

        # The hidden tensors are further outputs, so a second derivative that needs them shows.
        @jax.custom_vjp
        def joined(inputs: list, outputs: list, kept: list) -> tuple[list, list]:
            return node.select(outputs), node.hidden(kept)

        def forward(*primals: list) -> tuple[tuple[list, list], list]:
            if any(output.perturbed for output in node.select(primals[1])):
                raise ShimError(
                    f"{node.op.__name__}.forward uses a value that is being differentiated, but "
                    "is not among its tensor arguments, so it would get no gradient. Pass it as "
                    "an argument, or through jax.lax.stop_gradient."
                )
            inputs, outputs, kept = custom_vjp_primal_tree_values(primals)
            # This calls `joined` again, so that a second derivative uses `backward` too.
            values, hidden = joined(inputs, outputs, kept)
            return (values, hidden), node.tracked(kept, inputs, node.merge(values, outputs), hidden)

        def backward(kept: list, gradients: tuple[list, list]) -> tuple:
            d_values, d_hidden = gradients
            if not all(isinstance(x, SymbolicZero) for x in d_hidden):
                raise node.no_second_derivative()
            given = [None if isinstance(x, SymbolicZero) else jnp.asarray(x) for x in d_values]
            return node.backward(list(map(jnp.asarray, kept)), node.spread(given)), None, None

        joined.defvjp(forward, backward, symbolic_zeros=True)
        values, _ = joined(list(inputs), list(outputs), list(kept))
        return node.merge(values, jax.lax.stop_gradient(list(outputs)))


class JaxSupport(PyLayerSupport):
    def unwrap(self, variable: Any, name: str) -> Any:
        return variable[...]


PYLAYER = JaxSupport(JaxAutograd())
