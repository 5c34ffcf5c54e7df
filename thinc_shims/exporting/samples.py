"""Sample inputs: the user's example, and others of several shapes on which to check an export."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from thinc.model import Model

from thinc_shims import pytree
from thinc_shims.arrays import is_float, on
from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through
from thinc_shims.signatures import nesting
from thinc_shims.signatures.describe import signature
from thinc_shims.signatures.example import Example, is_sequences
from thinc_shims.signatures.signature import Signature, resize_inputs
from thinc_shims.signatures.specs import Dimension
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


Arrays = list[numpy.ndarray]

# Above this, a dimension is made smaller and not larger, because attention costs its square.
_LONG = 64

# The least size is sought among these. Only there does an output such as `X[:, -9:]` show that its
# size varies.
_SHORT = range(1, 17)

# Sizes that most strides and blocks divide, and the most input values that a sample at them has.
_ROUND, _MAX_ROUND = (96, 48, 24), 2**19


class Sample(NamedTuple):
    inputs: Arrays
    outputs: Arrays


def sample_runs(
    signature: Signature, example: Arrays, live: Callable[[Arrays], Arrays]
) -> list[Sample]:
    """Run the live model on inputs of several shapes.

    The first sample is the one to trace with. The example follows, one with round lengths, and
    then each dimension at its least size.
    """
    random = numpy.random.default_rng(0)

    def attempt(sizes: Mapping[str, int]) -> Sample | None:
        inputs = varied(signature, resize_inputs(signature, example, sizes), random)
        try:
            outputs = live(inputs)
        except Exception as error:
            if passes_through(error):
                raise
            return None  # What the live model refuses needn't be exported.
        # The same holds below a window's size, where some frameworks give no values, or NaN.
        pairs = zip(outputs, given.outputs, strict=True)
        return (
            Sample(inputs, outputs) if all(is_sound(x) >= is_sound(y) for x, y in pairs) else None
        )

    given = Sample(example, live(example))
    sizes: dict[str, int] = {}
    traced = None if signature.dimensions else attempt({})
    for dimension in signature.dimensions:
        for size in _other_sizes(dimension):
            if size not in sizes.values() and (traced := attempt(sizes | {dimension.name: size})):
                sizes[dimension.name] = size
                break
        else:
            raise ShimError(
                f"The dimension {dimension.name!r} is dynamic, but the model runs at no other "
                f"size that was tried than {dimension.example}. Give it a fixed size."
            )
    found = [traced, given, next(filter(None, map(attempt, _round_sizes(signature))), None)]
    for dimension in signature.dimensions:
        # With the others at the example's sizes, so that no two dimensions always agree.
        smallest = (attempt({dimension.name: n}) for n in sorted({*_SHORT, *dimension.sizes}))
        found.append(next(filter(None, smallest), None))
    if len(sizes) > 1:
        found += [attempt(sizes | {name: 1}) for name in list(sizes)[:1]]
    return [trial for trial in found if trial is not None]


def _round_sizes(signature: Signature) -> Iterator[dict[str, int]]:
    """Yield round sizes for all dimensions but the batch."""
    shapes = [spec.shape for spec in signature.user_input_specs]
    names = {n for shape in shapes for n in shape[1:] if isinstance(n, str)}
    example = {each.name: each.example for each in signature.dimensions}
    for size in _ROUND if names else ():
        sizes = example | dict.fromkeys(names, size)
        count = sum(math.prod(int(sizes.get(str(n), n)) for n in shape) for shape in shapes)
        if count <= _MAX_ROUND:
            yield sizes


def is_sound(array: numpy.ndarray) -> bool:
    return bool(array.size) and (array.dtype == STRING or not numpy.isnan(array).any())


def _other_sizes(dimension: Dimension) -> Iterator[int]:
    """Yield sizes to try: far from the example, and odd where that is even.

    A stride could hide a small change.
    """
    size = dimension.example
    larger, smaller = 2 * size + 1 + size % 2, size // 2 + (size // 2 + size + 1) % 2
    first = (smaller, larger) if size > _LONG else (larger, smaller)
    for each in (*first, larger + 1, 2 * size, size // 2, *reversed(dimension.sizes), size):
        if each > 1 and (each != size or len(dimension.sizes) > 1):
            yield each


def varied(signature: Signature, arrays: Arrays, random: numpy.random.Generator) -> Arrays:
    """Vary the values of the inputs.

    Repeated rows, zeros and masks without padding would let a wrong graph pass.
    """
    has_sequences = bool(nesting.find_nodes(signature.input_structure, nesting.Sequences))
    result = []
    for spec, array in zip(signature.user_input_specs, arrays, strict=True):
        if "mask" in spec.name and array.ndim == 2 and not has_sequences and (array == 1).all():
            rows, steps = array.shape
            array = numpy.arange(steps) < steps - numpy.arange(rows)[:, None] % steps
        elif is_float(array.dtype) and "mask" not in spec.name:
            noise = random.uniform(0.5, 1, array.shape)
            if (array != array.round()).any():  # Whole numbers may be ids.
                array = array * noise
            elif not array.any():
                array = noise
        result.append(numpy.array(array, dtype_named(spec.dtype)))
    return result
