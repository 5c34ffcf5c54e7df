"""A Thinc tree as a list of steps that either format can be written from.

Each step is computed for every trial as it is added, which gives the shapes of its outputs.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import onnx
from onnx import helper, numpy_helper
from thinc.model import Model

from thinc_shims.arrays import on
from thinc_shims.errors import MissingFrameworkError, ShimError
from thinc_shims.framework import passes_through
from thinc_shims.signatures.specs import Shape
from thinc_shims.tree import NativeWeight, nodes

from .onnx_graphs import Runner, declare, model_of
from .steps import (
    ExportError,
    Fragment,
    GraphWeight,
    MaskedTensor,
    ModelCall,
    Operator,
    Step,
    Tensor,
)

Rule = Callable[["Graph", Model, Any], Any]


@contextlib.contextmanager
def export_context(where: str) -> Iterator[None]:
    """Turn the errors of the block into an `ExportError` that names `where`."""
    try:
        yield
    except (ExportError, MissingFrameworkError):
        raise
    except Exception as error:
        # Exporters wrap even the errors that must keep their type.
        if kept := [each for each in causes(error) if passes_through(each)]:
            raise kept[-1] from kept[-1].__cause__
        raise ExportError(f"Can't export {where}: {reason(error)}") from error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, its cause, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def reason(error: BaseException) -> str:
    """Word the first cause of an error, which exporters wrap in pages of advice."""
    while not isinstance(error, ShimError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, ShimError):
        return str(error)
    text = re.sub(r"\x1b\[\d+m", "", str(error)).strip()  # Keras puts the cause in bold.
    return f"{type(error).__name__}: {text[:1000]}"


class Graph:
    """The graph that a rule builds, with `op`, `param`, `call` and `module`."""

    def __init__(self, root: Model, find_rule: Callable[[Model], Rule], module: Rule) -> None:
        self.steps: list[Step] = []
        self.ragged_masks: set[Tensor] = set()  # The masks of sequences that are a `Ragged`.
        self._find_rule, self._module = find_rule, module
        self._prefixes = {id(layer): prefix for prefix, layer in nodes(root)}
        self._layers = [root]
        self._dimensions: dict[tuple[int, ...], str] = {}
        self._numbers = itertools.count()
        self._trials = 1

    # For rules

    def op(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Apply an operator of ONNX's opset 20 to tensors, parameters, constants or None."""
        tensors = {f"in{i}": x for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        weights = {f"in{i}": x for i, x in enumerate(inputs) if isinstance(x, GraphWeight)}
        names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
        constants = [
            numpy_helper.from_array(_constant(x), name)
            for name, x in zip(names, inputs, strict=True)
            if name and name not in tensors
        ]
        results = [f"out{index}" for index in range(outputs)]
        graph = helper.make_graph(
            [helper.make_node(op_type, names, results, **attributes)],
            op_type,
            [declare(tensor, name) for name, tensor in tensors.items()],
            [onnx.ValueInfoProto(name=name) for name in results],
            constants,
        )
        model = model_of(graph)
        run = Runner(model.SerializeToString())
        made = self.tensors([run(arrays) for arrays in self.trials(list(tensors.values()))])
        for declared, tensor in zip(model.graph.output, made, strict=True):
            declared.CopyFrom(declare(tensor, declared.name))
        self.steps.append(Operator(self.where, [*tensors.values()], made, Fragment(model, weights)))
        return made[0] if outputs == 1 else tuple(made)

    def param(self, layer: Model, name: str) -> GraphWeight:
        """Return a parameter of a Thinc layer, which a SavedModel keeps as a variable."""
        weight = NativeWeight(self.prefix(layer) + name, layer, name)
        value = on(numpy, weight.value)
        return GraphWeight(weight.identity, weight.path, value, weight.kind == "trainable")

    def call(self, layer: Model, X: Any) -> Any:
        """Return the output of another layer, by that layer's rule."""
        self._layers.append(layer)
        try:
            with export_context(self.where):
                return self._find_rule(layer)(self, layer, X)
        finally:
            self._layers.pop()

    def module(self, layer: Model, X: Any) -> Any:
        """Return the output of a wrapped layer's model, as without custom converters."""
        return self._module(self, layer, X)

    # For the package

    @property
    def where(self) -> str:
        layer = self._layers[-1]
        path = self.prefix(layer).rstrip("/")
        module = getattr(layer.shims[0], "module", None) if layer.shims else None
        inside = "" if module is None else f" ({type(module).__name__})"
        return f"layer {layer.name!r}{inside}" + (f" at path {path!r}" if path else "")

    def prefix(self, layer: Model) -> str:
        """Return what comes before the paths of a layer's weights.

        A layer that is not in the tree, such as one in `attrs`, goes by its id.
        """
        return self._prefixes.get(id(layer), f"{layer.name}{layer.id}/")

    def input(self, name: str, shape: Shape, samples: list[numpy.ndarray]) -> Tensor:
        self._trials = len(samples)
        for axis, size in enumerate(shape):
            if isinstance(size, str):
                self._dimensions.setdefault(tuple(x.shape[axis] for x in samples), size)
        return Tensor(name, shape, samples)

    def trials(self, tensors: Sequence[Tensor]) -> list[list[numpy.ndarray]]:
        return [[tensor.samples[trial] for tensor in tensors] for trial in range(self._trials)]

    def tensors(self, trials: Sequence[Sequence[numpy.ndarray]]) -> list[Tensor]:
        """Make a new tensor for each output, from the outputs of each trial."""
        if len({tuple(array.ndim for array in trial) for trial in trials}) > 1:
            raise ShimError(
                "The number of its outputs, or of their axes, changes with the input's shape. "
                "Where it squeezes, name the axis."
            )
        return [
            Tensor(f"thinc/{next(self._numbers)}", self._shape(samples), list(samples))
            for samples in zip(*trials, strict=True)
        ]

    def _shape(self, samples: Sequence[numpy.ndarray]) -> Shape:
        known = self._dimensions
        return tuple(
            sizes[0] if len(set(sizes)) == 1 else known.setdefault(sizes, f"size{len(known)}")
            for sizes in zip(*(sample.shape for sample in samples), strict=True)
        )


def _constant(value: Any) -> numpy.ndarray:
    if isinstance(value, GraphWeight):
        return value.value
    if isinstance(value, MaskedTensor):
        raise ShimError("It takes an array, but gets sequences. Put with_array around it.")
    if hasattr(value, "dtype"):
        return numpy.asarray(value) if numpy.isscalar(value) else on(numpy, value)
    array = numpy.asarray(value)
    if array.dtype.kind not in "bif":
        raise ShimError(f"An operator takes tensors and numbers, not a {type(value).__name__}.")
    return array.astype("float32") if array.dtype.kind == "f" else array


class ExportPlan(NamedTuple):
    inputs: list[Tensor]
    steps: list[Step]
    outputs: list[Tensor]

    @property
    def calls(self) -> list[ModelCall]:
        return [step for step in self.steps if isinstance(step, ModelCall)]

    def pruned(self) -> "ExportPlan":
        """Drop what no output depends on, such as BERT's pooler, which may not export."""
        needed, steps = set(self.outputs), []
        for step in reversed(self.steps):
            if used := [index for index, x in enumerate(step.outputs) if x in needed]:
                if isinstance(step, ModelCall):
                    step.returned, step.outputs = used, [step.outputs[index] for index in used]
                needed.update(step.inputs)
                steps.append(step)
        return self._replace(steps=steps[::-1])
