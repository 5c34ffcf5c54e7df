"""The backend for the framework that Keras is set to run on."""

import importlib

import keras

from ...errors import ShimError

_UNDER_KERAS = ("tensorflow", "torch", "jax")

if keras.backend.backend() not in _UNDER_KERAS:
    raise ShimError(
        f"Keras is set to its {keras.backend.backend()} backend, which can't be wrapped. "
        f"Set KERAS_BACKEND to one of: {', '.join(_UNDER_KERAS)}."
    )

BACKENDS = (importlib.import_module(f"{__package__}.on_{keras.backend.backend()}").BACKEND,)
