"""Walking a graph, and saying where it can't be lowered."""

import ast
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import onnx
import onnx.inliner
import tensorflow as tf
from onnx import helper, numpy_helper

from thinc_shims.errors import ShimError
from thinc_shims.exporting.exporter import Unsupported
from thinc_shims.exporting.steps import OPSET

from .rules import RULES
from .values import is_constant, tensor

_DOMAINS = ("", "ai.onnx")


def lower(model: onnx.ModelProto, weights: Mapping[str, Any]) -> Callable[..., list[tf.Tensor]]:
    """Make a function from the graph's inputs to its outputs.

    It reads the initializers that are named in `weights` from there, and the rest are constants.
    Unknown operators and attributes are refused here, and unsupported values of them when the
    function is called. Trace it with `autograph=False`, or the ShimError is wrapped in another.
    """
    for opset in model.opset_import:
        if opset.domain in _DOMAINS and opset.version != OPSET:
            raise ShimError(f"The ONNX graph has opset {opset.version}. Convert it to {OPSET}.")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    graph = _Graph(model.graph, weights)

    @tf.autograph.experimental.do_not_convert
    def run(*inputs: Any) -> list[tf.Tensor]:
        if len(inputs) != len(graph.inputs):
            raise ShimError(f"The graph takes {graph.inputs}, but got {len(inputs)} inputs.")
        given = {**graph.weights, **dict(zip(graph.inputs, inputs, strict=True))}
        return [tensor(x) for x in graph.run({name: tensor(x) for name, x in given.items()})]

    return run


class _Node(NamedTuple):
    proto: onnx.NodeProto
    attributes: dict[str, Any]


class _Graph:
    def __init__(self, graph: onnx.GraphProto, weights: Mapping[str, Any]) -> None:
        held = {each.name: each for each in graph.initializer}
        self.weights = {name: weights[name] for name in held if name in weights}
        self.constants = {
            name: numpy_helper.to_array(each) for name, each in held.items() if name not in weights
        }
        self.inputs = [each.name for each in graph.input if each.name not in held]
        self.outputs = [each.name for each in graph.output]
        self.needed = set(self.outputs)
        self.nodes: list[_Node] = []
        for proto in reversed(graph.node):
            if self.needed.intersection(proto.output):
                node = _read(proto)
                self.nodes.append(node)
                self.needed.update(filter(None, proto.input))
                for inner in node.attributes.values():
                    if isinstance(inner, _Graph):
                        self.needed |= inner.needed
        self.nodes.reverse()

    def run(self, outer: dict[str, Any]) -> list[Any]:
        scope = {**self.constants, **outer, "": None}
        for proto, attributes in self.nodes:
            inputs = [scope[name] for name in proto.input]
            try:
                if proto.op_type == "If":
                    results = _branch(inputs[0], scope, **attributes)
                else:
                    results = RULES[proto.op_type](inputs, attributes)
                results = results if isinstance(results, tuple) else (results,)
                if self.needed.intersection(proto.output[len(results) :]):
                    raise Unsupported(f"more than {len(results)} of its outputs in use")
            except Unsupported as error:
                raise _refusal(proto, f" with {error}") from None
            scope.update((k, x) for k, x in zip(proto.output, results, strict=False) if k)
        return [scope[name] for name in self.outputs]


def _branch(test: Any, scope: dict[str, Any], then_branch: _Graph, else_branch: _Graph) -> tuple:
    if is_constant(test):
        return tuple((then_branch if test.item() else else_branch).run(scope))
    results = tf.cond(
        tf.reshape(tensor(test), []),
        lambda: [tensor(x) for x in then_branch.run(scope)],
        lambda: [tensor(x) for x in else_branch.run(scope)],
    )
    return tuple(tf.nest.flatten(results))


def _read(node: onnx.NodeProto) -> _Node:
    if node.domain not in _DOMAINS or node.op_type not in (*RULES, "If"):
        raise _refusal(node, "")
    is_branch = node.op_type == "If"
    honoured = {"then_branch", "else_branch"} if is_branch else RULES[node.op_type].attributes
    for attribute in node.attribute:
        if attribute.name not in honoured:
            raise _refusal(node, f" with the attribute {attribute.name!r}")
    return _Node(node, {a.name: _plain(helper.get_attribute_value(a)) for a in node.attribute})


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, onnx.GraphProto):
        return _Graph(value, {})
    return [_plain(each) for each in value] if isinstance(value, list) else value


def _refusal(node: onnx.NodeProto, detail: str) -> ShimError:
    operator = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
    place = f"node {node.name or node.output[0]!r}"
    metadata = {each.key: each.value for each in node.metadata_props}
    # The scopes run from the root module down, with the operation itself last.
    scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
    if scopes and scopes[-1]:
        place += f" in the module {scopes[-1]!r}"
    return ShimError(
        f"Can't put the operator {operator}{detail} into a SavedModel ({place}). "
        "Write that step with other operations, or export to ONNX."
    )
