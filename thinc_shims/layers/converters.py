"""The default `convert_inputs` and `convert_outputs`, for every framework."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy
from thinc.model import Model
from thinc.types import ArgsKwargs, Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import _moved, pytree
from thinc_shims.arrays import FLOAT32, for_thinc, is_float
from thinc_shims.backend.builtin import BuiltinBackend
from thinc_shims.backend.contract import Backend
from thinc_shims.backend.lookup import internals_of
from thinc_shims.backend.tensors import input_tensors, to_tensor
from thinc_shims.errors import ShimError
from thinc_shims.shims.shim import held_weights
from thinc_shims.strings import with_string_batches


def backend_of(model: Model) -> Backend:
    return model.shims[0].backend  # type: ignore[attr-defined]


def _may_borrow(model: Model, backend: Backend, converter: Callable) -> bool:
    """Tell whether tensors may share the caller's memory, since the pass makes its own copies.

    A converter of the user's that calls ours may change what it gets, so that needs copies too.
    """
    copies = isinstance(backend, BuiltinBackend) and backend.copies_inputs
    return copies and model.attrs.get(converter.__name__) is converter


def to_arrays(model: Model, obj: Any) -> Any:
    """Replace each tensor in `obj` with a copy that Thinc's layers can take."""
    weights, xp = held_weights(model.shims[0]), model.ops.xp  # type: ignore[arg-type]
    backend = weights.backend

    def convert(leaf: Any) -> Any:
        return for_thinc(backend.to_array(leaf), xp) if backend.is_tensor(leaf) else leaf

    arrays = pytree.map_leaves(convert, obj)
    if weights.needs_fence:
        backend.fence()
    return arrays


def to_gradients(model: Model, obj: Any) -> Any:
    """Replace each array in the gradient of the outputs with a tensor."""
    backend = backend_of(model)
    borrow = _may_borrow(model, backend, convert_outputs)
    if type(obj) is numpy.ndarray and obj.dtype is FLOAT32:
        return to_tensor(backend, obj, FLOAT32, borrow)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float | numpy.number):  # Arithmetic on a 0-d output gives these.
            leaf = numpy.asarray(leaf)
        if not is_xp_array(leaf):
            return leaf
        if leaf.dtype.kind not in "biuc" and not is_float(leaf.dtype):
            raise ShimError(f"dY has dtype {leaf.dtype}. Pass an array of floats.")
        return to_tensor(backend, leaf, None if leaf.dtype.kind == "c" else FLOAT32, borrow)

    return pytree.map_leaves(convert, obj)


def convert_inputs(model: Model, X: Any, is_train: bool) -> tuple[ArgsKwargs, Callable]:
    """Turn `X` into the model's arguments, and return them with the way back to `dX`.

    A tuple or list is the positional arguments, and a mapping the keyword arguments.
    """
    if isinstance(X, (Ragged, Padded)):
        raise ShimError(
            f"X is a {type(X).__name__}, which a framework's model can't take. "
            "Use wrap_sequences or with_array, or pass a convert_inputs."
        )
    backend = backend_of(model)
    if type(X) is not numpy.ndarray:
        X = with_string_batches(X, internals_of(backend).string_inputs())
    tensors = input_tensors(backend, X, is_train, _may_borrow(model, backend, convert_inputs))
    if type(X) is numpy.ndarray or is_xp_array(X):
        return ArgsKwargs((tensors,), {}), lambda dX: to_arrays(model, dX.args[0])
    if isinstance(tensors, ArgsKwargs):
        return tensors, lambda dX: to_arrays(model, dX)
    if isinstance(tensors, Mapping):
        return ArgsKwargs((), dict(tensors)), lambda dX: to_arrays(model, dX.kwargs)
    if isinstance(tensors, tuple | list):
        kind: Any = type(X)._make if hasattr(X, "_fields") else tuple
        return ArgsKwargs(tuple(tensors), {}), lambda dX: kind(to_arrays(model, dX.args))
    return ArgsKwargs((tensors,), {}), lambda dX: to_arrays(model, dX.args[0])


def convert_outputs(model: Model, outputs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Turn the model's outputs into arrays, and return them with the way back for `dY`."""
    if backend_of(model).outputs_with_inputs:
        _, outputs = outputs
    return to_arrays(model, outputs), lambda dY: to_gradients(model, dY)


if not TYPE_CHECKING:  # The pickles of earlier releases name things that have left.
    __getattr__ = functools.partial(_moved.find, __name__)
