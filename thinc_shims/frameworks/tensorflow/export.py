"""Exporting TensorFlow's models, and Keras models on it, as they are or through `tf2onnx`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from thinc_shims.errors import ShimError
from thinc_shims.exporting.exporter import Exporter
from thinc_shims.exporting.onnx_builder import rewrite
from thinc_shims.exporting.steps import OPSET, Fragment, ModelCall
from thinc_shims.framework import require

from .export_frozen import frozen
from .export_operators import REWRITES, handlers

_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}

# This is the newest opset that tf2onnx writes. Its operators mean the same in ours.
_OPSET = 18


def _traced(call: ModelCall) -> tuple[Any, list[tf.TensorSpec]]:
    backend: Any = call.shim.backend
    specs = [tf.TensorSpec(tensor.open_shape, tensor.dtype) for tensor in call.inputs]

    @tf.function(input_signature=specs, autograph=False)
    def model(*tensors: tf.Tensor) -> list[tf.Tensor]:
        outputs = call.run(lambda *given: backend.call(*given)[0], tensors)
        return [tf.identity(each) for each in outputs]

    graph = model.get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    if calls := [node.name for node in nodes if node.op in _PYTHON]:
        # It would pass the check in this process, and fail in any other.
        raise ShimError(
            f"The operator {calls[0]!r} calls Python, which no graph can hold. Write it with "
            "TensorFlow's operators."
        )
    return model, specs


def to_tensorflow(call: ModelCall, variables: Any) -> Callable[..., list[tf.Tensor]]:
    return _traced(call)[0]


def to_onnx(call: ModelCall) -> Fragment:
    function, specs = _traced(call)
    concrete = function.get_concrete_function()
    inputs = [tensor.name for tensor in concrete.inputs[: len(specs)]]
    outputs = [tensor.name for tensor in concrete.outputs]
    graph, tables = frozen(concrete, inputs, outputs)
    model, _ = require("tf2onnx").convert.from_graph_def(
        graph, "model", inputs, outputs, _OPSET, custom_op_handlers=handlers(tables)
    )
    for opset in model.opset_import:
        opset.version = opset.version if opset.domain else OPSET
    rewrite(model, REWRITES)
    return Fragment(model, {})


EXPORTER = Exporter(to_onnx, to_tensorflow, loggers=("tf2onnx",))
