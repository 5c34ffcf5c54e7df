"""Making, walking and running ONNX graphs."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy
import onnx
import onnxruntime
from onnx import helper

from thinc_shims.errors import ShimError
from thinc_shims.framework import is_out_of_memory

from .steps import IR_VERSION, OPSET, Tensor

# Lookup tables are the one thing for which an export needs another domain than the standard one.
TABLES_OPSET, TABLE = ("ai.onnx.ml", 2), "LabelEncoder"


def declare(tensor: Tensor, name: str | None = None) -> onnx.ValueInfoProto:
    """Describe a tensor as an input or output of an ONNX graph."""
    kind = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(name or tensor.name, kind, tensor.shape)


def model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="thinc-shims"
    )


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph, and the bodies of its loops and branches."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of the graph and of its bodies."""
    return (node for each in graphs_in(graph) for node in each.node)


def prune(graph: onnx.GraphProto) -> None:
    """Remove the nodes and weights that nothing uses, since onnxruntime warns about each weight."""
    used = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if used.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            used.update(names_read(graph.node[index]))
    for each in graphs_in(graph):
        for index in reversed(range(len(each.initializer))):
            if each.initializer[index].name not in used:
                del each.initializer[index]


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and all names that its bodies use."""
    yield from filter(None, node.input)
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (value.name for value in body.output)
        yield from (name for inner in body.node for name in names_read(inner))


def check_operators(model: onnx.ModelProto) -> None:
    """Refuse operators that ONNX doesn't have.

    Exporters pass on an operator that they can't convert, under its own name.
    """
    nodes = nodes_in(model.graph)
    unknown = {
        x.op_type: x.name
        for x in nodes
        if x.op_type != TABLE and (x.domain or not onnx.defs.has(x.op_type, OPSET))
    }
    if unknown:
        first = min(unknown)
        raise ShimError(
            f"ONNX has no operator for {', '.join(sorted(unknown))} (at {unknown[first]!r}). "
            "Compute it in another way, or leave it outside the exported model."
        )


class Runner:
    """A model in onnxruntime, which takes its inputs in order."""

    def __init__(self, model: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised as well.
        options.intra_op_num_threads = 1  # Starting a pool takes longer than most of these runs.
        with _allocating():
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def __call__(self, arrays: Sequence[numpy.ndarray]) -> list[numpy.ndarray]:
        names = [each.name for each in self._session.get_inputs()]
        with _allocating():
            return self._session.run(None, dict(zip(names, arrays, strict=True)))


@contextlib.contextmanager
def _allocating() -> Iterator[None]:
    """Raise a `MemoryError` if onnxruntime runs out of memory, for which it has no type."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from None
        raise
