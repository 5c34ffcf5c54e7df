"""Recipes: the registered name of a model and the arguments that it was made with."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any, TypeVar

from thinc.model import Model

from thinc_shims import values
from thinc_shims.errors import UNCHANGED, LoadError, ShimError
from thinc_shims.framework import all_frameworks
from thinc_shims.limits import check_nesting

from . import models
from .names import find_model

Maker = TypeVar("Maker", bound=Callable[..., Any])

# The recipe lies on the model as text, which frameworks neither track nor fail to hash or copy.
_ATTRIBUTE = "_thinc_shims_recipe"

MAX_MODELS = 10_000
_MAX_LEVELS = 256  # Of its JSON, in which a model that is an argument takes two.
_NESTED = f'"{values.TAG}": "recipe"'


class RecipeCodec:
    """The codec for those arguments of a framework's models that are not plain data.

    Every codec is asked about every model, so none may import its framework.
    """

    tags: tuple[str, ...] = ()
    """The tags of the values that `encode` makes."""

    def encode(self, value: Any) -> dict | None:
        """Turn a value into a tagged dict, or return None for one of another kind."""

    def decode(self, data: dict) -> Any:
        """Make a value again from what `encode` gave."""

    def own_arguments(self, model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """Keep those of a constructor's arguments that say what the model is."""
        return arguments

    def is_clone(self, model: Any, kwargs: dict[str, Any]) -> bool:
        """Tell whether the framework itself is making the model again, which must not fail."""
        return False


def _codecs() -> list[RecipeCodec]:
    return [each.recipe_codec for each in all_frameworks() if each.recipe_codec]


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
    """Return the model inside a wrapper, which is the only form that a plain JAX function has."""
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
        bound.apply_defaults()  # A later change to a default must not alter a saved model.
        for codec in _codecs():
            bound.arguments = codec.own_arguments(model, bound.arguments)
        return _as_text({"name": name, "module": maker.__module__, **_arguments(name, bound)})

    @functools.wraps(function)
    def factory(*args: Any, **kwargs: Any) -> Any:
        recipe = describe(args, kwargs)
        model = function(*args, **kwargs)
        if not hasattr(unwrapped(model), "__dict__"):
            raise ShimError(
                f"{name!r} returned a {type(model).__name__}. Return the model itself, or if that "
                "is a tuple, the layer that wrap makes of it."
            )
        vars(unwrapped(model))[_ATTRIBUTE] = recipe
        return model

    @functools.wraps(function)
    def initializer(self: Any, *args: Any, **kwargs: Any) -> None:
        # A subclass is another model, which this name would rebuild wrongly.
        try:
            recipe = describe(args, kwargs, self) if type(self) is maker else None
        except ShimError:
            if not any(codec.is_clone(self, kwargs) for codec in _codecs()):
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


def _as_text(recipe: dict[str, Any]) -> str:
    what = f"The recipe of {recipe['name']!r}"
    check_nesting(recipe, values.items_of, what, _MAX_LEVELS)
    text = json.dumps(recipe)
    # A model that is given one argument twice, level upon level, doubles its recipe each time.
    if text.count(_NESTED) > MAX_MODELS:
        raise ShimError(f"{what} holds over {MAX_MODELS:,} models. Register a factory of them all.")
    return text


def _arguments(name: str, bound: inspect.BoundArguments) -> dict[str, Any]:
    def encode(key: str, value: Any) -> Any:
        return values.encode(value, f"the argument {key!r} of {name!r}", _encode_other)

    names = list(bound.arguments)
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
            if any(_needs_position(bound, each) for each in names[names.index(key) + 1 :]):
                raise
    for key in names:  # After a parameter that is left out, an empty *args would go by name.
        is_variadic = bound.signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL
        if is_variadic and not bound.arguments[key]:
            del bound.arguments[key]
    kinds = {parameter.kind for parameter in bound.signature.parameters.values()}
    if inspect.Parameter.VAR_POSITIONAL in kinds or inspect.Parameter.POSITIONAL_ONLY in kinds:
        return {"args": list(bound.args), "kwargs": bound.kwargs}
    # They are stored by name, so that the recipe outlives a change in the order of the parameters.
    return {
        "args": [],
        "kwargs": dict(zip(bound.arguments, bound.args, strict=False)) | bound.kwargs,
    }


def _needs_position(bound: inspect.BoundArguments, key: str) -> bool:
    """Tell whether an argument was given that can't be passed by name."""
    parameter = bound.signature.parameters[key]
    if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
        return bool(bound.arguments[key])
    return parameter.kind is inspect.Parameter.POSITIONAL_ONLY


def _encode_other(value: Any) -> dict | None:
    if (recipe := recipe_of(value)) is not None:
        return {values.TAG: "recipe", **recipe}
    return next(filter(None, (codec.encode(value) for codec in _codecs())), None)


def _decode_other(data: dict) -> Any:
    for codec in _codecs():
        if data[values.TAG] in codec.tags:
            return codec.decode(data)
    return _rebuild(data)


def recipe_of(model: Any) -> dict[str, Any] | None:
    text = getattr(model, "__dict__", {}).get(_ATTRIBUTE)
    return None if text is None else json.loads(text)


def inherit_recipe(holder: Any, model: Any) -> None:
    """Give an object that stands for `model` its recipe, unless it has one of its own."""
    if _ATTRIBUTE in vars(model):
        vars(holder).setdefault(_ATTRIBUTE, vars(model)[_ATTRIBUTE])


def rebuild(recipe: dict[str, Any]) -> Any:
    """Make a model from its recipe."""
    if json.dumps(recipe).count(_NESTED) > MAX_MODELS:
        raise LoadError(f"The saved recipe holds over {MAX_MODELS:,} models. {UNCHANGED}")
    return _rebuild(recipe)


def _rebuild(recipe: dict[str, Any]) -> Any:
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
