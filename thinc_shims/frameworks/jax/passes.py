"""A model's forward and backward passes as pure functions of flat lists of arrays."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from thinc_shims import pytree
from thinc_shims.arrays import FLOAT32
from thinc_shims.errors import ShimError
from thinc_shims.packing import Packing
from thinc_shims.pytree import TreeDef

from . import _compat, ids
from .tensors import is_differentiable, is_tensor, to_array

_PACKED_TYPES = (FLOAT32, numpy.dtype(bool))

Tensors = list[jax.Array]

# It takes the inputs and then the variables. It returns the outputs, the model's own loss or None,
# and the new values of variables by their position in that list.
Apply = Callable[[Tensors], tuple[Any, jax.Array | None, dict[int, jax.Array]]]


class _Packed:
    """A way to hand many small arrays out of a program, as one flat array of each type."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._packings: list[Packing] = []
        for dtype in _PACKED_TYPES:
            # A weakly typed array would lose that, and a program may hold plain numbers too.
            fits = [is_tensor(x) and x.dtype == dtype and not x.weak_type for x in arrays]
            packing = Packing([x.shape if ok else None for x, ok in zip(arrays, fits, strict=True)])
            if packing.packed:
                self._packings.append(packing)
                arrays = [arrays[index] for index in packing.others]

    def pack(self, arrays: Sequence[Any]) -> list[Any]:
        flats = []
        for packing in self._packings:
            flats.append(jnp.concatenate([arrays[index].ravel() for index in packing.packed]))
            arrays = [arrays[index] for index in packing.others]
        return [*flats, *arrays]

    def unpack(self, packed: Sequence[Any]) -> list[Any]:
        arrays = list(packed[len(self._packings) :])
        for packing, flat in reversed(list(zip(self._packings, packed, strict=False))):
            arrays = packing.merged(packing.views(flat), arrays)
        return arrays


class Linearization:
    """All that a pass gives besides arrays."""

    treedef: TreeDef  # The structure of the outputs.
    count: int  # The number of inputs.
    sources: dict[int, jax.ShapeDtypeStruct]  # The arguments that can get a gradient.
    roots: list[int]  # The outputs that can be given one. The model's own loss comes after them.
    linear: Any  # The structure of the linearized model, whose leaves are the residuals.
    is_borrowed: list[bool]  # Whether each residual is an argument.
    packed: _Packed  # The form of the other residuals.
    borrowed: Sequence[int] = ()  # The arguments that are residuals.
    table_sizes: Collection[tuple[int, int]] = ()

    def __init__(self) -> None:
        self._backwards: dict[tuple[int, ...], Callable[..., Tensors]] = {}
        # For each choice of outputs: the arguments that get a gradient, and how those are packed.
        self._reached: dict[tuple[int, ...], tuple[list[int], Packing]] = {}

    def pull(self, used: tuple[int, ...], compiles: bool, *arguments: Any) -> dict[int, Any]:
        """Return the gradient of each argument that the used outputs, or the loss, depend on.

        Those of small weights come as views of one array.
        """
        if (backward := self._backwards.get(used)) is None:
            backward = functools.partial(self._backward, used)
            if compiles:
                backward = self._backwards[used] = jax.jit(backward)
        found = backward(*arguments)
        reached, packing = self._reached[used]
        if packing.packed:
            found = packing.merged(packing.views(to_array(found[0])), found[1:])
        return dict(zip(reached, found, strict=True))

    def _backward(
        self,
        used: tuple[int, ...],
        own_residuals: list[Any],
        borrowed: Tensors,
        gradients: Tensors,
        loss_scale: Any = 1.0,
    ) -> Tensors:
        kinds = iter(self.packed.unpack(own_residuals)), iter(borrowed)
        linear = self.linear.unflatten([next(kinds[each]) for each in self.is_borrowed])

        # Outputs are left out, not given zeros: zero times an infinite derivative would be NaN.
        def tangents_of_used(*tangents: jax.Array) -> Tensors:
            results, loss = linear(*tangents)
            return [*(results[self.roots.index(index)] for index in used), *loss]

        specs = self.sources.values()
        traced = jax.make_jaxpr(tangents_of_used)(*specs)
        found: dict[int, jax.Array] = {}
        if any(reached := _compat.used_inputs(traced.jaxpr)):
            pairs = zip([*gradients, loss_scale], traced.out_avals, strict=False)
            seeds = [jnp.asarray(gradient).astype(root.dtype) for gradient, root in pairs]
            slopes = zip(
                self.sources, jax.linear_transpose(tangents_of_used, *specs)(seeds), strict=True
            )
            found = dict(itertools.compress(slopes, reached))
        packing = Packing(
            [x.shape if i >= self.count and x.dtype == FLOAT32 else None for i, x in found.items()]
        )
        self._reached[used], results = (list(found), packing), list(found.values())
        small = [results[index].ravel() for index in packing.packed]
        return [*([jnp.concatenate(small)] if small else []), *(results[i] for i in packing.others)]


PassResult = tuple[Tensors, dict[int, jax.Array], list[Any]]
"""The outputs, the new values of variables, and the residuals that are no arguments."""

Pass = Callable[..., tuple[Linearization, PassResult]]


def compiled(run: Pass, count: int, arguments: Tensors) -> Pass:
    """Trace a pass that has `count` inputs, and return it under `jit`."""
    # JAX's global caches keep a static result, and so would keep a linearization's programs.
    linearizations: list[Linearization] = []
    searched: set[int] = set()

    def numbered(*arguments: jax.Array) -> dict[int, PassResult]:
        linearization, result = run(*arguments)
        linearizations.append(linearization)
        return {len(linearizations) - 1: result}  # A key comes back as it was traced.

    def run_compiled(*arguments: jax.Array) -> tuple[Linearization, PassResult]:
        number, result = jitted(*arguments).popitem()
        if number not in searched:
            jaxpr = jitted.trace(*arguments).jaxpr.jaxpr
            linearizations[number].table_sizes = ids.table_sizes(jaxpr, count)
            searched.add(number)
        return linearizations[number], result

    jitted = jax.jit(numbered)
    jitted.trace(*arguments)
    return run_compiled


def inference(apply: Apply, arguments: Tensors) -> tuple[Linearization, PassResult]:
    """Run the model, and keep nothing for a backward pass."""
    linearization = Linearization()
    outputs, _, updates = apply(arguments)
    flat, linearization.treedef = _flatten(outputs)
    return linearization, (flat, updates, [])


def training(
    apply: Apply, count: int, trainable: Sequence[int], arguments: Tensors
) -> tuple[Linearization, PassResult]:
    """Run the model, and linearize it for a backward pass.

    The first `count` arguments are inputs. `trainable` has the positions of the trainable ones.
    """
    linearization, wanted = Linearization(), [*range(count), *trainable]
    sources = {index: arguments[index] for index in wanted if is_differentiable(arguments[index])}
    linearization.sources = {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in sources.items()}
    linearization.count = count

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
    linearization.is_borrowed = [id(each) in positions for each in residuals]
    linearization.borrowed = [positions[id(each)] for each in residuals if id(each) in positions]
    own = [each for each in residuals if id(each) not in positions]
    linearization.packed = _Packed(own)
    return linearization, (flat, updates, linearization.packed.pack(own))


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
