"""Finding the framework of a call, without importing any that it doesn't use."""

import inspect
from typing import Any

from ... import structures
from ...errors import ShimError
from . import call
from .framework import Framework
from .layer import ARRAYS

# By the package and the name of a base class.
_HOMES = {
    ("torch", "Tensor"): "torch",
    ("tensorflow", "Tensor"): "tensorflow",
    ("tensorflow", "Variable"): "tensorflow",
    ("tensorflow", "CompositeTensor"): "tensorflow",
    ("jax", "Array"): "jax",
    ("jaxlib", "ArrayImpl"): "jax",
    ("jax", "Tracer"): "jax",
    ("paddle", "Tensor"): "paddle",
    ("paddle", "Value"): "paddle",
    ("keras", "Variable"): "keras",
    ("keras", "KerasTensor"): "keras",
    ("flax", "Variable"): "flax",
}


def apply(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    arguments = call.Arguments(op, args, kwargs)
    found: dict[str, str] = {}
    for name, value in list(arguments.values.items()):
        if structures.leaves(value, _is_wrapper):
            arguments.values[name] = value = structures.map_leaves(
                lambda leaf: _unwrap(op, leaf) if _is_wrapper(leaf) else leaf, value
            )
        for path, leaf in structures.named_leaves(value, name):
            home = _home(leaf)
            if home is not None and home not in found:
                found[home] = path
    if len(found) > 1:
        listed = ", ".join([f"{path} is from {home}" for home, path in found.items()])
        raise ShimError(
            f"{op.__name__}.apply got tensors of several frameworks: {listed}. "
            "Convert them to one framework."
        )
    framework = _load(next(iter(found))) if found else ARRAYS
    record, result, inputs, outputs, kept = call.forward(op, framework, arguments)
    attached = framework.attach(record, inputs, outputs, kept)
    return structures.replace(result, framework.is_tensor, attached)


def _home(leaf: Any) -> str | None:
    if leaf is None or isinstance(leaf, (int, float, str)):
        return None
    for kind in inspect.getmro(type(leaf)):
        home = _HOMES.get((kind.__module__.partition(".")[0], kind.__name__))
        if home is not None:
            return home
    return None


def _is_wrapper(leaf: Any) -> bool:
    return _home(leaf) in ("keras", "flax")


def _unwrap(op: Any, leaf: Any) -> Any:
    if _home(leaf) == "flax":
        return leaf[...]
    if type(leaf).__name__ == "KerasTensor":
        raise ShimError(
            f"{op.__name__}.apply got a symbolic Keras tensor. Call it in the `call` method of "
            f"a layer, or use keras.layers.Lambda({op.__name__}.apply)."
        )
    return leaf.value


def _load(home: str) -> Framework:
    # torch.compile can follow an import statement, but not importlib.
    if home == "torch":
        from .pytorch import TORCH

        return TORCH
    if home == "tensorflow":
        from .tensorflow import TENSORFLOW

        return TENSORFLOW
    if home == "jax":
        from .jax import JAX

        return JAX
    from .paddle import EAGER, STATIC, is_static

    return STATIC if is_static() else EAGER
