"""The default `convert_inputs` and `convert_outputs`, for every framework."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy
from thinc.model import Model
from thinc.types import ArgsKwargs, Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import _moved, pytree
from thinc_shims.arrays import FLOAT32, Array, aligned_copy, for_thinc, is_float
from thinc_shims.backend.builtin import Internals
from thinc_shims.backend.contract import Backend
from thinc_shims.backend.tensors import input_tensor
from thinc_shims.errors import ShimError
from thinc_shims.pytree import FlatInputs
from thinc_shims.shims.shim import held_weights
from thinc_shims.shims.weights import Weights
from thinc_shims.strings import with_string_batches


def backend_of(model: Model) -> Backend:
    return model.shims[0].backend  # type: ignore[attr-defined]


def _weights_of(model: Model) -> Weights:
    return held_weights(model.shims[0])  # type: ignore[arg-type]


def to_arrays(model: Model, obj: Any) -> Any:
    """Replace each tensor in `obj` with a copy that Thinc's layers can take."""
    return arrays_of(_weights_of(model), model.ops.xp, obj)


def arrays_of(weights: Weights, xp: Any, obj: Any) -> Any:
    backend = weights.backend
    if not backend.is_tensor(obj):
        convert = functools.partial(arrays_of, weights, xp)
        return pytree.map_leaves(lambda x: convert(x) if backend.is_tensor(x) else x, obj)
    array = weights.internals.copy_out(obj) if xp is numpy else for_thinc(backend.to_array(obj), xp)
    if weights.needs_fence:
        weights.internals.hand_over()
    return array


def to_gradients(model: Model, obj: Any) -> Any:
    """Replace each array in the gradient of the outputs with a tensor."""
    return gradients_of(_weights_of(model), obj)


def gradients_of(weights: Weights, obj: Any) -> Any:
    if type(obj) is numpy.ndarray and obj.dtype is FLOAT32 and obj.flags.c_contiguous:
        return weights.internals.copy_in(obj)
    backend = weights.backend
    if not pytree.is_leaf_type(type(obj)):
        return pytree.map_leaves(functools.partial(gradients_of, weights), obj)
    if isinstance(obj, float | numpy.number):  # Arithmetic on a 0-d output gives these.
        obj = numpy.asarray(obj)
    elif not is_xp_array(obj):
        if not backend.is_tensor(obj):
            return obj
        obj = backend.to_array(obj)
    if obj.dtype.kind not in "biuc" and not is_float(obj.dtype):
        raise ShimError(f"dY has dtype {obj.dtype}. Pass an array of floats.")
    return backend.to_tensor(aligned_copy(obj, None if obj.dtype.kind == "c" else FLOAT32))


def convert_inputs(model: Model, X: Any, is_train: bool) -> tuple[ArgsKwargs, Callable]:
    """Turn `X` into the model's arguments, and return them with the way back to `dX`.

    A tuple or list is the positional arguments, and a mapping the keyword arguments.
    """
    inputs, in_form_of_X = inputs_of(_weights_of(model), X, is_train)
    return ArgsKwargs(inputs.args, inputs.kwargs), lambda dX: to_arrays(model, in_form_of_X(dX))


def inputs_of(weights: Weights, X: Any, is_train: bool) -> tuple[ArgsKwargs, Callable]:
    """Return the model's arguments, and a function that gives their gradients the form of `X`."""
    backend, internals = weights.backend, weights.internals
    if type(X) is numpy.ndarray:
        tensor = _tensor(backend, internals, X, "X", is_train)
        return FlatInputs((tensor,), {}, [tensor], ((X.shape, X.dtype),)), _first
    if isinstance(X, (Ragged, Padded)):
        raise ShimError(
            f"X is a {type(X).__name__}, which a framework's model can't take. "
            "Use wrap_sequences or with_array, or pass a convert_inputs."
        )
    X = with_string_batches(X, internals.string_inputs())
    leaves = list(pytree.named_leaves(X, "X"))
    arrays = [(name, leaf) for name, leaf in leaves if is_xp_array(leaf)]
    tensors = [_tensor(backend, internals, array, name, is_train) for name, array in arrays]
    args, kwargs, in_form_of_X = _arguments(pytree.replace(X, is_xp_array, tensors))
    if any(backend.is_tensor(leaf) and not is_xp_array(leaf) for _, leaf in leaves):
        return ArgsKwargs(args, kwargs), in_form_of_X  # Those are the caller's own.
    forms = tuple([(array.shape, array.dtype) for _, array in arrays])
    return FlatInputs(args, kwargs, tensors, forms), in_form_of_X


def _tensor(backend: Backend, internals: Internals, array: Array, name: str, is_train: bool) -> Any:
    is_plain = type(array) is numpy.ndarray and array.dtype is FLOAT32 and array.flags.c_contiguous
    if is_plain and backend.input_dtype(FLOAT32) is FLOAT32:
        tensor = internals.copy_in(array)
    else:
        tensor = input_tensor(backend, array, name)
    return backend.watch(tensor) if is_train else tensor


def _arguments(X: Any) -> tuple[tuple, dict[str, Any], Callable[[ArgsKwargs], Any]]:
    if isinstance(X, ArgsKwargs):
        return X.args, X.kwargs, lambda dX: dX
    if isinstance(X, Mapping):
        return (), dict(X), lambda dX: dX.kwargs
    if isinstance(X, tuple | list):
        kind: Any = getattr(X, "_make", tuple)  # A named tuple stays one.
        return tuple(X), {}, lambda dX: kind(dX.args)
    return (X,), {}, _first


def _first(dX: ArgsKwargs) -> Any:
    return dX.args[0]


def convert_outputs(model: Model, outputs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Turn the model's outputs into arrays, and return them with the way back for `dY`."""
    if backend_of(model).outputs_with_inputs:
        _, outputs = outputs
    return to_arrays(model, outputs), lambda dY: to_gradients(model, dY)


if not TYPE_CHECKING:  # The pickles of earlier releases name things that have left.
    __getattr__ = functools.partial(_moved.find, __name__)
