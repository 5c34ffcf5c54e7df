"""Finding the backend for a model, without importing any framework that it doesn't use."""

import importlib
import os
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from ..errors import LoadError, MissingFrameworkError, ShimError
from ..registry import backends
from ..registry.names import names, registered
from .backend import Backend


class Framework(NamedTuple):
    module: str  # Ours, with a tuple BACKENDS.
    packages: tuple[str, ...]  # Where the base classes of its models are defined.


# A Keras model is also a model of the framework under it, so Keras comes first.
FRAMEWORKS = {
    "keras": Framework("keras.backend", ("keras",)),
    "torch": Framework("pytorch.backend", ("torch",)),
    "tensorflow": Framework("tensorflow.backend", ("tensorflow",)),
    "jax": Framework("jax.backend", ("flax", f"{__package__}.jax")),
    "paddle": Framework("paddle.backend", ("paddle",)),
}


# The extra that installs each package. Keras runs on TensorFlow unless it is told otherwise.
_EXTRAS = {"keras": "tensorflow", "flax": "jax"} | {x: x for x in FRAMEWORKS if x != "keras"}


def require(framework: str, module: str | None = None) -> ModuleType:
    """Import one of our modules that belongs to a framework."""
    return imported(f"{__package__}.{module or FRAMEWORKS[framework].module}")


def imported(name: str) -> ModuleType:
    """If the module's framework is missing, the error says how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise missing_framework(error) from error


def missing_framework(error: ModuleNotFoundError) -> MissingFrameworkError:
    package = (error.name or "").partition(".")[0]
    if package not in _EXTRAS:
        return MissingFrameworkError(f"{error}. Install the package that provides it.")
    return MissingFrameworkError(
        f"This needs {package}, which is not installed. "
        f'Run: pip install "thinc-shims[{_EXTRAS[package]}]"'
    )


def _candidates(module: Any) -> Iterator[type[Backend]]:
    yield from registered(backends).values()
    homes = [f"{cls.__module__}." for cls in type(module).__mro__]
    for name, framework in FRAMEWORKS.items():
        if any(home.startswith(f"{each}.") for each in framework.packages for home in homes):
            yield from require(name).BACKENDS
    yield from backends.get_entry_points().values()


def backend_for(module: Any) -> type[Backend]:
    for backend in _candidates(module):
        if backend.accepts(module):
            return backend
    if isinstance(module, type):
        raise ShimError(f"Can't wrap the class {module.__name__}. Pass an instance of it.")
    raise ShimError(
        f"Can't wrap a {type(module).__module__}.{type(module).__name__}: it is not a model of "
        f"{', '.join(FRAMEWORKS)}, or of a backend in thinc_shims.registry.backends."
    )


def backend_named(name: str) -> type[Backend]:
    """The backend that rebuilds the models of a framework."""
    if name in FRAMEWORKS:
        return require(name).BACKENDS[0]
    if name in names(backends):
        return backends.get(name)
    raise LoadError(
        f"The model was saved from {name!r}, and no backend has that name. Import or install "
        "the package that registers it."
    )


def load_keras(
    path: str | os.PathLike[str], *, custom_objects: Mapping[str, Any] | None = None
) -> Any:
    """Open a `.keras` or `.h5` file of Keras 2 or 3 as a Keras model, running no code from it.

    `custom_objects` gives, by saved name, classes and functions that Keras doesn't know.
    """
    return require("keras", "keras.files").load_keras(path, custom_objects=custom_objects)
