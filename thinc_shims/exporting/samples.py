"""Sample inputs: the user's example, and others of several shapes on which to check an export."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy

from thinc_shims.arrays import is_float
from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through
from thinc_shims.signatures import nesting
from thinc_shims.signatures.signature import Signature, resize_inputs
from thinc_shims.signatures.specs import Dimension
from thinc_shims.strings import STRING, dtype_named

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
