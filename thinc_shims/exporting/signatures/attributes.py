"""The arrays that a model keeps as plain attributes, and not as variables."""

from collections.abc import Mapping
from typing import Any

import numpy

from ...arrays import is_float
from ...shims.backend import Backend

# Where torch, Paddle and Keras keep sublayers, and what a path has for that.
_SUBLAYERS = {"_modules": "", "_sub_layers": "", "_layers": "layers."}
_BOOKKEEPING = (
    *_SUBLAYERS,
    *("_self_", "_parameters", "_buffers", "_flat_weight", "_all_weights", "_losses"),
    *("_functional", "_operations", "eg_"),
)


def attributes(backend: Backend, root: Any = None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    visited = {id(handle): handle for _, handle, _ in backend.variables()}

    def visit(path: str, obj: Any) -> None:
        if id(obj) in visited:
            return
        visited[id(obj)] = obj
        if backend.is_tensor(obj) or isinstance(obj, numpy.ndarray):
            if _is_numeric(obj):
                found[path.removesuffix(".")] = obj
        elif isinstance(obj, Mapping | list | tuple):
            for key, item in obj.items() if isinstance(obj, Mapping) else enumerate(obj):
                visit(path if key == "_orig_mod" else f"{path}{key}.", item)
        elif _is_layer(obj):
            fields = vars(obj)
            for key in [key for key in fields if not key.startswith(_BOOKKEEPING)]:
                visit(f"{path}{key}.", fields[key])
            for key in filter(fields.__contains__, _SUBLAYERS):
                inner = fields[key]
                if isinstance(inner, list):  # Counted as in the paths of Keras's variables.
                    inner = [layer for layer in inner if type(layer).__name__ != "InputLayer"]
                visit(path + _SUBLAYERS[key], inner)

    visit("", backend.module if root is None else root)
    return found


def _is_layer(obj: Any) -> bool:
    """By name, which is one of these in every framework, so that none has to be imported."""
    return any(cls.__name__ in ("Module", "Layer") for cls in type(obj).__mro__)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, numpy.ndarray):
        return value.dtype.kind in "biuc" or is_float(value.dtype)
    return not any(word in str(value.dtype) for word in ("string", "resource", "variant"))
