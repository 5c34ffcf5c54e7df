"""The options of a wrapper that its backend carries out."""

from collections.abc import Mapping
from typing import Any

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.lookup import internals_of
from thinc_shims.errors import ShimError

# The first choice is the default.
_CHOICES = {
    "mixed_precision": (False, True, "bfloat16", "float16"),
    "jit_compile": (False, True),
    "vmap": (True, False),
}
_ELSEWHERE = {
    "mixed_precision": (
        "Give the model its framework's own setting, such as Keras's dtype policy "
        '"mixed_bfloat16" or Flax\'s dtype. For float16, also pass a grad_scaler.'
    ),
    "jit_compile": "Compile the model in its own framework before wrapping it.",
    "vmap": "Only an Equinox module is mapped over the batch. Remove the option.",
}


def checked_options(**options: Any) -> dict[str, Any]:
    """Check the values of the options, and return those that are not at their default."""
    for name, value in options.items():
        if value is not None and value not in _CHOICES[name]:
            raise ShimError(f"{name} must be one of {_CHOICES[name]}, not {value!r}.")
    return {name: x for name, x in options.items() if x not in (None, _CHOICES[name][0])}


def apply_options(backend: Backend, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if not internals_of(backend).has_option(name):
            raise ShimError(f"The {backend.name} backend has no {name} option. {_ELSEWHERE[name]}")
        setattr(backend, name, value)
