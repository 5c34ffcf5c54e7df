"""The parts of a plan: tensors, and the steps that lead from some to others."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy
import onnx
from thinc.types import ArgsKwargs

from .. import structures
from ..arrays import on
from ..errors import ShimError
from ..shims.shim import FrameworkShim
from ..shims.slots import Slot
from ..shims.tensors import input_tensors

OPSET, IR_VERSION = 20, 10

FIX_SIZE = "If it can't follow a dynamic size, pass signature=signature(model, X, dims=...)."

Shape = tuple[int | str, ...]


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


class Sequences:
    """A list of arrays, a `Ragged` or a `Padded`, as a padded batch and its boolean mask."""

    def __init__(self, data: Tensor, mask: Tensor) -> None:
        self.data = data
        self.mask = mask


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    key: Hashable  # Equal wherever one variable is used.
    path: str
    value: numpy.ndarray
    trainable: bool


class Fragment(NamedTuple):
    """An ONNX graph, and the weights that some of its initializers stand for."""

    model: onnx.ModelProto
    weights: dict[str, Weight]
    edges: tuple[tuple[str, int], ...] = ()
    """Sizes of dimensions just beyond what the exporter assumed."""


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
class Call(Step):
    """A framework's model in inference mode, as a function of flat lists."""

    shim: FrameworkShim
    prefix: str
    template: ArgsKwargs
    returned: list[int]  # Which of the model's output tensors the plan uses.
    is_padded: bool = False  # Whether the inputs are (padded, mask).

    def arguments(self, tensors: Sequence[Any]) -> ArgsKwargs:
        return structures.replace(self.template, structures.is_gap, tensors)

    def results(self, outputs: Any, is_output: Callable[[Any], bool]) -> list[Any]:
        found = structures.leaves(outputs, is_output)
        return [found[index] for index in self.returned]

    def run(self, model: Callable[[ArgsKwargs], Any], tensors: Sequence[Any]) -> list[Any]:
        return self.results(model(self.arguments(tensors)), self.shim.backend.is_tensor)

    def predict(self, arrays: Sequence[numpy.ndarray]) -> tuple[Any, list[numpy.ndarray]]:
        """The live model's outputs, and all their arrays."""
        backend = self.shim.backend
        tensors = input_tensors(backend, list(arrays))
        outputs = self.shim.predict(self.arguments(tensors))
        found = structures.leaves(outputs, backend.is_tensor)
        return outputs, [numpy.array(on(numpy, backend.to_array(each))) for each in found]

    def example(self) -> list[numpy.ndarray]:
        """The inputs to trace with. Tracers fix sizes of 1, and confuse sizes that are equal."""
        return [tensor.samples[0] for tensor in self.inputs]

    def weight(self, slot: Slot) -> Weight:
        weights = self.shim.weights
        path, value = self.prefix + weights.slots[slot], on(numpy, weights.read(slot))
        return Weight(slot, path, value, weights.kinds[slot] == "trainable")


class ExportError(ShimError):
    """An error that names its layer already."""
