"""Inputs of several shapes, made from one example, on which to trace and to check an export."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy

from ..arrays import is_float
from ..errors import ShimError
from .signatures import nesting
from .signatures.description import Signature
from .signatures.specs import Dimension

Arrays = list[numpy.ndarray]

# Above this, a dimension is made smaller and not larger, because attention costs its square.
_LONG = 64


class Trial(NamedTuple):
    inputs: Arrays
    outputs: Arrays


def trials(signature: Signature, example: Arrays, live: Callable[[Arrays], Arrays]) -> list[Trial]:
    """First one to trace with, then the example, then each dimension at its least size."""
    random = numpy.random.default_rng(0)

    def attempt(sizes: Mapping[str, int]) -> Trial | None:
        inputs = varied(signature, signature._resize_inputs(example, sizes), random)
        try:
            outputs = live(inputs)
        except MemoryError:
            raise
        except Exception:
            return None  # What the live model refuses needn't be exported.
        # Nor need a size below a window's, for which some frameworks give no values, or NaN.
        pairs = zip(outputs, given.outputs, strict=True)
        return (
            Trial(inputs, outputs) if all(_is_sound(x) >= _is_sound(y) for x, y in pairs) else None
        )

    given = Trial(example, live(example))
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
    found = [traced, given]
    for dimension in signature.dimensions:
        # With the others at the example's sizes, so that no two dimensions always agree.
        smallest = (attempt({dimension.name: n}) for n in sorted({1, *dimension.sizes}))
        found.append(next(filter(None, smallest), None))
    if len(sizes) > 1:
        found += [attempt(sizes | {name: 1}) for name in list(sizes)[:1]]
    return [trial for trial in found if trial is not None]


def _is_sound(array: numpy.ndarray) -> bool:
    return bool(array.size) and not numpy.isnan(array).any()


def _other_sizes(dimension: Dimension) -> Iterator[int]:
    """Far from the example, which a stride could hide, and odd where that is even."""
    size = dimension.example
    larger, smaller = 2 * size + 1 + size % 2, size // 2 + (size // 2 + size + 1) % 2
    first = (smaller, larger) if size > _LONG else (larger, smaller)
    for each in (*first, larger + 1, 2 * size, size // 2, *reversed(dimension.sizes), size):
        if each > 1 and (each != size or len(dimension.sizes) > 1):
            yield each


def varied(signature: Signature, arrays: Arrays, random: numpy.random.Generator) -> Arrays:
    """Repeated rows, zeros and masks without padding would let a wrong graph pass."""
    has_sequences = bool(nesting.nodes(signature.input_structure, nesting.Sequences))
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
        result.append(numpy.array(array, spec.dtype))
    return result
