"""Taking out of a Keras 2 graph the nodes that `add_loss` and `add_metric` put into it."""

import warnings
from typing import Any

from thinc_shims.errors import listed

from .config import Config
from .keras2_config import GRAPHS, first_calls, references, specs_in


def loss_layers(spec: Config) -> set[str]:
    """Name the layers of a graph that only its added losses and metrics need."""
    if spec["class_name"] not in GRAPHS:
        return set()
    layers = {layer["name"]: layer for layer in spec["config"]["layers"]}
    if all(layer["class_name"] not in ("AddLoss", "AddMetric") for layer in layers.values()):
        return set()
    return layers.keys() - {name for name, _ in _needed_calls(spec["config"])}


def _needed_calls(config: Config) -> set[tuple[str, int]]:
    """Find the calls that a graph's outputs need, as layers and positions in their nodes."""
    nodes, first = {x["name"]: x["inbound_nodes"] for x in config["layers"]}, first_calls(config)
    needed, pending = set(), references(config["output_layers"])
    while pending:
        name, number = pending.pop()[:2]
        if (call := (name, number - first[name])) not in needed:
            needed.add(call)
            pending += references(nodes.get(name, [])[call[1] : call[1] + 1])
    return needed


def without_losses(saved: Config) -> Config:
    """Return a config in which no graph has such layers, and warn of what training will lack."""
    if not any(spec["class_name"] in ("AddLoss", "AddMetric") for spec in specs_in(saved)):
        return saved
    return _pruned(saved)


def _pruned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_pruned, value))
    if not isinstance(value, dict):
        return value
    spec = {key: _pruned(item) for key, item in value.items()}
    if "class_name" not in spec or not (dropped := loss_layers(spec)):
        return spec
    config = spec["config"]
    if any(layer["class_name"] == "AddLoss" for layer in config["layers"]):
        inputs = [x[0] for x in references(config["input_layers"]) if x[0] in dropped]
        lost = f", and so without its input {listed(inputs)}" if inputs else ""
        warnings.warn(
            f"The model {config['name']!r} is loaded without the loss that add_loss gave it{lost}. "
            "Its outputs are the same. To train it as before, compute that loss yourself.",
            stacklevel=1,
        )
    # The other calls keep their numbers, to which the graph refers.
    needed, config["first_calls"] = _needed_calls(config), first_calls(config)
    config["layers"] = [layer for layer in config["layers"] if layer["name"] not in dropped]
    for layer in config["layers"]:
        nodes = enumerate(layer["inbound_nodes"])
        layer["inbound_nodes"] = [x if (layer["name"], i) in needed else None for i, x in nodes]
    given = config["input_layers"]
    if isinstance(given, dict):
        config["input_layers"] = {key: x for key, x in given.items() if x[0] not in dropped}
    elif isinstance(given[0], list):
        config["input_layers"] = [x for x in given if x[0] not in dropped]
    return spec
