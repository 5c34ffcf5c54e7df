"""Making a Keras model from its description, running no code that the description names."""

import warnings
from collections.abc import Mapping
from typing import Any

import keras

from thinc_shims.registry.recipes import rebuild

from . import _compat
from .config import DATA, Config, built_ins, is_layer, label, load_context, resolve, snake_case
from .limits import check_shapes

_MADE = "thinc_shims>made"
_INPUT_SHAPES = ("batch_shape", "batch_input_shape", "input_shape", "shape")


def from_config(config: Config, custom_objects: Mapping[str, Any] | None = None) -> keras.Layer:
    """Rebuild what `to_config` described, with fresh weights."""
    builder = _Builder(custom_objects or {})
    scope = keras.saving.custom_object_scope({**builder.custom_objects, _MADE: builder})
    with scope, _compat.safe_mode(), warnings.catch_warnings(), load_context("the model"):
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        model = builder.make(config)
        if not isinstance(model, keras.Layer):
            raise ValueError(f"the config describes a {type(model).__name__}, not a layer.")
    return model


class _Builder:
    """The maker of one config's objects, which makes each shared one once."""

    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        # Keras copies some layers through their config, which has the objects' own names.
        named = [obj for obj in custom_objects.values() if hasattr(obj, "__name__")]
        self.custom_objects = {**{obj.__name__: obj for obj in named}, **custom_objects}
        self.shared: dict[int, Any] = {}
        self.sublayers: list[keras.Operation] = []

    def from_config(self, config: Config) -> keras.Operation:
        """Return a sublayer that `argument` has made already. Keras calls this."""
        return self.sublayers[config["index"]]

    def make(self, spec: Config) -> Any:
        if "function" in spec and callable(spec["function"]):  # It is a converted Keras 2 op.
            return spec["function"]
        key = spec.get("shared_object_id")
        if key in self.shared:
            return self.shared[key]
        if is_layer(spec):
            with load_context(label(spec)):
                made = self.construct(spec)
        else:  # The layer that owns it is the place to report.
            made = self.construct(spec)
        if key is not None:
            self.shared[key] = made
        return made

    def construct(self, spec: Config) -> Any:
        kind, config = spec["class_name"], spec["config"]
        if kind == "function":
            return resolve(spec, self.custom_objects)
        for key in _INPUT_SHAPES if kind == "InputLayer" else ():
            check_shapes(config.get(key), is_model_input=True)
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
            cls = resolve(spec, self.custom_objects)
            is_op = cls in built_ins()["op"].values()
            if cls is keras.layers.Lambda:  # Its from_config would look the functions up itself.
                made = cls(**self.value(config, []))
            else:
                made = cls.from_config(self.value(config, []) if is_op else self.argument(config))
        if spec.get("build_config") and not made.built:
            shapes = self.argument(spec["build_config"])
            for key in ("input_shape", "shapes_dict"):
                check_shapes(shapes.get(key), isinstance(made, keras.Model))
            made.build_from_config(shapes)
        return made

    def connect(self, layers: list[Any], config: Config) -> tuple[Any, Any]:
        """Make a graph's calls, and return its symbolic inputs and outputs."""
        results: list[list[keras.KerasTensor]] = []
        for call in config["calls"]:
            layer = layers[call["layer"]]
            with load_context(label(config["layers"][call["layer"]])):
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
        """Make a live object of a call's argument."""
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
        if kind in DATA:
            return keras.saving.deserialize_keras_object(self.argument(value))
        return self.make(value)

    def argument(self, value: Any) -> Any:
        """Put a part of a layer's config in the serialized form that its `from_config` expects."""
        if isinstance(value, list):
            return [self.argument(item) for item in value]
        if not isinstance(value, dict):
            return value
        kind = value.get("class_name")
        if "class_name" not in value or kind in DATA:
            return {key: self.argument(item) for key, item in value.items()}
        if kind == "__tuple__":
            return tuple(self.argument(value["config"]["value"]))
        made = float(value["config"]["value"]) if kind == "__float__" else self.make(value)
        if not isinstance(made, keras.Operation):
            saved = keras.saving.serialize_keras_object(made)
            # Inside Keras's own loader it would have an id, which a later object may have too.
            if isinstance(saved, dict):
                saved.pop("shared_object_id", None)
            return saved
        self.sublayers.append(made)
        # A subclassed functional model connects its layers itself.
        wiring = {
            key: self.argument(value[key]) for key in ("name", "inbound_nodes") if key in value
        }
        config = {"index": len(self.sublayers) - 1}
        return {"module": None, "class_name": _MADE, "config": config, **wiring}


def _rename_ops(outputs: Any) -> None:
    """Keep ops' automatic names, such as "add_1", apart from the layers' saved ones."""
    for count, operation in enumerate(_compat.called_operations(outputs), 1):
        if not isinstance(operation, keras.Layer):
            operation.name = "_".join([snake_case(type(operation).__name__), "op", str(count)])
