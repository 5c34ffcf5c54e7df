"""The default `convert_inputs` and `convert_outputs`, for every framework."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy
from thinc.model import Model
from thinc.types import ArgsKwargs, Padded, Ragged
from thinc.util import is_xp_array

from .. import structures
from ..arrays import FLOAT32, for_thinc, is_float
from ..errors import ShimError
from ..shims.backend import Backend
from ..shims.tensors import input_tensors, tensor_of


def backend_of(model: Model) -> Backend:
    return model.shims[0].backend  # type: ignore[attr-defined]


def to_arrays(model: Model, obj: Any) -> Any:
    backend, xp = backend_of(model), model.ops.xp

    def convert(leaf: Any) -> Any:
        return for_thinc(backend.to_array(leaf), xp) if backend.is_tensor(leaf) else leaf

    arrays = structures.map_leaves(convert, obj)
    backend.fence()
    return arrays


def to_gradients(model: Model, obj: Any) -> Any:
    backend, lend = backend_of(model), model.attrs.get("convert_outputs") is convert_outputs
    if type(obj) is numpy.ndarray and obj.dtype is FLOAT32:
        return tensor_of(backend, obj, FLOAT32, lend)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float | numpy.number):  # What arithmetic on a 0-d output gives.
            leaf = numpy.asarray(leaf)
        if not is_xp_array(leaf):
            return leaf
        if leaf.dtype.kind not in "biuc" and not is_float(leaf.dtype):
            raise ShimError(f"dY has dtype {leaf.dtype}. Pass an array of floats.")
        return tensor_of(backend, leaf, None if leaf.dtype.kind == "c" else FLOAT32, lend)

    return structures.map_leaves(convert, obj)


def convert_inputs(model: Model, X: Any, is_train: bool) -> tuple[ArgsKwargs, Callable]:
    """A tuple or list is the positional arguments, a mapping the keyword arguments."""
    if isinstance(X, (Ragged, Padded)):
        raise ShimError(
            f"X is a {type(X).__name__}, which a framework's model can't take. "
            "Use wrap_sequences or with_array, or pass a convert_inputs."
        )
    # A converter of the user's that calls this one may change what it gets.
    lend = model.attrs.get("convert_inputs") is convert_inputs
    tensors = input_tensors(backend_of(model), X, is_train, lend)
    if is_xp_array(X):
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
    if backend_of(model).outputs_with_inputs:
        _, outputs = outputs
    return to_arrays(model, outputs), lambda dY: to_gradients(model, dY)


def convert_rnn_inputs(model: Model, Xp: Padded, is_train: bool) -> tuple[ArgsKwargs, Callable]:
    if not isinstance(Xp, Padded):
        raise ShimError(f"X is a {type(Xp).__name__}, not a Padded. Use with_padded around it.")
    if getattr(backend_of(model).module, "batch_first", False):
        raise ShimError("A Padded has time on its first axis. Use batch_first=False.")

    if (
        getattr(backend_of(model).module, "bidirectional", False)
        and len(set(Xp.lengths.tolist())) > 1
    ):
        warnings.warn(
            "PyTorchRNNWrapper runs the backward direction through the padding, as Thinc's does, "
            "so a result depends on the other items in its batch. wrap_sequences doesn't.",
            stacklevel=1,
        )

    def get_dX(d_inputs: ArgsKwargs) -> Padded:
        return _like(Xp, to_arrays(model, d_inputs.args[0]))

    return ArgsKwargs((input_tensors(backend_of(model), Xp.data, is_train), None), {}), get_dX


def convert_rnn_outputs(model: Model, X_Y: tuple, is_train: bool) -> tuple[Padded, Callable]:
    Xp, (Y, _) = X_Y
    return _like(Xp, to_arrays(model, Y)), lambda dYp: (to_gradients(model, dYp.data), None)


def _like(padded: Padded, data: Any) -> Padded:
    return Padded(data, padded.size_at_t, padded.lengths, padded.indices)
