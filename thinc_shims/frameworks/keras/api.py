"""The public names for Keras. Importing this file imports no framework."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from thinc.model import Model

from thinc_shims.frameworks.tensorflow.api import TensorFlowShim
from thinc_shims.hosting.guest import WeightsOwner
from thinc_shims.hosting.host import make_host
from thinc_shims.layers.wrapper import layer

from . import FRAMEWORK, register_host

SHIM = TensorFlowShim


def TensorFlowWrapper(
    tensorflow_model: Any,
    convert_inputs: Callable | None = None,
    convert_outputs: Callable | None = None,
    optimizer: Any = None,
    model_class: type[Model] = Model,
    model_name: str = "tensorflow",
) -> Model[Any, Any]:
    """Make a Thinc layer of a Keras model or layer."""
    shim = TensorFlowShim(maybe_handshake_model(tensorflow_model), optimizer=optimizer)
    return layer(model_name, shim, convert_inputs, convert_outputs, model_class=model_class)


def keras_subclass(
    name: str, X: Any, Y: Any, input_shape: tuple[int, ...], compile_args: dict | None = None
) -> Callable[[Any], Any]:
    """Register a Keras subclass, with an example input `X` on which to build it."""
    return FRAMEWORK.module("subclass").decorator(name, X, Y, input_shape, compile_args)


def maybe_handshake_model(keras_model: Any) -> Any:
    """Build and compile a model whose class has `keras_subclass`. Leave any other as it is."""
    if not hasattr(keras_model, "eg_x"):
        return keras_model
    return FRAMEWORK.module("subclass").handshake(keras_model)


def load_keras(
    path: str | os.PathLike[str],
    *,
    custom_objects: Mapping[str, Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Any:
    """Open a model that Keras 2 or 3 saved as a Keras model, running no code from its files.

    path: A `.keras` or `.h5` file, an unzipped `.keras` folder, or the JSON of `to_json`.
    custom_objects: The classes and functions that Keras doesn't know, by their saved names. The
        function of a `Lambda` may also stand under the layer's name.
    weights: The file of `save_weights`, which JSON needs. It replaces any weights at `path`.
    """
    files = FRAMEWORK.module("files")
    register_host()
    return files.load_keras(path, custom_objects=custom_objects, weights=weights)


def as_keras(
    model: Model, *, owner: WeightsOwner = "host", output_shape: Any = None, name: str | None = None
) -> Any:
    """Make a Keras layer of an initialized Thinc model. `owner` is as in `as_torch`.

    output_shape: A shape such as `(None, 10)`, a tuple, list or dict of shapes, or a function from
        the inputs' shapes. Give it if the shapes can't be found by running the model on ones.
    """
    return make_host(FRAMEWORK.host, model, owner, output_shape, name=name)
