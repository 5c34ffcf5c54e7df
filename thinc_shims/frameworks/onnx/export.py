"""An ONNX model as a part of a larger export."""

from typing import Any

import onnx
from onnx import helper, version_converter

from thinc_shims.backend.builtin import with_mode
from thinc_shims.exporting.exporter import Exporter
from thinc_shims.exporting.onnx_builder import NodeBuilder, Operand
from thinc_shims.exporting.onnx_graphs import declare
from thinc_shims.exporting.steps import IR_VERSION, OPSET, Fragment, ModelCall

from .calling import SEGMENTS, bound, masked_places


def to_onnx(call: ModelCall) -> Fragment:
    """Return the model's own graph, with the inputs and outputs of this call."""
    module: Any = call.shim.module
    model = onnx.load_model_from_string(module.graph)
    if any(x.domain in ("", "ai.onnx") and x.version != OPSET for x in model.opset_import):
        model = version_converter.convert_version(model, OPSET)
    model.ir_version, graph, g = IR_VERSION, model.graph, NodeBuilder()
    given = [Operand(f"given/{i}", x.dtype, ()) for i, x in enumerate(call.inputs)]
    inputs, mode = with_mode(call.arguments(given), False)
    values = _masked(g, call, module.inputs, *given) if mode.masked else bound(module, inputs)
    dtypes = {each.name: each.dtype for each in (*module.inputs, *module.optional)}
    for name, value in values.items():
        g.nodes.append(helper.make_node("Identity", [g.name(g.cast(value, dtypes[name]))], [name]))
    _replace(graph.node, [*g.nodes, *graph.node])
    _replace(graph.initializer, [x for x in graph.initializer if x.name not in values])
    _replace(graph.input, [declare(x, y.name) for x, y in zip(call.inputs, given, strict=True)])
    _replace(graph.output, [graph.output[index] for index in call.returned])
    return Fragment(model, {})


def _masked(g: NodeBuilder, call: ModelCall, inputs: Any, data: Any, mask: Any) -> dict[str, Any]:
    """Do in the graph what `calling` does with a padded batch."""
    batch, place, has_segments = masked_places(inputs)
    is_column = len(batch.shape) == 2 and call.inputs[0].shape[2:] == (1,)
    values = {batch.name: g.Squeeze(data, [2]) if is_column else data}
    if place is not None:
        values[place.name] = g.Unsqueeze(mask, [2]) if tuple(place.shape[2:]) == (1,) else mask
    if has_segments:
        values[SEGMENTS] = g.Expand(0, g.Shape(mask))
    return values


def _replace(field: Any, items: list[Any]) -> None:
    del field[:]
    field.extend(items)


EXPORTER = Exporter(to_onnx)
