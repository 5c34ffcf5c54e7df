"""Making an example input of a signature, or of a framework's specs of shapes and types."""

from collections.abc import Sequence
from typing import Any

import numpy
from thinc.model import Model

from thinc_shims import pytree
from thinc_shims.arrays import is_float, on
from thinc_shims.errors import ShimError
from thinc_shims.signatures import nesting
from thinc_shims.signatures.describe import signature
from thinc_shims.signatures.example import Example, is_sequences
from thinc_shims.signatures.signature import Signature
from thinc_shims.strings import STRING, dtype_named, filled

# Open axes get sizes that are long enough for convolutions, and within most tables of positions.
_ROWS, _STEPS = 2, 16


def resolved(model: Model, given: Any) -> tuple[Any, Signature | None]:
    """Return an example input, and any signature that `given` implies.

    `given` is an example, a signature, or specs that have a shape and a dtype.
    """
    if isinstance(given, Signature):
        sizes = {dimension.name: dimension.example for dimension in given.dimensions}
        arrays = [
            _array(model, [sizes.get(str(n), n) for n in spec.shape], spec.dtype, spec.name)
            for spec in given.user_input_specs
        ]
        return nesting.unflatten(given.input_structure, arrays), given
    specs = pytree.leaves(given, _is_spec)
    if not specs:
        return given, None
    if isinstance(given, list) and len(given) == 1:  # Keras lists the arguments, even one.
        (given,) = given
    arrays = [_of_spec(model, spec) for spec in specs]
    X = pytree.replace(given, _is_spec, arrays)
    if len(specs) == 2 and arrays[1].dtype == bool and is_sequences(model, X):
        X = list(arrays[0])
    names = Example(model, X, False).names()
    if len(names) != len(specs):
        raise ShimError("The input signature mixes specs and arrays. Use only one of the two.")
    fixed = [{axis: n for axis, n in enumerate(spec.shape) if n is not None} for spec in specs]
    found = signature(model, X, dims=dict(zip(names, fixed, strict=True)))
    for spec, own in zip(specs, found.user_input_specs, strict=True):
        if [isinstance(n, str) for n in own.shape] != [n is None for n in spec.shape]:
            raise ShimError(
                f"The input signature has the shape {tuple(spec.shape)}, but the model takes "
                f"{own.shape}. Give each axis that can't vary its size."
            )
    pairs = zip(names, specs, strict=True)
    return X, found.rename({name: x.name for name, x in pairs if getattr(x, "name", None)})


def _is_spec(obj: Any) -> bool:
    """Recognize a `tf.TensorSpec` or a `keras.InputSpec`."""
    return type(obj).__name__.endswith("Spec") and hasattr(obj, "shape") and hasattr(obj, "dtype")


def _of_spec(model: Model, spec: Any) -> Any:
    if spec.shape is None or getattr(spec.shape, "rank", 0) is None:
        raise ShimError(f"{spec} has no shape. Give it one, with None for each axis that varies.")
    shape = [n if n is not None else _STEPS if i else _ROWS for i, n in enumerate(spec.shape)]
    dtype = getattr(spec.dtype, "name", spec.dtype) or "float32"
    return _array(model, shape, dtype, getattr(spec, "name", None) or "")


def _array(model: Model, shape: Sequence[Any], dtype: str, name: str) -> Any:
    if dtype_named(dtype) == STRING:
        return filled(shape, 1, STRING)
    random = numpy.random.default_rng(0)
    if dtype == "bool" or "mask" in name:
        array: Any = numpy.ones(shape)
    elif is_float(numpy.dtype(dtype)):
        array = random.uniform(size=shape)
    else:
        array = random.integers(2, size=shape)  # Every table has these ids.
    return on(model.ops.xp, numpy.asarray(array, dtype))
