"""The architecture in a file of Keras 2 or 3, rewritten as a config for `from_config`."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any

import keras

from ._compat import KERAS2_CONSTANT, OP_MODULES
from .config import Config, label, load_context, tagged
from .keras2_layers import MASKING, PACKAGE, RECURRENT, RECURRENT_CONVOLUTIONS
from .keras2_ops import convert_op
from .keras2_sizes import check_interpolation

GRAPHS = ("Functional", "Model")
_MASK_SOURCE = re.compile(r'"class_name": "Masking"|"mask_zero": true|mask": \[')

# These Keras 2 options don't change the outputs. Each key is a part of a class's name.
_KERNEL = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
_DROPPED = {
    "BatchNormalization": ("fused",),
    "DepthwiseConv": (*_KERNEL, "groups"),
    "Discretization": ("trainable",),
    "Embedding": ("input_length", "sparse"),
    "GRU": ("implementation",),
    "HashedCrossing": ("trainable",),
    "LSTM": ("implementation",),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
    "Random": ("rng_type",),
    "SeparableConv": _KERNEL,
    "SimpleRNN": ("implementation",),
    "SpatialDropout": ("trainable", "noise_shape"),
}
_DROPPED_IN_3 = {"RandomRotation": ("value_range",)}
# What the cuDNN layers computed, in the options of the plain ones.
_CUDNN: dict[str, Config] = {"CuDNNLSTM": {}, "CuDNNGRU": {"reset_after": True}}
# Keras 3 lacks these options, which doesn't matter at these values.
_GONE = {"time_major": False, "robust_masking": False, "softmax_robust_masking": False}


def convert(saved: Config, keras2: bool, custom_objects: Mapping[str, Any]) -> Config:
    """Rewrite the config of a Keras file as one for `from_config`."""
    with load_context("the model"):
        return _Converter(saved, keras2, custom_objects).value(saved)


def parse(text: str | bytes) -> Config:
    """Read a saved config, giving the values that JSON lacks one spelling."""

    def respell(item: Config) -> Any:
        kind = item.get("class_name")
        if kind == "__tuple__" and "items" in item:
            return tagged(kind, item["items"])
        if kind == "__ellipsis__":
            return {"class_name": kind, "config": {}}
        if kind == "TensorShape":
            return item["items"]
        return item

    with load_context("the saved architecture"):
        return json.loads(text, object_hook=respell)


def legal_name(name: str) -> str:
    """Replace the slashes that Keras 2's applications have in names. Keras 3 allows none."""
    return name.replace("/", "_")


def specs_in(value: Any) -> Iterator[Config]:
    """Yield the description of each object in a config, at any depth."""
    if isinstance(value, dict) and "class_name" in value:
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from specs_in(item)


def _items(value: Any) -> Any:
    is_tuple = isinstance(value, dict) and value.get("class_name") == "__tuple__"
    return value["config"]["value"] if is_tuple else value


def _is_reference(value: Any) -> bool:
    """Tell whether it is [layer name, call, output], perhaps followed by keyword arguments."""
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and isinstance(value[1], int)
    )


def _map_references(function: Callable[[list[Any]], Any], value: Any) -> Any:
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        value = value["config"]["keras_history"]
    if _is_reference(_items(value)):
        return function(_items(value))
    if isinstance(value, dict):
        return {key: _map_references(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_references(function, item) for item in value]
    return value


def references(value: Any) -> list[list[Any]]:
    """List the tensors that a part of a graph's config refers to."""
    found: list[list[Any]] = []
    _map_references(found.append, value)
    return found


def first_calls(config: Config) -> dict[str, int]:
    """Return the number of each layer's first call in a Keras 2 graph.

    It is 1 for a nested model whose own graph counts as a call.
    """
    found = references([[x["inbound_nodes"] for x in config["layers"]], config["output_layers"]])
    return {r[0]: r[1] for r in sorted(found, key=lambda r: -r[1])}


def _keras2_call(kind: str, node: Any) -> tuple[list[Any], Config]:
    """Return the arguments and keywords of a call that Keras 2 saved.

    It saves the first argument, with the others beside each tensor in it.
    """
    first = references(node)[0]
    kwargs = dict(first[3]) if len(first) == 4 else {}
    inputs = _items(_map_references(lambda r: r[2] if r[0] == KERAS2_CONSTANT else r[:3], node))
    if isinstance(inputs, list) and not _is_reference(inputs) and not kind.endswith("OpLambda"):
        if len(inputs) == 1:
            inputs = inputs[0]
        elif kind in (*RECURRENT, *RECURRENT_CONVOLUTIONS, *_CUDNN):
            inputs, kwargs["initial_state"] = inputs[0], inputs[1:]
    if kwargs.get("constants") is None:
        kwargs.pop("constants", None)
    return [inputs], kwargs


def _drop_harmless(kind: str, config: Config) -> None:
    gone = {**_GONE, "groups": 1} if "Transpose" in kind or "Separable" in kind else _GONE
    for option, harmless in gone.items():
        if (found := config.pop(option, harmless)) != harmless:
            raise ValueError(f"Keras 3 has no {option}={found}. Save the model without it.")


class _Converter:
    """The rewriter of one saved config."""

    def __init__(self, saved: Config, keras2: bool, custom_objects: Mapping[str, Any]) -> None:
        self.keras2 = keras2
        self.custom_objects = custom_objects
        # A mask comes from a layer's options or a call's arguments, or from a custom layer.
        self.masked = bool(_MASK_SOURCE.search(json.dumps(saved))) or any(
            self.is_custom(spec.get("registered_name") or spec["class_name"])
            for spec in specs_in(saved)
        )

    def is_custom(self, name: str) -> bool:
        return keras.saving.get_registered_object(name, self.custom_objects) is not None

    def value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "class_name" not in value:
            return {key: self.option(key, item) for key, item in value.items()}
        spec = dict(value)
        kind, config = spec["class_name"], spec["config"]
        if self.keras2:
            # Its shapes are spelled differently, and every layer is built by being called.
            spec.pop("build_config", None)
        if kind == "Sequential":
            return {**spec, "config": self.stack(value)}
        if kind in GRAPHS:
            return {**spec, "class_name": "Functional", "config": self.graph(config)}
        if not isinstance(config, dict):
            return spec
        if kind == "Lambda" and not self.is_custom(kind):
            spec["config"] = config = self.lambda_config(config)
        spec["config"] = self.value(config)
        with load_context(label(spec)):
            return self.upgrade(spec) if self.keras2 else self.modernize(spec)

    def lambda_config(self, saved: Config) -> Config:
        """Name a Lambda's function where the caller supplies one, and drop what else is code."""
        config = {k: x for k, x in saved.items() if k.split("_")[-1] not in ("type", "module")}
        for key, kind in (("function", "function_type"), ("mask", "mask_type")):
            if saved.get(kind) == "function":  # Keras 2 saved a name.
                config[key] = {"class_name": "function", "config": saved[key]}
        if saved.get("name") in self.custom_objects:
            config["function"] = {"class_name": "function", "config": saved["name"]}
        shape = _items(config.get("output_shape"))
        if isinstance(shape, list) and all(isinstance(size, int | None) for size in shape):
            config["output_shape"] = tagged("__tuple__", shape)
        else:  # It is found by tracing the function.
            config.pop("output_shape", None)
        return config

    def modernize(self, spec: Config) -> Config:
        """Drop the options of early Keras 3 that it has since lost."""
        if not self.is_custom(spec.get("registered_name") or spec["class_name"]):
            for option in _DROPPED_IN_3.get(spec["class_name"], ()):
                spec["config"].pop(option, None)
            _drop_harmless(spec["class_name"], spec["config"])
        return spec

    def option(self, key: str, value: Any) -> Any:
        if key.endswith("activation") and isinstance(value, str):
            if self.is_custom(value):
                return {"class_name": "function", "config": value}
            if self.keras2 and value == "hard_sigmoid":
                return {"class_name": "function", "config": f"{PACKAGE}>keras2_hard_sigmoid"}
        return self.value(value)

    def stack(self, spec: Config) -> Config:
        config = spec["config"]
        if isinstance(config, list):  # Keras wrote this before 2.2.3.
            config = {"layers": config}
        layers = config["layers"]
        if layers and layers[0]["class_name"] != "InputLayer":
            first = layers[0]["config"] if isinstance(layers[0]["config"], dict) else {}
            built = spec.get("build_config", {}).get("input_shape") if self.keras2 else None
            shape = first.get("batch_input_shape") or config.get("build_input_shape") or built
            if shape:
                dtype = first.get("dtype") if isinstance(first.get("dtype"), str) else None
                options = {"batch_shape": shape, "dtype": dtype}
                layers = [{"class_name": "InputLayer", "config": options}, *layers]
        name = legal_name(config.get("name", "sequential"))
        return {**config, "name": name, "layers": self.value(layers)}

    def graph(self, config: Config) -> Config:
        layers = config["layers"]
        calls: dict[tuple[str, int], Config] = {}
        for position, layer in enumerate(layers):
            with load_context(label(layer)):
                for index, node in enumerate(layer["inbound_nodes"] or [{}]):
                    if node is None:  # Only a loss needed this call.
                        continue
                    if isinstance(node, dict) and (not node or not self.keras2):
                        args, kwargs = _items(node.get("args", [])), node.get("kwargs", {})
                    else:
                        args, kwargs = _keras2_call(layer["class_name"], node)
                    calls[layer["name"], index] = {
                        "layer": position,
                        "args": args,
                        "kwargs": kwargs,
                    }

        if self.keras2:
            skipped = skipped_by_outputs = config.get("first_calls") or first_calls(config)
        else:  # Here too a nested model's own graph may count as its first call.
            outer = references(config["output_layers"])
            skipped = {}
            skipped_by_outputs = {x["name"]: 1 for x in layers if x["class_name"] in GRAPHS}
            skipped_by_outputs.update({r[0]: 1 for r in outer if (r[0], r[1]) not in calls})

        def source(reference: list[Any], offsets: dict[str, int]) -> tuple[str, int]:
            return reference[0], reference[1] - offsets.get(reference[0], 0)

        needs = {key: [source(r, skipped) for r in references(c)] for key, c in calls.items()}
        order = {key: i for i, key in enumerate(TopologicalSorter(needs).static_order())}

        def link(value: Any, offsets: dict[str, int]) -> Any:
            return _map_references(
                lambda r: tagged("__output__", [order[source(r, offsets)], r[2]]), value
            )

        def ends(value: Any, offsets: dict[str, int], unwraps: bool) -> Any:
            single = unwraps and isinstance(value, list) and len(value) == 1
            return link(value[0] if single else value, offsets)

        return {
            "name": legal_name(config["name"]),
            "trainable": config.get("trainable", True),
            "layers": [self.node(layer) for layer in layers],
            "calls": [link(calls[key], skipped) for key in order],
            "inputs": ends(config["input_layers"], {}, self.keras2),
            # Until Keras 3.6 one output was saved as a list of one. A call unwraps any such list.
            "outputs": ends(config["output_layers"], skipped_by_outputs, True),
        }

    def node(self, layer: Config) -> Config:
        spec = {key: value for key, value in layer.items() if key != "inbound_nodes"}
        kind = spec["class_name"]
        # Keras 3's h5 files give no module, and "Add" is both a layer and an op.
        is_op = hasattr(keras.ops, kind.lower()) or kind == "ReLU"
        is_layer = hasattr(keras.layers, kind) and ("dtype" in spec["config"] or not is_op)
        is_layer = is_layer or kind in (*GRAPHS, "Sequential")
        if not (self.keras2 or "module" in spec or is_layer or self.is_custom(kind)):
            spec["module"] = OP_MODULES[0]
        return self.value(spec)

    def upgrade(self, spec: Config) -> Any:
        """Say in Keras 3's options what a Keras 2 object meant."""
        kind, config = spec["class_name"], spec["config"]
        shape = config.pop("batch_input_shape", None)
        if "name" in config:
            config["name"] = legal_name(config["name"])
        if self.is_custom(spec.get("registered_name") or kind):
            return spec
        if kind == "Policy":
            return config["name"]
        if kind in ("TFOpLambda", "SlicingOpLambda"):
            return {**spec, "function": convert_op(config["function"])}
        if "name" not in config:  # It is an initializer, regularizer or constraint.
            if not kind.startswith("__"):
                config.pop("dtype", None)
            return spec
        for part, options in _DROPPED.items():
            for option in options if part in kind else ():
                config.pop(option, None)
        _drop_harmless(kind, config)
        if kind in _CUDNN:
            kind = spec["class_name"] = kind.removeprefix("CuDNN")
            config.update(_CUDNN[f"CuDNN{kind}"], activation="tanh", recurrent_activation="sigmoid")

        if kind == "RandomCrop":
            raise ValueError("Keras 3's doesn't crop at inference. Save the model with CenterCrop.")
        check_interpolation(config.get("interpolation") or "nearest")

        if kind == "InputLayer":
            config.setdefault("batch_shape", shape)
        elif kind == "BatchNormalization" and isinstance(axes := _items(config["axis"]), list):
            if len(axes) != 1:
                raise ValueError(f"Keras 3 normalizes one axis, not {axes}. Reshape them into one.")
            config["axis"] = axes[0]
        elif kind == "Bidirectional" and "backward_layer" not in config:
            # Keras 3 would always run it backwards, whatever the forward layer does.
            forward = config["layer"]["config"]
            backward: Config = {"go_backwards": not forward.get("go_backwards")}
            backward["name"] = f"backward_{forward['name']}"
            config["backward_layer"] = {**config["layer"], "config": {**forward, **backward}}
            config["backward_layer"].pop("shared_object_id", None)
        elif kind == "Embedding" and str(config.get("dtype")).startswith("int"):
            config["dtype"] = "float32"  # Early versions give the type of the ids.
        elif kind in ("GRU", "GRUCell"):
            config.setdefault("reset_after", False)
        elif kind == "LeakyReLU":
            config["negative_slope"] = config.pop("alpha")
        elif kind == "ThresholdedReLU":
            spec["class_name"], config["threshold"] = "ReLU", config.pop("theta")
        if self.masked and kind in MASKING:
            spec.update(module=None, registered_name=f"{PACKAGE}>{kind}")
        return spec
