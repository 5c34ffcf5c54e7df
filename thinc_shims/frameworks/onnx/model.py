"""The object that stands for an ONNX model in a shim."""

from typing import Any

import onnx

from thinc_shims.backend.masks import DeclaredInput
from thinc_shims.errors import LoadError, ShimError
from thinc_shims.framework import passes_through

from .files import self_contained
from .sessions import Session


class OnnxModel:
    """A graph with its weights, as the bytes of one ONNX file, and the session that runs it."""

    graph = b""
    gpu_id: int | None = None

    inputs: list[DeclaredInput]
    """The inputs that must be given. A dynamic size is None."""

    optional: list[DeclaredInput]
    """The inputs for which the graph has a value of its own."""

    def __init__(self, graph: bytes | None = None) -> None:
        if graph is not None:
            self.load(graph)

    def load(self, graph: bytes) -> None:
        """Take another graph. If it can't be run, nothing changes."""
        inputs, optional = _inputs_of(graph)
        try:
            self.session = Session(graph, self.gpu_id)
        except Exception as error:
            if isinstance(error, ShimError) or passes_through(error):
                raise
            raise LoadError(f"onnxruntime can't run the model: {error}") from error
        self.graph, self.inputs, self.optional = graph, inputs, optional

    def move(self, gpu_id: int | None) -> None:
        if gpu_id != self.gpu_id:
            if self.graph:
                self.session = Session(self.graph, gpu_id)
            self.gpu_id = gpu_id

    def __deepcopy__(self, _memo: Any) -> "OnnxModel":
        """Share the graph and the session, which are only ever replaced."""
        other = OnnxModel()
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxModel, (self.graph,)

    def __str__(self) -> str:
        names = ", ".join(each.name for each in self.inputs)
        return f"OnnxModel({names}) of {len(self.graph):,} bytes"


def _inputs_of(data: bytes) -> tuple[list[DeclaredInput], list[DeclaredInput]]:
    graph = self_contained(data).graph
    held = {tensor.name for tensor in graph.initializer}
    found = list(map(_declared, graph.input))
    return [x for x in found if x.name not in held], [x for x in found if x.name in held]


def _declared(value: onnx.ValueInfoProto) -> DeclaredInput:
    if not value.type.HasField("tensor_type"):
        raise LoadError(f"The model's input {value.name!r} is no tensor, and a layer takes arrays.")
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return DeclaredInput(value.name, dtype, [size.dim_value or None for size in tensor.shape.dim])
