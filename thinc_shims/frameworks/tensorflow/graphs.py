"""A model's passes as TensorFlow graphs.

A training pass is traced once, forward and backward together, and cut in two. The forward part
hands over what the backward part needs, so nothing is computed twice: dropout masks and
normalisation statistics come out right, and a backprop sees the weights of its own forward pass.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy
import tensorflow as tf

from thinc_shims import pytree
from thinc_shims.backend.builtin import VjpFunction
from thinc_shims.backend.contract import Gradients
from thinc_shims.backend.trace_cache import BoundedCache
from thinc_shims.devices import HAS_CUPY, device_of, moved
from thinc_shims.interrupts import interruptible
from thinc_shims.packing import Packing
from thinc_shims.pytree import TreeDef
from thinc_shims.row_gradient import RowGradient

from ._compat import Run
from .exchange import packed
from .executing import caller
from .members import is_variable
from .slicing import ancestors, descendants, extract
from .tensors import copied_arrays, gpu_count, to_array

ModelFunction = Callable[[Sequence[tf.Tensor]], tuple[Any, tf.Tensor | None]]
Trainable = Callable[[], list[tuple[Any, tf.Variable]]]

# Operations whose first input comes out with its values unchanged.
_REARRANGING = {"Identity", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "Transpose"}
_MEASURING = {"Shape", "Size", "Rank"}
_TENSORS = (tf.Tensor, tf.Variable)


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, _TENSORS)


def is_differentiable(tensor: Any) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex


class TracedPass:
    """A pass that was traced for the inputs that `specs` describes.

    `casts` lists the types to which the graph converts its integer inputs, by position.
    """

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self.specs = specs
        self.casts: list[tuple[int, numpy.dtype]] = []
        self.treedef = TreeDef(None)  # The structure of the outputs.

    def takes(self, tensors: Sequence[tf.Tensor]) -> bool:
        pairs = zip(self.specs, tensors, strict=True)
        return all(spec.shape.is_compatible_with(tensor.shape) for spec, tensor in pairs)

    def _trace(self, function: Callable[..., Any]) -> Any:
        # It is kept because the graph's Python callbacks live only as long as it does.
        self._traced = tf.function(function, autograph=False).get_concrete_function(*self.specs)
        for index, tensor in enumerate(self._traced.graph.inputs[: len(self.specs)]):
            pending = [tensor] if tensor.dtype.is_integer else []
            while pending:
                source = pending.pop()
                for op in source.consumers():
                    if op.type == "Cast":
                        self.casts.append((index, numpy.dtype(op.outputs[0].dtype.as_numpy_dtype)))
                    elif op.type in _REARRANGING and op.inputs[0] is source:
                        pending.append(op.outputs[0])
        return self._traced

    def _flatten(self, outputs: Any) -> list[tf.Tensor]:
        tensors, self.treedef = pytree.flatten(outputs, is_tensor)
        return [tf.convert_to_tensor(each) for each in tensors]


class InferenceGraph(TracedPass):
    """A traced forward pass that records nothing."""

    def __init__(
        self, call: ModelFunction, specs: Sequence[tf.TensorSpec], xla: bool = False
    ) -> None:
        super().__init__(specs)
        traced = self._trace(lambda *inputs: self._flatten(call(inputs)[0]))
        self._run = caller(traced)
        if xla or gpu_count():  # Both need the checks of ids that `extract` adds.
            graph = traced.graph
            ops = set(graph.get_operations()) - {tensor.op for tensor in graph.inputs}
            inputs = graph.inputs[: len(specs)]
            self._run = extract(graph, ops, inputs, graph.outputs, _captured(graph), xla)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> Any:
        return self.treedef.unflatten(self._run(inputs))


class TrainingGraph(TracedPass):
    """A traced training pass, as a forward function and a backward function."""

    def __init__(
        self,
        call: ModelFunction,
        specs: Sequence[tf.TensorSpec],
        trainable: Trainable,
        xla: bool,
        sparse: Collection[int] = (),
    ) -> None:
        """Trace the pass. The handles whose ids are in `sparse` may get `IndexedSlices`."""
        super().__init__(specs)
        made: dict[str, Any] = {}

        def both(*inputs: tf.Tensor) -> list[tf.Tensor]:
            outputs, loss, tape = record(lambda: call(inputs), inputs, trainable, persistent=False)
            roots = self._flatten(outputs)
            if loss is not None:
                roots.append(loss)
            made.update(early=set(tf.compat.v1.get_default_graph().get_operations()))
            wanted = [index for index, root in enumerate(roots) if is_differentiable(root)]
            # These are placeholders, which the backward part is given as arguments.
            seeds = [tf.identity(tf.zeros_like(roots[index])) for index in wanted]
            pairs = trainable()
            gradients = differentiate(
                tape, [roots[index] for index in wanted], seeds, [*inputs, *(v for _, v in pairs)]
            )
            self._wanted, self._handles = wanted, [handle for handle, _ in pairs]
            gradients = densified(gradients, self._handles, sparse)
            # The rows of the sparse ones come after all gradients, in this order.
            self._slices = [i for i, x in enumerate(gradients) if isinstance(x, tf.IndexedSlices)]
            for index in self._slices:
                gradients.append(gradients[index].indices)
                gradients[index] = gradients[index].values
            self._present = [index for index, each in enumerate(gradients) if each is not None]
            present = [gradients[index] for index in self._present]
            weights = range(len(inputs), len(inputs) + len(pairs))
            self._packing = Packing(
                [
                    _packed_shape(each) if index in weights and index not in self._slices else None
                    for index, each in zip(self._present, present, strict=True)
                ]
            )
            results = packed(self._packing, present)
            made.update(roots=roots, seeds=seeds, gradients=present, results=results, inputs=inputs)
            self._count = len(roots) - (loss is not None)
            return roots + results

        traced = self._trace(both)
        if any(op.type == "EagerPyFunc" for op in traced.graph.get_operations()):
            # It keeps one tape for each graph, so of two pending passes one would be wrong.
            raise NotImplementedError("it calls tf.py_function")
        self._cut(traced, xla, **made)

    def _cut(
        self,
        traced: Any,
        xla: bool,
        early: set[tf.Operation],
        inputs: Sequence[tf.Tensor],
        roots: list[tf.Tensor],
        seeds: list[tf.Tensor],
        gradients: list[tf.Tensor],
        results: list[tf.Tensor],
    ) -> None:
        graph = traced.graph
        captured = _captured(graph)
        given = {tensor.op for tensor in (*graph.inputs, *seeds)}

        def is_early(op: tf.Operation) -> bool:
            if op.type in _MEASURING:  # Hand over the shape, and let the tensor be freed.
                return op.inputs[0].op in early
            return op in early and (op.type != "Const" or bool(op.control_inputs))

        backward = ancestors((x.op for x in results), lambda op: op in given or is_early(op))
        needed = [
            *(x for op in graph.get_operations() if op in backward for x in op.inputs),
            *results,
        ]
        residuals = list(
            {x.name: x for x in needed if is_early(x.op) and x.name not in captured}.values()
        )
        # A read that nothing uses may still copy its variable, such as a whole table for its shape.
        effects = [op for op in early if op.op_def.is_stateful and op.type != "ReadVariableOp"]
        forward = ancestors([*(x.op for x in roots + residuals), *effects], given.__contains__)
        if xla and any(each.dtype == tf.variant for each in residuals):
            xla = False
            warnings.warn(
                "XLA can't hand the history of a loop to the backward pass, so this model trains "
                "without it. Remove jit_compile, or unroll the loop.",
                stacklevel=1,
            )
        self._forward = extract(graph, forward, inputs, roots + residuals, captured, xla)
        self._extract_backward = functools.partial(
            extract, graph, backward, [*seeds, *residuals], results, captured, xla
        )
        self._seeds, self._backward = seeds, self._extract_backward()
        self._partial_backwards: BoundedCache[Run] = BoundedCache(16)
        self._roots = len(roots)
        # A weight that only an unused output needs must not be stepped, so note what each reaches.
        self._reach = [_reached(seed, gradients) for seed in seeds]

    def _backward_without(self, unused: tuple[int, ...]) -> Run:
        """Return the backward function for a pass in which these seeds are zeros.

        What flows from them is dropped, because zero times an infinite derivative is NaN.
        """
        if (known := self._partial_backwards.get(unused)) is not None:
            return known
        used = descendants(x for index, x in enumerate(self._seeds) if index not in unused)
        idle = descendants(self._seeds[index] for index in unused) - used
        flows = [x for op in idle for x in op.outputs if is_differentiable(x)]
        joining = [x for x in flows if not used.isdisjoint(x.consumers())]
        run = self._extract_backward(joining) if joining else self._backward
        return self._partial_backwards.put(unused, run)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> tuple[Any, VjpFunction]:
        results = self._forward(inputs)
        roots, residuals, count = results[: self._roots], results[self._roots :], len(inputs)

        def pullback(
            _roots: Sequence[Any], gradients: Sequence[Any], loss_scale: float, _retain_graph: bool
        ) -> Gradients:
            given = [*gradients, *[loss_scale for _ in roots[self._count :]]]
            seeds, reached, unused = [], set(), []
            for position, index in enumerate(self._wanted):
                seeds.append(seed_for(roots[index], given[index]))
                if given[index] is None:
                    unused.append(position)
                else:
                    reached |= self._reach[position]
            size = count + len(self._handles)
            found: list[Any] = [None] * (size + len(self._slices))
            if reached:
                backward = self._backward_without(tuple(unused)) if unused else self._backward
                flat, *others = backward([*seeds, *residuals])
                small = self._packing.views(to_array(flat)) if self._packing.packed else ()
                for position, gradient in enumerate(self._packing.merged(small, others)):
                    index = self._present[position]
                    found[index] = gradient if position in reached or index >= size else None
            for index, rows in zip(self._slices, found[size:], strict=True):
                if found[index] is not None:
                    found[index] = tf.IndexedSlices(found[index], rows)
            return split(found[:size], count, self._handles)

        return self.treedef.unflatten(roots[: self._count]), pullback


def _packed_shape(gradient: tf.Tensor) -> tuple[int, ...] | None:
    is_plain = gradient.dtype == tf.float32 and gradient.shape.is_fully_defined()
    return tuple(gradient.shape) if is_plain else None


def _captured(graph: Any) -> dict[str, Any]:
    return {inner.name: outer for outer, inner in graph.captures}


def _reached(seed: tf.Tensor, results: Sequence[tf.Tensor]) -> set[int]:
    found, pending = {seed.op}, [seed.op]
    while pending:
        fresh = {op for tensor in pending.pop().outputs for op in tensor.consumers()} - found
        found |= fresh
        pending.extend(fresh)
    return {position for position, tensor in enumerate(results) if tensor.op in found}


# Shared with eager passes


def record(
    call: Callable[[], tuple[Any, Any]],
    inputs: Sequence[Any],
    trainable: Trainable,
    persistent: bool,
) -> tuple[Any, Any, tf.GradientTape]:
    """Run `call` under a tape, and return its outputs, its loss and the tape."""
    # The tape watches trainable variables itself too, and so catches those that the call makes.
    # A persistent tape has each tf.function in the model traced for second derivatives as well.
    with tf.GradientTape(persistent=persistent) as tape:
        tape.watch([*filter(is_differentiable, inputs), *(variable for _, variable in trainable())])
        outputs, loss = call()
        outputs = pytree.map_leaves(
            lambda leaf: tf.convert_to_tensor(leaf) if is_variable(leaf) else leaf, outputs
        )
    return outputs, loss, tape


def differentiate(
    tape: tf.GradientTape, roots: list[Any], seeds: list[Any], sources: list[Any]
) -> list[Any]:
    """Return the gradient of each source, or None where it has none."""
    wanted = [source for source in sources if is_differentiable(source)]
    if not roots or not wanted:
        return [None] * len(sources)
    with interruptible():
        found = iter(tape.gradient(roots, wanted, output_gradients=seeds))
    return [next(found) if is_differentiable(source) else None for source in sources]


def densified(gradients: list[Any], handles: list[Any], sparse: Collection[int]) -> list[Any]:
    """Make tensors of the gradients of the inputs and the variables, unless they stay sparse."""
    owners = [*[None] * (len(gradients) - len(handles)), *handles]
    return [
        x
        if x is None or (isinstance(x, tf.IndexedSlices) and id(owner) in sparse)
        else tf.convert_to_tensor(x)
        for x, owner in zip(gradients, owners, strict=True)
    ]


def seed_for(root: tf.Tensor, gradient: Any) -> tf.Tensor:
    """Convert an output's gradient to a tensor of the output's type. None gives zeros."""
    if gradient is None:
        return tf.zeros_like(root)
    gradient = gradient if isinstance(gradient, tf.Tensor) else tf.convert_to_tensor(gradient)
    return gradient if gradient.dtype is root.dtype else tf.cast(gradient, root.dtype)


def split(gradients: list[Any], count: int, handles: list[Any]) -> Gradients:
    """Separate the gradients of the `count` inputs from those of the variables."""
    if HAS_CUPY and gpu_count():
        dense = [i for i, x in enumerate(gradients) if i >= count and isinstance(x, tf.Tensor)]
        arrays = dict(zip(dense, copied_arrays([gradients[i] for i in dense]), strict=True))
        gradients = [arrays.get(index, each) for index, each in enumerate(gradients)]
    pairs = zip(handles, gradients[count:], strict=True)
    if {numpy.ndarray}.issuperset(map(type, gradients[count:])):  # All were packed.
        return gradients[:count], list(pairs)
    return gradients[:count], [
        (handle, _row_gradient(handle, x) if isinstance(x, tf.IndexedSlices) else x)
        for handle, x in pairs
        if x is not None
    ]


def _row_gradient(handle: Any, slices: tf.IndexedSlices) -> RowGradient:
    values = to_array(slices.values)
    rows = moved(to_array(slices.indices), device_of(values))
    return RowGradient(rows, values, tuple(handle.shape))
