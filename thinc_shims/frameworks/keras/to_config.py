"""Describing a Keras model as JSON, equally for each instance of it."""

import contextlib
import math
import re
import warnings
from typing import Any

import keras

from thinc_shims.registry.recipes import recipe_of

from . import _compat, members
from .calling import declared, is_graph
from .config import DATA, Config, is_layer, resolve, snake_case, tagged
from .preprocessing import LOOKUPS


def to_config(model: keras.Layer) -> Config | None:
    """Describe a model or layer, or return None if the description couldn't rebuild it."""
    with contextlib.suppress(Exception):  # A user's get_config can raise anything.
        return _described(model)
    return None


def undescribed_layer(model: keras.Layer) -> str | None:
    """Name the layer of a Sequential or functional model that keeps `to_config` from its work."""
    try:
        _described(model) if is_graph(model) else None
    except _Undescribed as error:
        if error.layer is not model:
            cause = str(error.__cause__).strip().partition("\n")[0].rstrip(".")
            return f"its layer {error.name!r} ({type(error.layer).__name__}): {cause}."
    return None


class _Undescribed(Exception):
    def __init__(self, layer: keras.Operation, name: str | None) -> None:
        self.layer, self.name = layer, name


def _described(model: keras.Layer) -> Config | None:
    # These may warn of a missing private name, which the filter below would hide.
    layers = members.flatten(model)
    calls = {id(layer): _compat.graph_calls(layer) for layer in layers if _is_plain_graph(layer)}
    if _compat.sublayers(model) is None or None in calls.values():
        return None
    # An object that is known only through the caller's scope would be unknown on load.
    with keras.saving.custom_object_scope({}), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _ConfigWriter(layers, calls).layer(model, in_graph=False)


def _with_sublayers(operation: keras.Operation) -> list[keras.Operation]:
    return members.flatten(operation) if isinstance(operation, keras.Layer) else [operation]


def _is_plain_graph(layer: keras.Operation) -> bool:
    """Tell whether it is a functional model, and not a subclass of one."""
    return members.is_functional(layer) and members.is_stock(layer)


class _ConfigWriter:
    """The writer of one model's config, which numbers layers and automatic names as they come."""

    def __init__(self, layers: list[keras.Layer], calls: dict[int, Any]) -> None:
        self.calls = calls
        self.taken = {layer.name for layer in layers if not self.automatic_prefix(layer)}
        self.stateful = any(getattr(layer, "stateful", False) for layer in layers)
        self.specs: dict[int, Config] = {}

    @staticmethod
    def automatic_prefix(layer: keras.Layer) -> str | None:
        kind = re.escape(snake_case(type(layer).__name__))
        pattern = rf"((?:forward_|backward_)*{kind}|keras_tensor)(_\d+)?(CLONE)*"
        match = re.fullmatch(pattern, layer.name)
        return match[1] if match else None

    def name(self, layer: keras.Layer) -> str:
        name = prefix = self.automatic_prefix(layer)
        if name is None:
            return layer.name
        count = 0
        while name in self.taken:
            count += 1
            name = f"{prefix}_{count}"
        self.taken.add(name)
        return name

    def layer(self, layer: keras.Operation, in_graph: bool) -> Config:
        if id(layer) in self.specs:
            return self.specs[id(layer)]
        spec: Config = {"shared_object_id": len(self.specs)}
        self.specs[id(layer)] = spec
        name = self.name(layer) if isinstance(layer, keras.Layer) else None
        try:
            spec.update(self.contents(layer, in_graph))
        except _Undescribed:
            raise
        except Exception as error:
            raise _Undescribed(layer, name) from error
        spec["config"].pop("name", None)
        if name:
            spec["config"]["name"] = name
        return spec

    def contents(self, layer: keras.Operation, in_graph: bool) -> Config:
        if (recipe := recipe_of(layer)) is not None:
            config = {"recipe": recipe, "trainable": layer.trainable}
            return {"class_name": "__recipe__", "config": config}
        if type(layer) is not keras.Sequential and id(layer) not in self.calls:
            return self.leaf(layer, in_graph)
        config = self.graph(layer) if id(layer) in self.calls else self.stack(layer, in_graph)
        config.update(trainable=layer.trainable, dtype=layer.dtype_policy.name)
        return {"class_name": type(layer).__name__, "config": config}

    def leaf(self, layer: keras.Operation, in_graph: bool) -> Config:
        if isinstance(layer, keras.Model) and layer.get_config.__module__.startswith("keras."):
            raise ValueError("the inherited get_config records the constructor's defaults")
        saved = keras.saving.serialize_keras_object(layer)
        if resolve(saved, {}) is not type(layer):
            raise ValueError("the name belongs to another class")
        has_table = any(isinstance(x, LOOKUPS) for x in _with_sublayers(layer))
        is_adapted = hasattr(layer, "get_vocabulary") and saved["config"].get("vocabulary") is None
        if is_adapted and not has_table:  # The extra state has that of Keras's own lookups.
            raise ValueError("an adapted vocabulary is neither in the config nor in the weights")
        children = members.sublayers(layer) if isinstance(layer, keras.Layer) else []
        spec = self.named(saved)
        spec["config"] = self.value(saved["config"], {c.name: c for c in children}, in_graph)
        if "build_config" in saved and not in_graph:
            spec["build_config"] = self.value(self.unbatched(saved["build_config"]), {})
        return spec

    def stack(self, model: keras.Sequential, in_graph: bool) -> Config:
        stacked = members.sublayers(model)
        layers = [self.layer(x, in_graph or bool(declared(model))) for x in stacked]
        if layers and layers[0]["class_name"] == "InputLayer":
            # A lazy Sequential records the size of the first batch that it happened to see.
            shape = self.unbatched(tuple(stacked[0].batch_shape))
            config = {**layers[0]["config"], "batch_shape": self.value(shape, {})}
            layers[0] = {**layers[0], "config": config}
        return {"layers": layers}

    def graph(self, model: keras.Model) -> Config:
        layers: dict[int, Config] = {}
        tensors: dict[Any, Any] = {}
        calls: list[Config] = []
        for operation, given, keywords, outputs in self.calls[id(model)]:
            spec = self.layer(operation, in_graph=True)
            layers.setdefault(spec["shared_object_id"], spec)
            args = self.value(list(given), tensors)
            kwargs = self.value(dict(sorted(keywords.items())), tensors)
            for index, tensor in enumerate(outputs):
                tensors[id(tensor)] = [len(calls), index]
            calls.append({"layer": spec["shared_object_id"], "args": args, "kwargs": kwargs})
        positions = {key: position for position, key in enumerate(layers)}
        return {
            "layers": list(layers.values()),
            "calls": [{**call, "layer": positions[call["layer"]]} for call in calls],
            "inputs": self.value(model.input, tensors),
            "outputs": self.value(model.output, tensors),
        }

    def value(self, value: Any, known: dict[Any, Any], in_graph: bool = True) -> Any:
        """Describe a value. `known` holds a graph's tensors by id, or sublayers by name."""
        if isinstance(value, keras.KerasTensor):
            return tagged("__output__", known[id(value)])
        if isinstance(value, list | tuple):
            items = [self.value(item, known, in_graph) for item in value]
            return tagged("__tuple__", items) if isinstance(value, tuple) else items
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else tagged("__float__", str(value))
        if value is None or isinstance(value, str | int):
            return value
        if not isinstance(value, dict):
            return self.value(keras.saving.serialize_keras_object(value), known, in_graph)
        if not all(isinstance(key, str) for key in value):
            raise ValueError("JSON would turn the keys into strings")
        if "class_name" not in value or value["class_name"] in DATA:
            return {key: self.value(item, known, in_graph) for key, item in value.items()}
        if value["class_name"] == "__tuple__":
            return self.value(tuple(value["config"]["value"]), known, in_graph)
        if is_layer(value) and value["config"]["name"] in known:
            return self.layer(known[value["config"]["name"]], in_graph)
        resolve(value, {})
        return {**self.named(value), "config": self.value(value["config"], known, in_graph)}

    def unbatched(self, shapes: Any) -> Any:
        """Open the batch axis of each shape, unless a stateful layer depends on its size."""
        if self.stateful:
            return shapes
        return keras.tree.map_shape_structure(
            lambda x: (None, *x[1:]) if isinstance(x, list | tuple) and len(x) > 1 else x, shapes
        )

    @staticmethod
    def named(saved: Config) -> Config:
        name = saved.get("registered_name")
        if name is not None and keras.saving.get_registered_object(name) is not None:
            # The module is left out, since it differs between a script and the same code imported.
            return {"class_name": saved["class_name"], "registered_name": name}
        return {"class_name": saved["class_name"], "module": saved["module"]}
