"""An ONNX graph in int8, through onnxruntime's dynamic quantization."""

import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

from thinc_shims.arrays import is_float
from thinc_shims.errors import ShimError, listed

from .exporter import quiet
from .onnx_graphs import graphs_in
from .onnx_weights import expose_weights
from .outliers import tame_outliers

Arrays = Sequence[numpy.ndarray]

# A smaller weight stays as it is, since that costs neither room nor time.
LARGE = 1024

# The operators that are quantized, each with the position of its weight. A convolution is left,
# because onnxruntime's integer form of it has only one scale for all channels.
_WEIGHT = {"MatMul": 1, "Gather": 0, "LSTM": 1}


class Quantized(NamedTuple):
    graph: bytes
    float_size: int
    left: list[str]
    """The large weights that are still floats, each with the operator that uses it."""

    def describe(self, found: Arrays, expected: Arrays) -> str:
        """Report the size, and how far the outputs that were found are from the live model's."""
        text = (
            f"{len(self.graph) / 1e6:.3g} MB in int8, from {self.float_size / 1e6:.3g} MB. "
            f"The error against the live model is {relative_error(found, expected):.2%}."
        )
        return text + (f" Not quantized: {listed(self.left)}." if self.left else "")


def relative_error(found: Arrays, expected: Arrays) -> float:
    """Return the norm of the difference over that of the outputs, or the share of other values."""
    floats, others = numpy.zeros(2), numpy.zeros(2)
    for ours, live in zip(found, expected, strict=True):
        if not is_float(live.dtype):
            others += (ours != live).sum(), live.size
            continue
        is_finite = numpy.isfinite(live)
        ours, live = ours[is_finite].astype("float64"), live[is_finite].astype("float64")
        if not numpy.isfinite(ours).all():
            raise ShimError("It gives an infinity or a NaN, and the live model doesn't.")
        floats += ((ours - live) ** 2).sum(), (live**2).sum()
    return max(math.sqrt(floats[0] / (floats[1] or 1)), others[0] / (others[1] or 1))


def quantize(graph: bytes, example: Arrays) -> Quantized:
    """Quantize the large weights. The example shows which products have outliers in their input."""
    with tempfile.TemporaryDirectory() as folder, quiet():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        _fold_constants(graph, source)
        model = onnx.load(source)
        expose_weights(model.graph, untie=True)
        for index, node in enumerate(model.graph.node):
            node.name = f"{node.op_type}#{index}"  # The quantizer goes by these.
        chosen = [node.name for node, _ in _uses(model) if _takes_int8(node, model.graph)]
        if chosen:
            tame_outliers(model, set(chosen), example)
            onnx.save(model, source)
            del model
            _run_quantizer(source, target, chosen)
            model = onnx.load(target)
    left = {f"{_path(name)} in {node.op_type}": None for node, name in _uses(model)}
    return Quantized(model.SerializeToString(), len(graph), list(left))


def _fold_constants(graph: bytes, path: Path) -> None:
    """Compute the weights that the graph derives from others, as weight normalisation does."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.disable_prepacking", "1")
    onnxruntime.InferenceSession(
        graph, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )


def _run_quantizer(source: Path, target: Path, nodes: list[str]) -> None:
    # It logs to the root logger, and so would install a handler there.
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        # x86 without VNNI adds pairs of products in 16 bits, which 7-bit weights can't overflow.
        quantize_dynamic(
            source,
            target,
            op_types_to_quantize=list(_WEIGHT),
            nodes_to_quantize=nodes,
            per_channel=True,
            reduce_range=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    finally:
        root.removeHandler(handler)


def _is_large(tensor: onnx.TensorProto) -> bool:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    sizes = [size for size in tensor.dims if size > 1]
    return is_float(dtype) and len(sizes) > 1 and math.prod(sizes) >= LARGE


def _uses(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, str]]:
    """Yield each node that reads a large weight of floats, with that weight's name."""
    graphs = list(graphs_in(model.graph))
    large = {x.name for graph in graphs for x in graph.initializer if _is_large(x)}
    for node in (node for graph in graphs for node in graph.node):
        yield from ((node, name) for name in node.input if name in large)


def _takes_int8(node: onnx.NodeProto, graph: onnx.GraphProto) -> bool:
    """Tell whether it is a node of the main graph that has float32 weights where they belong."""
    if node.op_type not in _WEIGHT or "#" not in node.name:
        return False
    name = node.input[_WEIGHT[node.op_type]]
    return any(x.name == name and x.data_type == x.FLOAT for x in graph.initializer)


def _path(name: str) -> str:
    return name.removeprefix("weights/").partition(":")[0]
