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

# These follow that of transposes, in tf2onnx's own order.
_OPTIMIZERS = (
    "Upsample ConstFold ConstDequantize Loop MergeDuplicatedNodes Reshape GlobalPool QDQ Identity "
    "BackToBack Einsum"
)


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
    model = _converted(graph, inputs, outputs, handlers(tables))
    for opset in model.opset_import:
        opset.version = opset.version if opset.domain else OPSET
    rewrite(model, REWRITES)
    return Fragment(model, {})


def _converted(graph_def: Any, inputs: list[str], outputs: list[str], handlers: Any) -> Any:
    """Run tf2onnx, which has no public function that also takes a choice of optimizers."""
    tf2onnx = require("tf2onnx")
    with tf.Graph().as_default(), tf.device("/cpu:0"):
        graph_def = require("tf2onnx.tf_loader").tf_optimize(inputs, outputs, graph_def)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        converted = tf2onnx.tfonnx.process_tf_graph(
            graph,
            continue_on_error=True,
            opset=_OPSET,
            custom_op_handlers=handlers,
            input_names=inputs,
            output_names=outputs,
        )
        return tf2onnx.optimizer.optimize_graph(converted, True, _optimizers()).make_model("model")


def _optimizers() -> dict[str, type]:
    module = require("tf2onnx.optimizer")
    found = {name: getattr(module, f"{name}Optimizer") for name in _OPTIMIZERS.split()}

    class Transposes(module.TransposeOptimizer):  # type: ignore[name-defined]
        def post_optimize_action(self) -> None:
            """Leave the transposes that move only axes of size 1.

            They would become reshapes, to shapes that date from before the transposes were moved.
            """

    return {"Transpose": Transposes, **found}


EXPORTER = Exporter(to_onnx, to_tensorflow, loggers=("tf2onnx",))
