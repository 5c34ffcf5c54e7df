"""The export of Paddle's layers, through our own translation of their programs."""

from typing import Any

import paddle

from thinc_shims.exporting.exporter import Exporter
from thinc_shims.exporting.steps import Fragment, ModelCall

from .masks import call_with_mask
from .onnx import to_onnx as translate


def to_onnx(call: ModelCall) -> Fragment:
    """Trace one call of a wrapped layer to an ONNX graph."""

    # Paddle rewrites the source of every function that it meets, and breaks the nested walks.
    @paddle.jit.not_to_static
    def arguments(tensors: Any) -> Any:
        return call.arguments(tensors)

    @paddle.jit.not_to_static
    def results(outputs: Any) -> list[Any]:
        return call.results(outputs, lambda x: isinstance(x, paddle.Tensor | paddle.pir.Value))

    is_masked = call.mode.masked

    class Model(paddle.nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.module = call.shim.module

        def forward(self, *tensors: Any) -> list[Any]:
            inputs = arguments(tensors)
            if is_masked:
                outputs = call_with_mask(self.module, *inputs.args)
            else:
                outputs = self.module(*inputs.args, **inputs.kwargs)
            return results(outputs)

    inputs = [(f"input{index}", x.dtype, x.shape) for index, x in enumerate(call.inputs)]
    model = translate(Model(), inputs)
    slots = {f"module.{path}": slot for path, slot in call.shim.weights.paths.items()}
    names = [tensor.name for tensor in model.graph.initializer]
    return Fragment(model, {name: call.weight(slots[name]) for name in names if name in slots})


EXPORTER = Exporter(to_onnx, widens_weights=True)
