"""A model's forward and backward passes as pure functions of flat lists of arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax.extend.core import Jaxpr

from thinc_shims import pytree
from thinc_shims.errors import ShimError
from thinc_shims.pytree import TreeDef

from . import _compat
from .tensors import is_differentiable, is_tensor

Tensors = list[jax.Array]

# It takes the inputs and then the variables. It returns the outputs, the model's own loss or None,
# and the new values of variables by their position in that list.
Apply = Callable[[Tensors], tuple[Any, jax.Array | None, dict[int, jax.Array]]]


class Linearization:
    """All that a pass gives besides arrays."""

    treedef: TreeDef  # The structure of the outputs.
    sources: dict[int, jax.ShapeDtypeStruct]  # The arguments that can get a gradient.
    roots: list[int]  # The outputs that can be given one. The model's own loss comes after them.
    linear: Any  # The structure of the linearized model, whose leaves are the residuals.
    borrowed: list[int | None]  # For each residual, the argument that it is.

    def __init__(self) -> None:
        self.compiled: dict[tuple[int, ...], Callable[..., dict[int, jax.Array]]] = {}

    def backward(
        self,
        used: tuple[int, ...],
        residuals: list[Any],
        gradients: Tensors,
        loss_scale: Any = 1.0,
    ) -> dict[int, jax.Array]:
        """Return the gradient of each argument that the used outputs, or the loss, depend on."""
        linear = self.linear.unflatten(residuals)

        # Outputs are left out, not given zeros: zero times an infinite derivative would be NaN.
        def tangents_of_used(*tangents: jax.Array) -> Tensors:
            results, loss = linear(*tangents)
            return [*(results[self.roots.index(index)] for index in used), *loss]

        specs = self.sources.values()
        traced = jax.make_jaxpr(tangents_of_used)(*specs)
        reached = _compat.used_inputs(traced.jaxpr)
        if not any(reached):
            return {}
        pairs = zip([*gradients, loss_scale], traced.out_avals, strict=False)
        seeds = [jnp.asarray(gradient).astype(root.dtype) for gradient, root in pairs]
        found = jax.linear_transpose(tangents_of_used, *specs)(seeds)
        return {i: x for i, x, keep in zip(self.sources, found, reached, strict=True) if keep}

    def compiled_backward(self, used: tuple[int, ...], *arguments: Any) -> dict[int, jax.Array]:
        if used not in self.compiled:
            self.compiled[used] = jax.jit(functools.partial(self.backward, used))
        return self.compiled[used](*arguments)


class PassResult(NamedTuple):
    """The arrays of a forward pass. `own_residuals` leaves out those that are arguments."""

    outputs: Tensors
    updates: dict[int, jax.Array]
    own_residuals: list[Any]

    def residuals(self, linearization: Linearization, arguments: Tensors) -> list[Any]:
        own = iter(self.own_residuals)
        return [next(own) if i is None else arguments[i] for i in linearization.borrowed]


Pass = Callable[[Tensors], tuple[Linearization, PassResult]]


@jax.tree_util.register_static
class _TraceNumber(int):
    """A result that `jit` returns as it was when it was traced."""


def compiled(run: Pass, arguments: Tensors) -> tuple[Pass, Jaxpr]:
    """Trace a pass, and return it under `jit`, with its program."""
    # JAX's global caches keep a static result, and so would keep a linearization's programs.
    linearizations: list[Linearization] = []

    def numbered(arguments: Tensors) -> tuple[int, PassResult]:
        linearization, result = run(arguments)
        linearizations.append(linearization)
        return _TraceNumber(len(linearizations) - 1), result

    def run_compiled(arguments: Tensors) -> tuple[Linearization, PassResult]:
        number, result = jitted(arguments)
        return linearizations[number], result

    jitted = jax.jit(numbered)
    return run_compiled, jitted.trace(arguments).jaxpr.jaxpr


def inference(apply: Apply, arguments: Tensors) -> tuple[Linearization, PassResult]:
    """Run the model, and keep nothing for a backward pass."""
    linearization = Linearization()
    outputs, _, updates = apply(arguments)
    flat, linearization.treedef = _flatten(outputs)
    return linearization, PassResult(flat, updates, [])


def training(
    apply: Apply, wanted: Sequence[int], arguments: Tensors
) -> tuple[Linearization, PassResult]:
    """Run the model, and linearize it for a backward pass.

    `wanted` has the positions of the inputs and of the trainable variables.
    """
    linearization = Linearization()
    sources = {index: arguments[index] for index in wanted if is_differentiable(arguments[index])}
    linearization.sources = {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in sources.items()}

    def of_sources(*values: jax.Array) -> tuple[Any, Any]:
        given = dict(zip(sources, values, strict=True))
        outputs, loss, updates = apply([given.get(i, each) for i, each in enumerate(arguments)])
        flat, linearization.treedef = _flatten(outputs)
        linearization.roots = [index for index, each in enumerate(flat) if is_differentiable(each)]
        roots = [flat[index] for index in linearization.roots]
        return (roots, [] if loss is None else [loss]), (flat, updates)

    _, linear, (flat, updates) = jax.linearize(of_sources, *sources.values(), has_aux=True)
    residuals, linearization.linear = jax.tree.flatten(linear)
    # Most weights are residuals, and a compiled function copies each argument that it returns.
    positions = {id(each): index for index, each in enumerate(arguments)}
    linearization.borrowed = [positions.get(id(each)) for each in residuals]
    own_residuals = [x for x in residuals if id(x) not in positions]
    return linearization, PassResult(flat, updates, own_residuals)


def _flatten(outputs: Any) -> tuple[Tensors, TreeDef]:
    return pytree.flatten(pytree.map_leaves(_plain, outputs), is_tensor)


def _plain(leaf: Any) -> Any:
    if is_tensor(leaf):
        return leaf
    if hasattr(type(leaf), "__jax_array__"):
        return leaf.__jax_array__()
    if isinstance(leaf, numpy.ndarray):
        return jnp.asarray(leaf)
    if any(map(is_tensor, jax.tree.leaves(leaf))):
        raise ShimError(
            f"The model returned arrays inside a {type(leaf).__name__}. Return them in tuples, "
            "lists, mappings or dataclasses."
        )
    return leaf
