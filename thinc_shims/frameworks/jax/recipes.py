"""The arguments of JAX and Flax models that are not plain data.

Neither is imported here: whoever has such a value, or a model that takes one, has done that.
"""

import sys
from typing import Any

import numpy

from thinc_shims.errors import LoadError
from thinc_shims.registry.recipes import RecipeCodec
from thinc_shims.values import TAG

# These say where a Linen module lies in another. `clone` passes them anew for every call.
_PLACE = ("parent", "name")


class JaxCodec(RecipeCodec):
    tags = ("rngs", "key", "jax.nn")

    def encode(self, value: Any) -> dict | None:
        # Seeds are left out: they only choose first values, which the saved ones replace.
        if _is(value, "flax.nnx", "Rngs"):
            return {TAG: "rngs", "streams": sorted(value)}
        if _is(value, "jax", "Array") and str(value.dtype).startswith("key<") and not value.shape:
            return {TAG: "key"}
        names = [name for name, function in _activations().items() if function is value]
        return {TAG: "jax.nn", "name": min(names)} if names else None

    def decode(self, data: dict) -> Any:
        try:
            if data[TAG] == "rngs":
                return sys.modules["flax.nnx"].Rngs(**{name: _seed() for name in data["streams"]})
            if data[TAG] == "key":
                return sys.modules["jax"].random.key(_seed())
            return _activations()[data["name"]]
        except KeyError as error:
            raise LoadError(
                f"A saved argument needs {error}, which is not imported. Import JAX and Flax first."
            ) from error

    def own_arguments(self, model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return those of a constructor's arguments that say what the model is."""
        if not _is(model, "flax.linen", "Module"):
            return arguments
        return {key: _unfrozen(value) for key, value in arguments.items() if key not in _PLACE}

    def is_clone(self, model: Any, kwargs: dict[str, Any]) -> bool:
        """Tell whether Linen is making the module again from all its fields.

        It does so to run the module, so that must not fail.
        """
        return "parent" in kwargs and _is(model, "flax.linen", "Module")


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _unfrozen(value: Any) -> Any:
    """Turn frozen dicts back into plain ones.

    Linen freezes the dicts among its fields, and `clone` passes them on so.
    """
    if _is(value, "flax.core", "FrozenDict"):
        return {key: _unfrozen(item) for key, item in value.items()}
    return tuple(map(_unfrozen, value)) if type(value) is tuple else value


def _activations() -> dict[str, Any]:
    found = vars(sys.modules["jax.nn"]) if "jax.nn" in sys.modules else {}
    return {name: x for name, x in found.items() if callable(x) and not name.startswith("_")}


def _seed() -> int:
    return int(numpy.random.randint(2**31))


CODEC = JaxCodec()
