"""A plan as one ONNX file."""

from collections.abc import Hashable, Sequence
from pathlib import Path

import onnx
import xxhash
from onnx import helper

from thinc_shims.errors import ShimError, printable
from thinc_shims.limits import MAX_ONNX_BYTES

from .atomic import write_file
from .comparing import check_call, cut_to
from .endpoint import Endpoint
from .exporter import fragment_of
from .onnx_graphs import TABLES_OPSET, Runner, declare, graphs_in, model_of, nodes_in
from .onnx_weights import expose_weights
from .plan import export_context
from .progress import stage
from .quantizing import quantize
from .steps import Fragment, ModelCall, Step

SIGNATURE_KEY = "thinc_shims.signature"


def write(endpoints: Sequence[Endpoint], target: Path, tolerance: float, int8: bool) -> None:
    (endpoint,) = endpoints
    data = checked_graph(endpoint, tolerance)
    if not int8:
        return write_file(target, data)
    with export_context("the model in int8"):
        stage("quantizing")
        result = quantize(data, endpoint.example)
        run = Runner(result.graph)
        trials = zip(endpoint.trials, endpoint.expected, strict=True)
        found = [x for inputs, wanted in trials for x in cut_to(run(inputs), wanted)]
        report = result.describe(found, [x for outputs in endpoint.expected for x in outputs])
    write_file(target, result.graph)
    print(f"{printable(target.name)}: {report}")


def checked_graph(endpoint: Endpoint, tolerance: float) -> bytes:
    """Join the steps of an endpoint into a graph, and compare that with the live model."""
    plan = endpoint.plan
    _check_size(plan.steps)
    model = model_of(helper.make_graph([], endpoint.name, list(map(declare, plan.inputs)), []))
    graph = model.graph
    stored: dict[Hashable, str] = {}
    for index, step in enumerate(plan.steps):
        with export_context(step.where):
            fragment = fragment_of(step)
            if isinstance(step, ModelCall):
                check_call(
                    step, Runner(fragment.model.SerializeToString()), tolerance, fragment.edges
                )
        _splice(graph, step, fragment, f"step{index}/", stored)
    for name, tensor in zip(endpoint.output_names, plan.outputs, strict=True):
        graph.node.append(helper.make_node("Identity", [tensor.name], [name]))
        graph.output.append(declare(tensor, name))
    expose_weights(graph)
    if any(node.domain for node in nodes_in(graph)):
        model.opset_import.append(helper.make_opsetid(*TABLES_OPSET))
    helper.set_model_props(model, {SIGNATURE_KEY: endpoint.signature.to_json()})
    with export_context("the model"):
        data = model.SerializeToString()
        onnx.checker.check_model(data, full_check=True)
        endpoint.check(Runner(data), tolerance)
    return data


def _check_size(steps: list[Step]) -> None:
    sizes: dict[Hashable, int] = {}
    for step in steps:
        if isinstance(step, ModelCall):
            weights = step.shim.weights
            sizes |= {slot: weights.read(slot).nbytes for slot in weights.slots}
        else:
            sizes |= {x.key: x.value.nbytes for x in fragment_of(step).weights.values()}
    if (total := sum(sizes.values())) > MAX_ONNX_BYTES:
        raise ShimError(
            f"The weights take {total:,} bytes, and one ONNX file holds {MAX_ONNX_BYTES:,}. "
            "Export the model in parts."
        )


def _splice(
    graph: onnx.GraphProto, step: Step, fragment: Fragment, prefix: str, stored: dict[Hashable, str]
) -> None:
    """Add a step's nodes under names of their own, and those of its weights that are new."""
    part = fragment.model.graph
    names = {"": "", **{x.name: y.name for x, y in zip(part.input, step.inputs, strict=True)}}
    for tensor in part.initializer:
        own = tensor.name
        weight = fragment.weights.get(own)
        # Some exporters don't say which constants are weights, so ties are found by value.
        tensor.ClearField("name")
        key = weight.key if weight else xxhash.xxh3_128_digest(tensor.SerializeToString())
        if key not in stored:
            stored[key] = tensor.name = f"weights/{weight.path}" if weight else prefix + own
            graph.initializer.append(tensor)
        names[own] = stored[key]

    def renamed(name: str) -> str:
        return names.get(name, prefix + name)

    for each in graphs_in(part):
        for node in each.node:
            node.name = node.name and prefix + node.name
            node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
            node.ClearField("metadata_props")  # These are stack traces with local paths.
            node.ClearField("doc_string")
        # onnxruntime takes dimensions of one name to be equal, whichever exporter named them.
        each.ClearField("value_info")
        for value in (*each.input, *each.output):
            value.name = renamed(value.name)
            for dimension in value.type.tensor_type.shape.dim:
                dimension.ClearField("dim_param")
        for tensor in each.initializer if each is not part else ():
            tensor.name = renamed(tensor.name)
    graph.node.extend(part.node)
    for value, tensor in zip(part.output, step.outputs, strict=True):
        graph.node.append(helper.make_node("Identity", [value.name], [tensor.name]))
