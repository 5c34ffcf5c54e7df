"""The options of a wrapper that its backend carries out."""

from collections.abc import Mapping
from typing import Any

from ..errors import ShimError
from .backend import Backend

_CHOICES = {"mixed_precision": (False, True, "bfloat16", "float16"), "jit_compile": (False, True)}
_ELSEWHERE = {
    "mixed_precision": (
        "Give the model its framework's own setting, such as Keras's dtype policy "
        '"mixed_bfloat16" or Flax\'s dtype. For float16, also pass a grad_scaler.'
    ),
    "jit_compile": "Compile the model in its own framework before wrapping it.",
}


def chosen(**options: Any) -> dict[str, Any]:
    for name, value in options.items():
        if value is not None and value not in _CHOICES[name]:
            raise ShimError(f"{name} must be one of {_CHOICES[name]}, not {value!r}.")
    return {name: value for name, value in options.items() if value}


def apply(backend: Backend, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if not hasattr(backend, name):
            raise ShimError(f"The {backend.name} backend has no {name} option. {_ELSEWHERE[name]}")
        setattr(backend, name, value)
