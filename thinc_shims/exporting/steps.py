"""The parts of a plan: tensors, and the steps that lead from some to others."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy
import onnx
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.arrays import FLOAT32, is_bfloat16, on
from thinc_shims.backend.builtin import Mode, with_mode
from thinc_shims.backend.tensors import input_tensors
from thinc_shims.errors import ShimError
from thinc_shims.pytree import TreeDef
from thinc_shims.shims.shim import FrameworkShim
from thinc_shims.shims.slots import Slot
from thinc_shims.signatures.specs import Shape
from thinc_shims.strings import STRING, decoded

OPSET, IR_VERSION = 20, 10

FIX_SIZE = "A dynamic size is the cause. Fix it with signature=signature(model, X, dims=...)."


class Tensor:
    """An array in the exported graph. A dynamic dimension in its `shape` is a name."""

    def __init__(self, name: str, shape: Shape, samples: list[numpy.ndarray]) -> None:
        self.name = name
        self.shape = shape
        self.dtype = samples[0].dtype
        self.samples = samples  # Its value in each trial.

    @property
    def open_shape(self) -> list[int | None]:
        return [None if isinstance(size, str) else size for size in self.shape]

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape})"


class MaskedTensor:
    """A list of arrays, a `Ragged` or a `Padded`, as a padded batch and its boolean mask."""

    def __init__(self, data: Tensor, mask: Tensor) -> None:
        self.data = data
        self.mask = mask


def widened(dtype: numpy.dtype) -> numpy.dtype:
    """Return the type that an export computes in. onnxruntime has no kernels for bfloat16."""
    return FLOAT32 if is_bfloat16(dtype) else dtype


def as_sample(array: Any) -> numpy.ndarray:
    """Copy an array into the form that an exported graph gives."""
    array = on(numpy, array)
    return (
        decoded(array) if array.dtype == STRING else array.astype(widened(array.dtype), order="C")
    )


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


@dataclasses.dataclass(frozen=True, eq=False)
class GraphWeight:
    key: Hashable  # It is equal wherever one variable is used.
    path: str
    value: numpy.ndarray
    trainable: bool


class Fragment(NamedTuple):
    """An ONNX graph, and the weights that some of its initializers stand for."""

    model: onnx.ModelProto
    weights: dict[str, GraphWeight]
    edges: tuple[tuple[str, int], ...] = ()
    """Sizes of dimensions to check too, such as those just beyond what the exporter assumed."""


@dataclasses.dataclass(eq=False)
class Step:
    where: str
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclasses.dataclass(eq=False)
class Operator(Step):
    """One ONNX operator that a rule asked for."""

    fragment: Fragment


@dataclasses.dataclass(eq=False)
class ModelCall(Step):
    """A framework's model in inference mode, as a function of flat lists."""

    shim: FrameworkShim
    prefix: str
    treedef: TreeDef  # It is the structure of the arguments.
    returned: list[int]  # Which of the model's output tensors the plan uses.
    is_padded: bool = False  # Whether the inputs are (padded, mask).
    least_tolerance: float = 0  # The live model's own rounding errors, if it has 16-bit floats.
    pads_further: bool = False  # Whether the exporter's outputs may be longer than the live ones.

    def with_fixed_sizes(self) -> "ModelCall":
        """Return the same call for inputs of only the shapes that it is traced with."""
        inputs = [Tensor(x.name, x.samples[0].shape, x.samples) for x in self.inputs]
        return dataclasses.replace(self, inputs=inputs)

    def arguments(self, tensors: Sequence[Any]) -> ArgsKwargs:
        return self.treedef.unflatten(tensors)

    def results(self, outputs: Any, is_output: Callable[[Any], bool]) -> list[Any]:
        found = pytree.leaves(outputs, is_output)
        return [found[index] for index in self.returned]

    @property
    def mode(self) -> Mode:
        return with_mode(self.treedef.skeleton, False)[1]

    def run(self, model: Callable[[ArgsKwargs, Mode], Any], tensors: Sequence[Any]) -> list[Any]:
        """Call `model` in inference mode on flat tensors, and return the outputs that are used."""
        outputs = model(*with_mode(self.arguments(tensors), False))
        return self.results(outputs, self.shim.backend.is_tensor)

    def predict(self, arrays: Sequence[numpy.ndarray]) -> tuple[Any, list[numpy.ndarray]]:
        """Return the live model's outputs, and all their arrays."""
        backend = self.shim.backend
        tensors = input_tensors(backend, list(arrays))
        outputs = self.shim.predict(self.arguments(tensors))
        found = pytree.leaves(outputs, backend.is_tensor)
        return outputs, [as_sample(backend.to_array(each)) for each in found]

    def example(self) -> list[numpy.ndarray]:
        """Return the inputs to trace with.

        They aren't the user's, since tracers fix sizes of 1, and confuse sizes that are equal.
        """
        return [tensor.samples[0] for tensor in self.inputs]

    def weight(self, slot: Slot) -> GraphWeight:
        weights = self.shim.weights
        path, value = self.prefix + weights.slots[slot], on(numpy, weights.read(slot))
        is_trained = weights.kinds[slot] == "trainable" and not weights.settings.stop_gradient
        return GraphWeight(slot, path, value, is_trained)


class ExportError(ShimError):
    """An error that names its layer already."""
