"""The JSON form of a Keras model's architecture, and the names that it may hold.

Layers keep Keras's `class_name` and `config`. A graph is a list of calls instead of Keras's
node indices, which go wrong when a layer is shared between nested models. Every name in a
config is resolved here, so Keras's own resolver, which imports modules, never sees one.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import keras

from thinc_shims.errors import LoadError

from . import keras2_layers, keras2_sizes  # noqa: F401  (they register what Keras 2 models need)
from ._compat import APPLICATIONS, OP_MODULES

Config = dict[str, Any]

_RUN_CODE = {"TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "__lambda__"}
DATA = {"__numpy__", "__tensor__", "__bytes__", "__slice__", "__ellipsis__", "__keras_tensor__"}


def tagged(kind: str, value: Any) -> Config:
    """Describe a value that JSON has no type for."""
    return {"class_name": kind, "config": {"value": value}}


def snake_case(name: str) -> str:
    """Spell a class's name as Keras does in the automatic names of its instances."""
    name = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", name))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()


def label(spec: Config) -> str:
    """Name a described object for an error message."""
    name = spec.get("name") or spec["config"].get("name")
    return f"layer '{name}' ({spec['class_name']})" if name else spec["class_name"]


@contextmanager
def load_context(place: str) -> Iterator[None]:
    """Turn whatever Keras or a malformed config raises into an error that gives the place."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise LoadError(f"Can't load {place}: {cause}") from error


def is_layer(spec: Config) -> bool:
    named = "name" in spec or (isinstance(spec["config"], dict) and "name" in spec["config"])
    return named and "Policy" not in spec["class_name"]


@cache
def built_ins() -> dict[str, dict[str, Any]]:
    """Return Keras's own classes, functions and ops that a config may name, by kind and name."""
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
        if getattr(function, "__module__", None) == keras.activations.relu.__module__
    }
    ops, pending = {}, [keras.Operation]
    while pending:
        for cls in pending.pop().__subclasses__():
            if cls.__module__.startswith(OP_MODULES) and cls is not keras.Function:
                ops[cls.__name__] = cls
                pending.append(cls)
    for cls in keras.Layer.__subclasses__():
        if cls.__module__.startswith(APPLICATIONS):  # They have layers that keras.layers lacks.
            classes.setdefault(cls.__name__, cls)
    return {"class": classes, "function": functions, "op": ops}


def _names_its_functions(config: Config) -> bool:
    """Tell whether a Lambda holds only the names of functions, which are resolved like any."""

    def is_name(value: Any) -> bool:
        return isinstance(value, dict) and value.get("class_name") == "function"

    return is_name(config.get("function")) and (not config.get("mask") or is_name(config["mask"]))


def resolve(spec: Config, custom_objects: Mapping[str, Any]) -> Any:
    """Find the class or function that a spec names, and refuse one that a file may not name."""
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
    if name == "Lambda" and not _names_its_functions(spec["config"]):
        raise ValueError(
            "it would run code that the saved data holds. Give load_keras the function in "
            "custom_objects, under the layer's name, or save it with a registered function."
        )
    if name in _RUN_CODE:
        raise ValueError(
            "it would run code or read files that the saved data chooses. Write it as a "
            "registered layer class, or build the model in code and load the weights into it."
        )
    kind = "function" if is_function else "op" if module.startswith(OP_MODULES) else "class"
    if (from_keras or module in ("", "builtins")) and name in built_ins()[kind]:
        if name == "Identity" and not is_layer(spec):  # A layer and an initializer share it.
            return keras.initializers.Identity
        return built_ins()[kind][name]
    raise ValueError(
        f"'{name}' is neither a building block of Keras 3 nor registered. Import the module "
        "that registers it with @keras.saving.register_keras_serializable(), or give it to "
        "load_keras in custom_objects."
    )
