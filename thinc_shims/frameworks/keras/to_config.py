"""Describing a Keras model as JSON, equally for each instance of it."""

import math
import re
import warnings
from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.utils.naming import to_snake_case

from thinc_shims.registry.recipes import recipe_of

from .config import DATA, Config, is_layer, resolve, tagged


def to_config(model: keras.Layer) -> Config | None:
    """Describe a model or layer, or return None if the description couldn't rebuild it."""
    try:
        # An object that is known only through the caller's scope would be unknown on load.
        with keras.saving.custom_object_scope({}), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _ConfigWriter(model).layer(model, in_graph=False)
    except Exception:  # A user's get_config can raise anything.
        return None


class _ConfigWriter:
    """Describes one model, numbering its layers and their automatic names as it meets them."""

    def __init__(self, model: keras.Layer) -> None:
        layers = model._flatten_layers()
        self.taken = {layer.name for layer in layers if not self.automatic_prefix(layer)}
        self.stateful = any(getattr(layer, "stateful", False) for layer in layers)
        self.specs: dict[int, Config] = {}

    @staticmethod
    def automatic_prefix(layer: keras.Layer) -> str | None:
        kind = re.escape(to_snake_case(type(layer).__name__))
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
        if (recipe := recipe_of(layer)) is not None:
            spec.update(class_name="__recipe__", config={"recipe": recipe})
            spec["config"].update(trainable=layer.trainable)
        elif type(layer) in (keras.Sequential, Functional):
            config = self.graph(layer) if type(layer) is Functional else self.stack(layer, in_graph)
            config.update(trainable=layer.trainable, dtype=layer.dtype_policy.name)
            spec.update(class_name=type(layer).__name__, config=config)
        else:
            spec.update(self.leaf(layer, in_graph))
        spec["config"].pop("name", None)
        if name:
            spec["config"]["name"] = name
        return spec

    def leaf(self, layer: keras.Operation, in_graph: bool) -> Config:
        if isinstance(layer, keras.Model) and layer.get_config.__module__.startswith("keras."):
            raise ValueError("the inherited get_config records the constructor's defaults")
        saved = keras.saving.serialize_keras_object(layer)
        if resolve(saved, {}) is not type(layer):
            raise ValueError("the name belongs to another class")
        if hasattr(layer, "get_vocabulary") and saved["config"].get("vocabulary") is None:
            raise ValueError("an adapted vocabulary is neither in the config nor in the weights")
        children = getattr(layer, "_layers", ())
        spec = self.named(saved)
        spec["config"] = self.value(saved["config"], {c.name: c for c in children}, in_graph)
        if "build_config" in saved and not in_graph:
            spec["build_config"] = self.value(self.unbatched(saved["build_config"]), {})
        return spec

    def stack(self, model: keras.Sequential, in_graph: bool) -> Config:
        layers = [self.layer(x, in_graph or bool(model._functional)) for x in model._layers]
        if layers and layers[0]["class_name"] == "InputLayer":
            # A lazy Sequential records the size of the first batch that it happened to see.
            shape = self.unbatched(tuple(model._layers[0].batch_shape))
            config = {**layers[0]["config"], "batch_shape": self.value(shape, {})}
            layers[0] = {**layers[0], "config": config}
        return {"layers": layers}

    def graph(self, model: Functional) -> Config:
        layers: dict[int, Config] = {}
        tensors: dict[Any, Any] = {}
        calls: list[Config] = []
        for depth in sorted(model._nodes_by_depth, reverse=True):
            for node in model._nodes_by_depth[depth]:
                spec = self.layer(node.operation, in_graph=True)
                layers.setdefault(spec["shared_object_id"], spec)
                args = self.value(list(node.arguments.args), tensors)
                kwargs = self.value(dict(sorted(node.arguments.kwargs.items())), tensors)
                for index, tensor in enumerate(node.outputs):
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
        """`known` holds a graph's tensors by id, or a layer's sublayers by name."""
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
        if self.stateful:
            return shapes
        return keras.tree.map_shape_structure(
            lambda x: (None, *x[1:]) if isinstance(x, list | tuple) and len(x) > 1 else x, shapes
        )

    @staticmethod
    def named(saved: Config) -> Config:
        name = saved.get("registered_name")
        if name is not None and keras.saving.get_registered_object(name) is not None:
            # Not the module: that differs between a script and the same code imported.
            return {"class_name": saved["class_name"], "registered_name": name}
        return {"class_name": saved["class_name"], "module": saved["module"]}
