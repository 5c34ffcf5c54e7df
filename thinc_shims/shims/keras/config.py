"""A Keras model's architecture as JSON, and back.

Layers keep Keras's `class_name` and `config`. A graph is a list of calls instead of Keras's
node indices, which go wrong when a layer is shared between nested models. Every name in a
config is resolved here, so Keras's own resolver, which imports modules, never sees one.
"""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.saving.serialization_lib import SafeModeScope
from keras.src.utils.naming import to_snake_case

from ...errors import LoadError
from ...registry.recipes import rebuild, recipe_of
from . import keras2_layers  # noqa: F401  (registers what converted Keras 2 models refer to)

Spec = dict[str, Any]

_RUN_CODE = {"Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "__lambda__"}
_DATA = {"__numpy__", "__tensor__", "__bytes__", "__slice__", "__ellipsis__", "__keras_tensor__"}
_OP_MODULES = ("keras.src.ops.", "keras.src.activations.")
_MADE = "thinc_shims>made"


def to_config(model: keras.Layer) -> Spec | None:
    """Describe a model or layer, or return None if the description couldn't rebuild it."""
    try:
        # An object that is known only through the caller's scope would be unknown on load.
        with keras.saving.custom_object_scope({}), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _Writer(model).layer(model, in_graph=False)
    except Exception:  # A user's get_config can raise anything.
        return None


def from_config(config: Spec, custom_objects: Mapping[str, Any] | None = None) -> keras.Layer:
    """Rebuild what `to_config` described, with fresh weights."""
    builder = _Builder(custom_objects or {})
    scope = keras.saving.custom_object_scope({**builder.custom_objects, _MADE: builder})
    with scope, SafeModeScope(True), warnings.catch_warnings(), blame("the model"):
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        model = builder.make(config)
        if not isinstance(model, keras.Layer):
            raise ValueError(f"the config describes a {type(model).__name__}, not a layer.")
    return model


def tagged(kind: str, value: Any) -> Spec:
    """A value that JSON has no type for."""
    return {"class_name": kind, "config": {"value": value}}


def label(spec: Spec) -> str:
    name = spec.get("name") or spec["config"].get("name")
    return f"layer '{name}' ({spec['class_name']})" if name else spec["class_name"]


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Turn whatever Keras or a malformed config raises into an error that gives the place."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise LoadError(f"Can't load {place}: {cause}") from error


def _is_layer(spec: Spec) -> bool:
    named = "name" in spec or (isinstance(spec["config"], dict) and "name" in spec["config"])
    return named and "Policy" not in spec["class_name"]


@cache
def _built_ins() -> dict[str, dict[str, Any]]:
    spaces = ("initializers", "regularizers", "constraints", "dtype_policies", "quantizers")
    classes = {
        name: cls
        for space in (*spaces, "layers")
        for name, cls in vars(getattr(keras, space)).items()
        if isinstance(cls, type) and hasattr(cls, "from_config")
    }
    functions = {
        name: function
        for name, function in vars(keras.activations).items()
        if getattr(function, "__module__", None) == "keras.src.activations.activations"
    }
    ops, pending = {}, [keras.Operation]
    while pending:
        for cls in pending.pop().__subclasses__():
            if cls.__module__.startswith(_OP_MODULES) and cls is not keras.Function:
                ops[cls.__name__] = cls
                pending.append(cls)
    return {"class": classes, "function": functions, "op": ops}


def _resolve(spec: Spec, custom_objects: Mapping[str, Any]) -> Any:
    """The class or function that a spec names, if it is one that a file may name."""
    is_function = spec["class_name"] == "function"
    name = spec["config"] if is_function else spec["class_name"]
    if isinstance(spec["config"], dict) and isinstance(spec["config"].get("vocabulary"), str):
        raise ValueError(
            "it would read its vocabulary from another file. Save it with the words as a list."
        )
    module = spec.get("module", "") if spec.get("module", "") is not None else "__main__"
    from_keras = module.partition(".")[0] in ("keras", "tf_keras")
    if not from_keras:
        for key in (spec.get("registered_name"), name):
            if (found := keras.saving.get_registered_object(key, custom_objects)) is not None:
                return found
    if name in _RUN_CODE:
        raise ValueError(
            "it would run code or read files that the saved data chooses. Write it as a "
            "registered layer class, or build the model in code and load the weights into it."
        )
    kind = "function" if is_function else "op" if module.startswith(_OP_MODULES) else "class"
    if (from_keras or module in ("", "builtins")) and name in _built_ins()[kind]:
        if name == "Identity" and not _is_layer(spec):  # A layer and an initializer share it.
            return keras.initializers.Identity
        return _built_ins()[kind][name]
    raise ValueError(
        f"'{name}' is neither a building block of Keras 3 nor registered. Import the module "
        "that registers it with @keras.saving.register_keras_serializable(), or give it to "
        "load_keras in custom_objects."
    )


class _Writer:
    """Describes one model, numbering its layers and their automatic names as it meets them."""

    def __init__(self, model: keras.Layer) -> None:
        layers = model._flatten_layers()
        self.taken = {layer.name for layer in layers if not self.automatic_prefix(layer)}
        self.stateful = any(getattr(layer, "stateful", False) for layer in layers)
        self.specs: dict[int, Spec] = {}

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

    def layer(self, layer: keras.Operation, in_graph: bool) -> Spec:
        if id(layer) in self.specs:
            return self.specs[id(layer)]
        spec: Spec = {"shared_object_id": len(self.specs)}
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

    def leaf(self, layer: keras.Operation, in_graph: bool) -> Spec:
        if isinstance(layer, keras.Model) and layer.get_config.__module__.startswith("keras."):
            raise ValueError("the inherited get_config records the constructor's defaults")
        saved = keras.saving.serialize_keras_object(layer)
        if _resolve(saved, {}) is not type(layer):
            raise ValueError("the name belongs to another class")
        if hasattr(layer, "get_vocabulary") and saved["config"].get("vocabulary") is None:
            raise ValueError("an adapted vocabulary is neither in the config nor in the weights")
        children = getattr(layer, "_layers", ())
        spec = self.named(saved)
        spec["config"] = self.value(saved["config"], {c.name: c for c in children}, in_graph)
        if "build_config" in saved and not in_graph:
            spec["build_config"] = self.value(self.unbatched(saved["build_config"]), {})
        return spec

    def stack(self, model: keras.Sequential, in_graph: bool) -> Spec:
        layers = [self.layer(x, in_graph or bool(model._functional)) for x in model._layers]
        if layers and layers[0]["class_name"] == "InputLayer":
            # A lazy Sequential records the size of the first batch that it happened to see.
            shape = self.unbatched(tuple(model._layers[0].batch_shape))
            config = {**layers[0]["config"], "batch_shape": self.value(shape, {})}
            layers[0] = {**layers[0], "config": config}
        return {"layers": layers}

    def graph(self, model: Functional) -> Spec:
        layers: dict[int, Spec] = {}
        tensors: dict[Any, Any] = {}
        calls: list[Spec] = []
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
        if "class_name" not in value or value["class_name"] in _DATA:
            return {key: self.value(item, known, in_graph) for key, item in value.items()}
        if value["class_name"] == "__tuple__":
            return self.value(tuple(value["config"]["value"]), known, in_graph)
        if _is_layer(value) and value["config"]["name"] in known:
            return self.layer(known[value["config"]["name"]], in_graph)
        _resolve(value, {})
        return {**self.named(value), "config": self.value(value["config"], known, in_graph)}

    def unbatched(self, shapes: Any) -> Any:
        if self.stateful:
            return shapes
        return keras.tree.map_shape_structure(
            lambda x: (None, *x[1:]) if isinstance(x, list | tuple) and len(x) > 1 else x, shapes
        )

    @staticmethod
    def named(saved: Spec) -> Spec:
        name = saved.get("registered_name")
        if name is not None and keras.saving.get_registered_object(name) is not None:
            # Not the module: that differs between a script and the same code imported.
            return {"class_name": saved["class_name"], "registered_name": name}
        return {"class_name": saved["class_name"], "module": saved["module"]}


class _Builder:
    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        # Keras copies some layers through their config, which has the objects' own names.
        named = [obj for obj in custom_objects.values() if hasattr(obj, "__name__")]
        self.custom_objects = {**{obj.__name__: obj for obj in named}, **custom_objects}
        self.shared: dict[int, Any] = {}
        self.sublayers: list[keras.Operation] = []

    def from_config(self, config: Spec) -> keras.Operation:
        """Keras calls this for a sublayer that `argument` has made already."""
        return self.sublayers[config["index"]]

    def make(self, spec: Spec) -> Any:
        if "function" in spec and callable(spec["function"]):  # A converted Keras 2 op.
            return spec["function"]
        key = spec.get("shared_object_id")
        if key in self.shared:
            return self.shared[key]
        if _is_layer(spec):
            with blame(label(spec)):
                made = self.construct(spec)
        else:  # The layer that owns it is the place to report.
            made = self.construct(spec)
        if key is not None:
            self.shared[key] = made
        return made

    def construct(self, spec: Spec) -> Any:
        kind, config = spec["class_name"], spec["config"]
        if kind == "function":
            return _resolve(spec, self.custom_objects)
        if kind == "__recipe__":
            made = rebuild(config["recipe"])
            made.name = config["name"]
            if made.trainable != config["trainable"]:  # The setter overrides the sublayers.
                made.trainable = config["trainable"]
        elif kind in ("Sequential", "Functional"):
            layers = [self.make(layer) for layer in config["layers"]]
            options = {"name": config.get("name"), "trainable": config.get("trainable", True)}
            if kind == "Sequential":
                made = keras.Sequential(layers, **options)
            else:
                made = keras.Model(*self.connect(layers, config), **options)
            if isinstance(config.get("dtype"), str):
                made.dtype_policy = config["dtype"]
        else:
            cls = _resolve(spec, self.custom_objects)
            is_op = cls in _built_ins()["op"].values()
            made = cls.from_config(self.value(config, []) if is_op else self.argument(config))
        if spec.get("build_config") and not made.built:
            made.build_from_config(self.argument(spec["build_config"]))
        return made

    def connect(self, layers: list[Any], config: Spec) -> tuple[Any, Any]:
        results: list[list[keras.KerasTensor]] = []
        for call in config["calls"]:
            layer = layers[call["layer"]]
            with blame(label(config["layers"][call["layer"]])):
                if isinstance(layer, keras.layers.InputLayer):
                    result = layer.output
                else:
                    args, kwargs = self.value([call["args"], call["kwargs"]], results)
                    result = layer(*args, **kwargs)
            results.append(keras.tree.flatten(result))
        inputs, outputs = self.value([config["inputs"], config["outputs"]], results)
        _rename_ops(outputs)
        return inputs, outputs

    def value(self, value: Any, results: list[list[keras.KerasTensor]]) -> Any:
        """A call's argument, as a live object."""
        if isinstance(value, list):
            return [self.value(item, results) for item in value]
        if not isinstance(value, dict):
            return value
        kind = value.get("class_name")
        if kind is None:
            return {key: self.value(item, results) for key, item in value.items()}
        if kind == "__output__":
            call, index = value["config"]["value"]
            return results[call][index]
        if kind == "__tuple__":
            return tuple(self.value(value["config"]["value"], results))
        if kind == "__float__":
            return float(value["config"]["value"])
        if kind in _DATA:
            return keras.saving.deserialize_keras_object(self.argument(value))
        return self.make(value)

    def argument(self, value: Any) -> Any:
        """Part of a layer's config, in the serialized form that its `from_config` expects."""
        if isinstance(value, list):
            return [self.argument(item) for item in value]
        if not isinstance(value, dict):
            return value
        kind = value.get("class_name")
        if "class_name" not in value or kind in _DATA:
            return {key: self.argument(item) for key, item in value.items()}
        if kind == "__tuple__":
            return tuple(self.argument(value["config"]["value"]))
        made = float(value["config"]["value"]) if kind == "__float__" else self.make(value)
        if not isinstance(made, keras.Operation):
            return keras.saving.serialize_keras_object(made)
        self.sublayers.append(made)
        # A subclassed functional model connects its layers itself.
        wiring = {
            key: self.argument(value[key]) for key in ("name", "inbound_nodes") if key in value
        }
        config = {"index": len(self.sublayers) - 1}
        return {"module": None, "class_name": _MADE, "config": config, **wiring}


def _rename_ops(outputs: Any) -> None:
    """Keep ops' automatic names, such as "add_1", apart from the layers' saved ones."""
    pending, seen = keras.tree.flatten(outputs), set()
    while pending:
        operation, index, _ = pending.pop()._keras_history
        node = operation._inbound_nodes[index]
        if id(node) not in seen:
            seen.add(id(node))
            pending.extend(node.input_tensors)
            if not isinstance(operation, keras.Layer):
                operation.name = f"{to_snake_case(type(operation).__name__)}_op_{len(seen)}"
