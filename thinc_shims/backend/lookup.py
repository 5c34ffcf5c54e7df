"""Finding the backend for a model, without importing any framework that it doesn't use."""

import functools
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

from thinc_shims.errors import LoadError, ShimError
from thinc_shims.framework import (
    FRAMEWORK_NAMES,
    Framework,
    all_frameworks,
    class_names,
    frameworks_of_class,
    get_framework,
)
from thinc_shims.registry import backends
from thinc_shims.registry.names import names, registered

from .builtin import BuiltinBackend, Internals
from .contract import Backend
from .outside import Adapter, default_framework

_WAYS_IN = {
    ("thinc", "Model"): "It is a Thinc layer already.",
    ("sklearn", "BaseEstimator"): "Convert it to ONNX with skl2onnx, and pass that file's path.",
    ("spacy", "Language"): "The model of each component is a Thinc layer already.",
    ("transformers", "Pipeline"): "Pass its attribute `model`.",
}


def _candidates(module: Any) -> Iterator[type[Backend]]:
    yield from registered(backends).values()
    first = module[0] if type(module) is tuple and module else module  # It may come with its state.
    for framework in (*frameworks_of_class(type(first)), *_frameworks_of_file(module)):
        yield from framework.runtime.backends()
    yield from backends.get_entry_points().values()


def _frameworks_of_file(path: Any) -> list[Framework]:
    name = str(path).lower() if isinstance(path, str | os.PathLike) else ""
    return [each for each in all_frameworks() if name.endswith(each.file_suffixes)]


def backend_for(module: Any) -> type[Backend]:
    """Find the backend that accepts a model."""
    for backend in _candidates(module):
        if backend.accepts(module):
            return backend
    if isinstance(module, type):
        raise ShimError(f"Can't wrap the class {module.__name__}. Pass an instance of it.")
    if isinstance(module, str | os.PathLike):
        suffixes = " or ".join(x for each in all_frameworks() for x in each.file_suffixes)
        raise ShimError(
            f"Can't wrap {str(module)!r}: a path must end in {suffixes}. Load any other model "
            "first, with its framework or with load_keras."
        )
    raise ShimError(
        f"Can't wrap a {type(module).__module__}.{type(module).__name__}: it is not a model of "
        f"{', '.join(FRAMEWORK_NAMES)}, or of a backend in thinc_shims.registry.backends. "
        f"{_way_in(module)}".strip()
    )


def _way_in(obj: Any) -> str:
    """Say what to wrap in place of an object that no backend takes."""
    known = dict(_WAYS_IN)
    for framework in all_frameworks():
        known.update(framework.ways_in)
    for name in class_names(type(obj)):
        if name in known:
            return known[name]
    if isinstance(obj, Mapping):
        return (
            "These may be weights. Wrap their model and call load_state_dict, or for JAX use "
            "JaxWrapper(apply, params)."
        )
    if isinstance(obj, list | tuple):
        return "Wrap each model alone, and join the layers with Thinc's chain."
    if inspect.ismethod(obj):
        return "Pass the model itself, or for JAX use JaxWrapper(apply, params)."
    if callable(obj):
        return (
            "For a JAX function use JaxWrapper(apply, params). Put any other into a model of its "
            "framework."
        )
    return ""


def backend_among(module: Any, taker: str, *frameworks: str) -> type[Backend]:
    """Find the backend for a model that must be of one of these frameworks."""
    try:
        backend = backend_for(module)
    except ShimError:
        backend_named(frameworks[0])  # If it isn't installed, that is the better thing to say.
        raise
    if backend.name not in frameworks:
        raise ShimError(
            f"{taker} takes a {frameworks[0]} model, but {type(module).__name__} is "
            f"a {backend.name} model. Use wrap, which takes any."
        )
    return backend


def backend_named(name: str) -> type[Backend]:
    """Find the backend that rebuilds the saved models of a framework."""
    if name in FRAMEWORK_NAMES:
        return get_framework(name).runtime.backends()[0]
    if name in names(backends):
        return backends.get(name)
    raise LoadError(
        f"The model was saved from {name!r}, and no backend has that name. Import or install "
        "the package that registers it."
    )


def backend_in_place(module: Any) -> Backend:
    """Make the backend of a model, and leave the model on the device where it is."""
    backend = backend_for(module)
    return framework_of(backend).runtime.backend_in_place(backend, module)


def framework_of(backend: type[Backend]) -> Framework:
    """Return the descriptor of a backend's framework, which is a default for an outside one."""
    is_builtin = issubclass(backend, BuiltinBackend)
    return get_framework(backend.name) if is_builtin else default_framework(backend)


def internals_of(backend: Backend) -> Internals:
    """Return the private half of a backend, which is an `Adapter` for an outside one."""
    return backend if isinstance(backend, BuiltinBackend) else Adapter(backend)


def outside_frameworks() -> list[Framework]:
    """List the descriptors of the outside backends that are in use.

    One that is only installed is left alone, since loading it would import its framework.
    """
    found = list(registered(backends).values())
    for entry in _entry_points():
        if sys.modules.get(entry.name) or sys.modules.get(entry.module.partition(".")[0]):
            found.append(entry.load())
    return [default_framework(backend) for backend in dict.fromkeys(found)]


@functools.cache
def _entry_points() -> metadata.EntryPoints:
    return metadata.entry_points(group=backends.entry_point_namespace)
