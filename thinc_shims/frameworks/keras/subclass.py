"""Thinc's `keras_subclass`, on top of recipes."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from thinc.types import ArgsKwargs

from thinc_shims.backend.tensors import input_tensors
from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through
from thinc_shims.registry.names import keras_model_fns
from thinc_shims.registry.recipes import recording
from thinc_shims.shims.building import build

from .runtime import RUNTIME


def decorator(
    name: str, X: Any, Y: Any, input_shape: tuple[int, ...], compile_args: dict | None
) -> Callable[[Any], Any]:
    """Make the class decorator that `keras_subclass` returns."""
    known = {
        "catalogue_name": name,
        "eg_x": X,
        "eg_y": Y,
        "eg_shape": input_shape,
        "eg_compile": {"optimizer": "adam", "loss": "mse", **(compile_args or {})},
    }

    def decorate(cls: Any) -> Any:
        if not (isinstance(cls, type) and issubclass(cls, keras.Layer)):
            raise ShimError(f"keras_subclass decorates a Keras class, not {cls!r}. Use register.")
        for attribute, value in known.items():
            setattr(cls, attribute, value)
        initialize = recording(name, cls).__init__

        @functools.wraps(initialize)
        def remember(self: Any, *args: Any, **kwargs: Any) -> None:
            initialize(self, *args, **kwargs)
            vars(self)["eg_args"] = ArgsKwargs(args, kwargs)

        cls.__init__ = remember  # type: ignore[misc]
        keras_model_fns.register(name, func=cls)
        return cls

    return decorate


def handshake(model: Any) -> Any:
    """Build a decorated model on its example input, and compile it."""
    backend = RUNTIME.backends()[0](model)
    try:
        build(backend, input_tensors(backend, backend.example()))
    except Exception as error:
        if passes_through(error):
            raise
        raise ShimError(
            f"{type(model).__name__} failed on the example X of its keras_subclass. Give one "
            f"that it takes, with a batch axis.\n{type(error).__name__}: {error}"
        ) from error
    if isinstance(model, keras.Model) and not model.compiled:
        model.compile(**model.eg_compile)
    return model
