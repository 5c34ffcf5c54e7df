"""Inference with a `torch.export` graph that was traced in training mode."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

STATISTICS = ("running_mean", "running_var")

# The arguments by which ATen's operators are told their mode, and their values for inference.
_INFERENCE = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}


def inference_forward(module: GraphModule) -> Callable[..., Any] | None:
    """A `forward` for `module` with dropout and normalisation switched. None if none is needed."""
    graph, changed = copy.deepcopy(module.graph), False
    for node in list(graph.nodes):
        for key, value in _switches(node).items():
            (node.update_arg if isinstance(key, int) else node.update_kwarg)(key, value)
            changed = True
        # A functional BatchNorm hands back its statistics, unchanged now, to be copied in.
        if (_written(node) or "").endswith("num_batches_tracked") and not node.users:
            graph.erase_node(node)
            changed = True
    inner = [x.graph for x in module.modules() if isinstance(x, GraphModule) and x is not module]
    left = {str(x.target) for each in (graph, *inner) for x in each.nodes if _is_training(x)}
    if left:
        warnings.warn(
            f"The program runs {', '.join(sorted(left))}, so predict will be random or change its "
            "state too. If that is its training mode, call eval() on the model and export again.",
            stacklevel=2,
        )
    return type(GraphModule(module, graph)).forward if changed else None


def _arguments(node: Node) -> dict[str, tuple[int | str, Any]]:
    """By name, the position or keyword of each argument of an operator, and its value."""
    schema = getattr(node.target, "_schema", None)
    return {
        each.name: (index, node.args[index])
        if index < len(node.args)
        else (each.name, node.kwargs.get(each.name))
        for index, each in enumerate(schema.arguments if schema else ())
    }


def _switches(node: Node) -> dict[Any, Any]:
    given = _arguments(node)
    if "momentum" in given and given.get("running_mean", (0, None))[1] is None:
        return {}  # Without running statistics, it uses those of the batch in either mode.
    return {given[x][0]: value for x, value in _INFERENCE.items() if x in given and given[x][1]}


def _written(node: Node) -> str | None:
    """The name of the buffer that the node changes in place."""
    schema = getattr(node.target, "_schema", None)
    first = node.args[0] if schema and schema.is_mutable and node.args else None
    return str(first.target) if isinstance(first, Node) and first.op == "get_attr" else None


def _is_training(node: Node) -> bool:
    if _INFERENCE.keys() & _arguments(node).keys():
        return bool(_switches(node))
    if written := _written(node):
        source = node.args[-1]
        origins = source.all_input_nodes if isinstance(source, Node) else []
        is_switched = any("training" in _arguments(origin) for origin in origins)
        return not (is_switched and written.endswith(STATISTICS))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
