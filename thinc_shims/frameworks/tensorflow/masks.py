"""Handing the mask of a padded batch to a `tf.Module` or a loaded function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from thinc.types import ArgsKwargs

from thinc_shims.backend.masks import DeclaredInput, fitted_rank, mask_position, masked_inputs
from thinc_shims.errors import ShimError

from .saved_function import SavedFunction


def for_method(method: Callable[..., Any], inputs: ArgsKwargs) -> ArgsKwargs:
    """Arrange `(padded, mask)` for a module's `__call__`, which may be a `tf.function`."""
    padded, mask = inputs.args
    parameters = inspect.signature(method).parameters
    specs = list(getattr(method, "input_signature", None) or ())
    if len(specs) == 2 and isinstance(specs[1], tf.TensorSpec):
        mask = _fitted(mask, _declared("", specs[1]))
    return masked_inputs(parameters.values(), padded, mask)


def for_saved(function: SavedFunction, inputs: ArgsKwargs) -> ArgsKwargs:
    """Arrange `(padded, mask)` for the trace that takes two tensors, or else one."""
    padded, mask = inputs.args
    by_count = {len(_inputs_of(each)): each for each in reversed(function.traced_for)}
    if (arguments := by_count.get(2) or by_count.get(1)) is None:
        names = [each.name for each in _inputs_of(function.inputs)]
        raise ShimError(
            f"The function takes {names}, but gets only a padded batch and its mask. Wrap a "
            "tf.Module that takes (padded, mask) and calls it."
        )
    given = [padded]
    if len(declared := _inputs_of(arguments)) == 2:
        position = mask_position(declared)
        given.insert(position, _fitted(mask, declared[position]))
    tensors = iter(given)

    def filled(leaf: Any) -> Any:
        return next(tensors) if isinstance(leaf, tf.TensorSpec) else leaf

    kwargs = {name: tf.nest.map_structure(filled, x) for name, x in arguments.items()}
    if function.is_signature:
        return ArgsKwargs((), kwargs)
    # The names that TensorFlow makes up for `*args` can't be used as keywords.
    return ArgsKwargs(tuple([kwargs.pop(x) for x in function.leading if x in kwargs]), kwargs)


def _inputs_of(arguments: Mapping[str, Any]) -> list[DeclaredInput]:
    """List the tensors that a trace takes, each under its key or its argument's name."""
    found = []
    for name, value in arguments.items():
        # This is the order of `tf.nest`.
        items = sorted(value.items()) if isinstance(value, Mapping) else [(name, value)]
        for key, item in items:
            specs = [x for x in tf.nest.flatten(item) if isinstance(x, tf.TensorSpec)]
            found += [_declared(str(key) if x is item else x.name or "", x) for x in specs]
    return found


def _declared(name: str, spec: tf.TensorSpec) -> DeclaredInput:
    return DeclaredInput(name, spec.dtype, spec.shape.as_list() if spec.shape.rank else ())


def _fitted(mask: tf.Tensor, declared: DeclaredInput) -> tf.Tensor:
    return tf.cast(fitted_rank(mask, declared), declared.dtype)
