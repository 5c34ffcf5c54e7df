"""Paddle's layers, through our own translation of their programs."""

from typing import Any

import paddle

from ...shims.backend import MASKED
from ...shims.paddle.calling import Turn, in_mode
from ...shims.paddle.masks import call_with_mask
from ..paddle import to_onnx as translate
from ..steps import Call, Fragment


def to_onnx(call: Call) -> Fragment:
    module = call.shim.module

    def invoke(inputs: Any) -> Any:
        if MASKED in inputs.kwargs:
            return call_with_mask(module, *inputs.args)
        return module(*inputs.args, **inputs.kwargs)

    class Flat(paddle.nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, *tensors: Any) -> list[Any]:
            return call.run(
                invoke, tensors, lambda x: isinstance(x, paddle.Tensor | paddle.pir.Value)
            )

    inputs = [(f"input{index}", x.dtype, x.shape) for index, x in enumerate(call.inputs)]
    flat = Flat()
    with Turn.lock, in_mode(flat.sublayers(include_self=True), False):
        model = translate(flat, inputs)
    slots = {id(slot.handle): slot for slot in call.shim.weights.slots}
    stored = {tensor.name for tensor in model.graph.initializer}
    weights = {
        name: call.weight(slots[id(tensor)])
        for name, tensor in flat.to_static_state_dict().items()
        if name in stored and id(tensor) in slots
    }
    return Fragment(model, weights)
