"""A PyLayer on NumPy or CuPy arrays, as a Thinc layer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
from thinc.model import Model
from thinc.types import ArgsKwargs
from thinc.util import is_xp_array

from ... import structures
from ...arrays import FLOAT32, for_thinc, is_float, module_of
from ...errors import ShimError
from . import call
from .framework import Framework, Template


class Arrays(Framework):
    def is_tensor(self, obj: Any) -> bool:
        return is_xp_array(obj) or isinstance(obj, numpy.number | numpy.bool_)  # As `X.sum()` is.

    def is_argument(self, obj: Any) -> bool:
        return is_xp_array(obj)

    def is_float(self, tensor: Any) -> bool:
        return is_float(tensor.dtype) or tensor.dtype.kind == "c"

    def detach(self, tensor: Any) -> Any:
        return tensor.copy()

    def copy(self, tensor: Any) -> Any:
        return tensor.copy()

    def template(self, tensor: Any) -> Template:
        return Template(tensor.shape, tensor.dtype, module_of(_as_array(tensor)))

    def zeros(self, template: Template) -> Any:
        return template.rest.zeros(template.shape, template.dtype)

    def conform(self, gradient: Any, template: Template, name: str) -> Any:
        return for_thinc(_as_array(gradient), template.rest)

    def attach(self, call: Any, inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        return outputs  # Outside a layer, nothing asks an array for its gradient.


ARRAYS = Arrays()


def forward(
    op: Any, options: dict[str, Any], model: Model, X: Any, is_train: bool
) -> tuple[Any, Callable]:
    given = _arguments(X)
    if repeated := options.keys() & given.kwargs.keys():
        raise ShimError(
            f"{op.__name__} got {min(repeated)!r} from both as_layer and its input. Drop one."
        )
    arguments = call.Arguments(op, given.args, {**given.kwargs, **options})
    record, result, inputs, outputs, kept = call.forward(op, ARRAYS, arguments)
    # X may give keywords in any order, so its gradients are found by name.
    names = [*arguments.positional[: len(given.args)], *given.kwargs]
    hollow_X = structures.hollow(X, is_xp_array)
    hollow_Y = structures.hollow(result, ARRAYS.is_tensor)

    def backprop(dY: Any) -> Any:
        d_inputs = record.backward(kept, _output_gradients(record, hollow_Y, dY))
        filled = [
            template.rest.zeros(template.shape, FLOAT32) if gradient is None else gradient
            for gradient, template in zip(d_inputs, record.inputs, strict=True)
        ]
        by_name = structures.replace(record.arguments, structures.is_gap, filled)
        ordered = structures.leaves([by_name.get(name) for name in names], is_xp_array)
        return structures.replace(hollow_X, structures.is_gap, ordered)

    arrays = [for_thinc(x, module_of(inputs[0])) for x in map(_as_array, outputs)]
    return structures.replace(result, ARRAYS.is_tensor, arrays), backprop


def _arguments(X: Any) -> ArgsKwargs:
    if isinstance(X, ArgsKwargs):
        return X
    if isinstance(X, dict):
        return ArgsKwargs((), X)
    return ArgsKwargs(tuple(X) if isinstance(X, tuple | list) else (X,), {})


def _output_gradients(record: call.Call, hollow_Y: Any, dY: Any) -> list:
    try:
        found = list(structures.match(hollow_Y, dY, structures.is_gap))
    except ShimError as error:
        raise ShimError(f"{record.op.__name__}: {error}") from None
    gradients = []
    for (name, _, gradient), template in zip(found, record.outputs, strict=True):
        is_array = ARRAYS.is_tensor(gradient)
        if gradient is not None and not (is_array and gradient.shape == template.shape):
            what = f"has shape {gradient.shape}" if is_array else f"is a {type(gradient).__name__}"
            raise ShimError(
                f"{record.op.__name__}: {name} {what}, but the output has shape "
                f"{template.shape}. Pass an array of that shape, or None."
            )
        gradients.append(gradient)
    return record.spread(record.select(gradients))


def _as_array(value: Any) -> Any:
    return numpy.asarray(value) if isinstance(value, numpy.generic) else value
