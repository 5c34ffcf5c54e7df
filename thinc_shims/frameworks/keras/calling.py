"""Fitting Thinc's positional and keyword inputs to the way that Keras calls a model."""

import inspect
from typing import Any

import keras
from thinc.types import ArgsKwargs

from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.masks import POSITIONAL, DeclaredInput, mask_position

from . import _compat


def is_graph(model: keras.Layer) -> bool:
    """Tell whether it is a Sequential or functional model."""
    return isinstance(model, keras.Sequential | keras.Function)


def arguments(model: keras.Layer, inputs: ArgsKwargs, mode: Mode) -> tuple[tuple, dict[str, Any]]:
    """Return the arguments and keywords with which to call the model.

    By Keras's convention one argument holds all inputs, so they are gathered unless `call` has
    a parameter for each.
    """
    args, kwargs = tuple(inputs.args), dict(inputs.kwargs)
    if mode.masked:
        args = (with_mask_input(model, *args),) if len(declared(model)) == 2 else args[:1]
    if len(args) == 1:
        return args, kwargs
    parameters = _compat.call_parameters(model)
    kinds = {parameter.kind for parameter in parameters.values()}
    names = [name for name, parameter in parameters.items() if parameter.kind in POSITIONAL]
    if args:
        # A second input must not end up as `training`.
        room = names.index("training") if "training" in names else len(names)
        fits = len(args) <= room or inspect.Parameter.VAR_POSITIONAL in kinds
        return (args, kwargs) if fits and not is_graph(model) else ((list(args),), kwargs)
    if is_graph(model) and set(kwargs) <= set(_input_names(model)):
        return (kwargs,), {}
    return ((), kwargs) if not names or names[0] in kwargs else ((kwargs,), {})


def with_mask_input(model: keras.Layer, padded: Any, mask: Any) -> Any:
    """Nest a padded batch and its mask as a functional model with two inputs takes them."""
    structure = input_structure(model)
    # This is the order of `keras.tree`.
    names = sorted(structure) if isinstance(structure, dict) else _input_names(model)
    pairs = zip(names, declared(model), strict=False)
    slots = [DeclaredInput(name, x.dtype, x.shape) for name, x in pairs]
    is_first = len(slots) == 2 and mask_position(slots) == 0
    return keras.tree.pack_sequence_as(structure, [mask, padded] if is_first else [padded, mask])


def input_structure(model: keras.Layer) -> Any:
    """Return a functional model's inputs, nested as it takes them, or None for another model."""
    return model.input if isinstance(model, keras.Function) else None


def _input_names(model: keras.Layer) -> list[str]:
    structure = input_structure(model)
    return list(structure) if isinstance(structure, dict) else [x.name for x in declared(model)]


def declared(model: keras.Layer) -> list[keras.KerasTensor]:
    """List the `Input`s of a functional model, or of a Sequential that has built its graph."""
    return getattr(model, "inputs", []) if is_graph(model) else []


def declared_for(
    model: keras.Layer, inputs: ArgsKwargs, mode: Mode
) -> list[tuple[Any, keras.KerasTensor]]:
    """Pair each given tensor of a Sequential or functional model with the `Input` that it feeds."""
    slots = declared(model)
    if not slots:
        return []
    args, kwargs = arguments(model, inputs, mode)
    given = args[0] if args else kwargs["inputs"]
    if isinstance(given, dict) and not isinstance(input_structure(model), dict):
        return [(given[slot.name], slot) for slot in slots if slot.name in given]
    tensors = keras.tree.flatten(given)
    return list(zip(tensors, slots, strict=True)) if len(tensors) == len(slots) else []
