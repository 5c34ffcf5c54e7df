"""A PyLayer on NumPy or CuPy arrays, as a Thinc layer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
from thinc.model import Model
from thinc.types import ArgsKwargs
from thinc.util import is_xp_array

from thinc_shims import pytree
from thinc_shims.arrays import FLOAT32, for_thinc, is_float, module_of
from thinc_shims.errors import ShimError
from thinc_shims.pytree import TreeDef

from .node import Arguments, Autograd, Node, run_forward
from .ops import TensorSpec


class ArrayAutograd(Autograd):
    def is_tensor(self, obj: Any) -> bool:
        return is_xp_array(obj) or isinstance(obj, numpy.number | numpy.bool_)  # Like `X.sum()`.

    def is_argument(self, obj: Any) -> bool:
        return is_xp_array(obj)

    def is_float(self, tensor: Any) -> bool:
        return is_float(tensor.dtype) or tensor.dtype.kind == "c"

    def detach(self, tensor: Any) -> Any:
        return tensor.copy()

    def copy(self, tensor: Any) -> Any:
        return tensor.copy()

    def spec(self, tensor: Any) -> TensorSpec:
        return TensorSpec(tensor.shape, tensor.dtype, module_of(_as_array(tensor)))

    def zeros(self, spec: TensorSpec) -> Any:
        return spec.rest.zeros(spec.shape, spec.dtype)

    def conform(self, gradient: Any, spec: TensorSpec, name: str) -> Any:
        return for_thinc(_as_array(gradient), spec.rest)

    def attach(self, node: Any, inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        return outputs  # Outside a layer, nothing asks an array for its gradient.


ARRAYS = ArrayAutograd()


def forward(
    op: Any, options: dict[str, Any], model: Model, X: Any, is_train: bool
) -> tuple[Any, Callable]:
    given = _arguments(X)
    if repeated := options.keys() & given.kwargs.keys():
        raise ShimError(
            f"{op.__name__} got {min(repeated)!r} from both as_layer and its input. Drop one."
        )
    arguments = Arguments(op, given.args, {**given.kwargs, **options})
    node, result, inputs, outputs, kept = run_forward(op, ARRAYS, arguments)
    # X may give keywords in any order, so its gradients are found by name.
    names = [*arguments.positional[: len(given.args)], *given.kwargs]
    _, X_def = pytree.flatten(X, is_xp_array)
    _, Y_def = pytree.flatten(result, ARRAYS.is_tensor)

    def backprop(dY: Any) -> Any:
        d_inputs = node.backward(kept, _output_gradients(node, Y_def, dY))
        filled = [
            spec.rest.zeros(spec.shape, FLOAT32) if gradient is None else gradient
            for gradient, spec in zip(d_inputs, node.inputs, strict=True)
        ]
        by_name = node.arguments.unflatten(filled)
        ordered = pytree.leaves([by_name.get(name) for name in names], is_xp_array)
        return X_def.unflatten(ordered)

    arrays = [for_thinc(x, module_of(inputs[0])) for x in map(_as_array, outputs)]
    return Y_def.unflatten(arrays), backprop


def _arguments(X: Any) -> ArgsKwargs:
    if isinstance(X, ArgsKwargs):
        return X
    if isinstance(X, dict):
        return ArgsKwargs((), X)
    return ArgsKwargs(tuple(X) if isinstance(X, tuple | list) else (X,), {})


def _output_gradients(node: Node, Y_def: TreeDef, dY: Any) -> list:
    try:
        found = Y_def.match(dY)
    except ShimError as error:
        raise ShimError(f"{node.op.__name__}: {error}") from None
    gradients = []
    for (name, gradient), spec in zip(found, node.outputs, strict=True):
        is_array = ARRAYS.is_tensor(gradient)
        if gradient is not None and not (is_array and gradient.shape == spec.shape):
            what = f"has shape {gradient.shape}" if is_array else f"is a {type(gradient).__name__}"
            raise ShimError(
                f"{node.op.__name__}: {name} {what}, but the output has shape "
                f"{spec.shape}. Pass an array of that shape, or None."
            )
        gradients.append(gradient)
    return node.spread(node.select(gradients))


def _as_array(value: Any) -> Any:
    return numpy.asarray(value) if isinstance(value, numpy.generic) else value
