"""Recipes: the registered name of a model and the arguments that it was made with."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any, TypeVar

from thinc.model import Model

from .. import values
from ..errors import LoadError, ShimError
from . import jax_values, models
from .names import find_model

Maker = TypeVar("Maker", bound=Callable[..., Any])

# The recipe lies on the model as text, which frameworks neither track nor fail to hash or copy.
_ATTRIBUTE = "_thinc_shims_recipe"


def register(name: str) -> Callable[[Maker], Maker]:
    """Register a model class or factory, so that its instances can be rebuilt from bytes.

    Its arguments must be plain data, or models that are themselves registered.
    """
    if not isinstance(name, str) or not name:
        raise ShimError(f'register needs a name, as in @register("encoder.v1"), but got {name!r}.')

    def decorate(maker: Maker) -> Maker:
        recorded = recording(name, maker)
        models.register(name, func=recorded)
        return recorded

    return decorate


def unwrapped(model: Any) -> Any:
    """The model inside a wrapper, which is the only form that a plain JAX function has."""
    is_wrapper = isinstance(model, Model) and len(model.shims) == 1 and not model.layers
    return getattr(model.shims[0], "module", model) if is_wrapper else model


def recording(name: str, maker: Any) -> Any:
    """Make a class or factory leave its recipe on each model that it makes."""
    is_class = isinstance(maker, type)
    function = maker.__init__ if is_class else maker
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    if is_class and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        parameters = parameters[1:]

    def describe(args: tuple, kwargs: dict, model: Any = None) -> str:
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
        bound.apply_defaults()  # So that a later change to one doesn't alter a saved model.
        bound.arguments = jax_values.own_arguments(model, bound.arguments)
        return json.dumps({"name": name, "module": maker.__module__, **_arguments(name, bound)})

    @functools.wraps(function)
    def factory(*args: Any, **kwargs: Any) -> Any:
        recipe = describe(args, kwargs)
        model = function(*args, **kwargs)
        if not hasattr(unwrapped(model), "__dict__"):
            raise ShimError(f"{name!r} returned a {type(model).__name__}. Return the model itself.")
        vars(unwrapped(model))[_ATTRIBUTE] = recipe
        return model

    @functools.wraps(function)
    def initializer(self: Any, *args: Any, **kwargs: Any) -> None:
        # A subclass is another model, which this name would rebuild wrongly.
        try:
            recipe = describe(args, kwargs, self) if type(self) is maker else None
        except ShimError:
            if not jax_values.is_clone(self, kwargs):
                raise
            recipe = None
        function(self, *args, **kwargs)
        if recipe is not None:
            vars(self)[_ATTRIBUTE] = recipe

    if not is_class:
        return factory
    # Keras reads the signature with getfullargspec, which doesn't follow __wrapped__.
    initializer.__signature__ = signature  # type: ignore[attr-defined]
    maker.__init__ = initializer
    return maker


def _arguments(name: str, bound: inspect.BoundArguments) -> dict[str, Any]:
    def encode(key: str, value: Any) -> Any:
        return values.encode(value, f"the argument {key!r} of {name!r}", _encode_other)

    for key, value in list(bound.arguments.items()):
        try:
            if bound.signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD:
                bound.arguments[key] = {each: encode(each, item) for each, item in value.items()}
            elif bound.signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL:
                bound.arguments[key] = [encode(key, item) for item in value]
            else:
                bound.arguments[key] = encode(key, value)
        except ShimError:
            if value is not bound.signature.parameters[key].default:
                raise
            del bound.arguments[key]
    kinds = {parameter.kind for parameter in bound.signature.parameters.values()}
    if inspect.Parameter.VAR_POSITIONAL in kinds or inspect.Parameter.POSITIONAL_ONLY in kinds:
        return {"args": list(bound.args), "kwargs": bound.kwargs}
    # By name, so that the recipe outlives a change in the order of the parameters.
    return {
        "args": [],
        "kwargs": dict(zip(bound.arguments, bound.args, strict=False)) | bound.kwargs,
    }


def _encode_other(value: Any) -> dict | None:
    recipe = recipe_of(value)
    return jax_values.encode(value) if recipe is None else {values.TAG: "recipe", **recipe}


def _decode_other(data: dict) -> Any:
    return jax_values.decode(data) if data[values.TAG] in jax_values.TAGS else rebuild(data)


def recipe_of(model: Any) -> dict[str, Any] | None:
    text = getattr(model, "__dict__", {}).get(_ATTRIBUTE)
    return None if text is None else json.loads(text)


def inherit_recipe(holder: Any, model: Any) -> None:
    """Give an object that stands for `model` its recipe, unless it has one of its own."""
    if _ATTRIBUTE in vars(model):
        vars(holder).setdefault(_ATTRIBUTE, vars(model)[_ATTRIBUTE])


def rebuild(recipe: dict[str, Any]) -> Any:
    name = recipe["name"]
    maker = find_model(name, recipe.get("module"))
    args = values.decode(recipe["args"], _decode_other)
    kwargs = {key: values.decode(value, _decode_other) for key, value in recipe["kwargs"].items()}
    try:
        return unwrapped(maker(*args, **kwargs))
    except Exception as error:
        raise LoadError(
            f"Can't rebuild {name!r} from its saved arguments {args} and {kwargs}: {error}. "
            "Register the version of the model that was saved under that name."
        ) from error
