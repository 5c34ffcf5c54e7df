"""The shapes of a hosted model's outputs, which a host that traces needs before it runs."""

import numbers
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy

from thinc_shims import pytree
from thinc_shims.arrays import FLOAT32, Array, is_float, numpy_dtype
from thinc_shims.errors import ShimError
from thinc_shims.pytree import TreeDef


class ArraySpec(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: numpy.dtype


# A `Run` takes the model's flat inputs, and gives its flat outputs with their structure.
Run = Callable[[list[Array]], tuple[list[Array], TreeDef]]


class OutputSpecs(NamedTuple):
    treedef: TreeDef
    specs: list[ArraySpec]

    def conform(self, arrays: list[Array], treedef: TreeDef, name: str) -> list[Array]:
        """Check the outputs of the model `name` against these specs, and cast them."""
        if len(arrays) != len(self.specs) or not all(map(_fits, arrays, self.specs)):
            raise ShimError(
                f"{name!r} returned {describe_arrays(arrays)}, but the host's graph was built for "
                f"{describe_arrays(self.specs)}. Declare the shapes with output_shape."
            )
        if (found := treedef.paths("Y")) != (wanted := self.treedef.paths("Y")):
            raise ShimError(
                f"{name!r} returned {found}, but the host's graph was built for {wanted}. "
                "Give output_shape that structure and order."
            )
        pairs = zip(arrays, self.specs, strict=True)
        return [array.astype(spec.dtype, copy=False) for array, spec in pairs]


class OutputShapes:
    """The shapes of a guest's outputs, as they were declared or else found by trial."""

    def __init__(self, declared: Any) -> None:
        self.declared = declared
        if declared is not None and not callable(declared):
            _parse(declared, [])

    def of(self, inputs: Sequence[ArraySpec], run: Run) -> OutputSpecs:
        """Return the specs of the outputs for these inputs.

        A size is None where it follows a size of the inputs that is None.
        """
        if self.declared is not None:
            shapes = [spec.shape for spec in inputs]
            given = self.declared(*shapes) if callable(self.declared) else self.declared
            specs: list[ArraySpec] = []
            treedef = TreeDef(_parse(given, specs))
            rows = shapes[0][0] if shapes and shapes[0] else None
            for index, (shape, dtype) in enumerate(specs):
                if shape[:1] == (None,):
                    specs[index] = ArraySpec((rows, *shape[1:]), dtype)
            return OutputSpecs(treedef, specs)
        # A new thread is outside every framework's trace, so a wrapped model really runs there.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_infer, inputs, run).result()


def _infer(inputs: Sequence[ArraySpec], run: Run) -> OutputSpecs:
    is_open = any(None in spec.shape for spec in inputs)
    # Each pair is rows and a length. The lengths suit a few strided layers, and are far apart.
    trials = [run(_ones(inputs, *sizes)) for sizes in [(2, 32), (3, 67)][: 1 + is_open]]
    (first, treedef), (last, _) = trials[0], trials[-1]
    specs = []
    for one, other in zip(first, last, strict=False):
        shape = tuple([a if a == b else None for a, b in zip(one.shape, other.shape, strict=False)])
        specs.append(ArraySpec(shape, FLOAT32 if is_float(one.dtype) else one.dtype))
    return OutputSpecs(treedef, specs)


def _ones(inputs: Sequence[ArraySpec], rows: int, length: int) -> list[Array]:
    # Zeros won't do, because a mask or a length of zero can leave a model nothing to work on.
    return [
        numpy.ones(
            [(length if i else rows) if n is None else n for i, n in enumerate(shape)], dtype
        )
        for shape, dtype in inputs
    ]


def _parse(declared: Any, specs: list[ArraySpec]) -> Any:
    """Return the structure of `declared`, and add its shapes to `specs`."""
    if hasattr(declared, "shape") and hasattr(declared, "dtype"):
        dtype = getattr(declared.dtype, "as_numpy_dtype", declared.dtype)
        specs.append(ArraySpec(tuple(declared.shape), numpy_dtype(dtype)))
    elif isinstance(declared, tuple | list) and all(map(_is_size, declared)):
        specs.append(ArraySpec(tuple(declared), FLOAT32))
    elif isinstance(declared, tuple | list):
        return type(declared)([_parse(each, specs) for each in declared])
    elif isinstance(declared, dict):
        return {key: _parse(each, specs) for key, each in declared.items()}
    else:
        raise ShimError(
            f"output_shape holds {declared!r}. Pass a shape such as (None, 10), a tuple, list or "
            "dict of shapes, or a function from the inputs' shapes to those."
        )
    return pytree.Placeholder


def _is_size(size: Any) -> bool:
    return size is None or (isinstance(size, numbers.Integral) and int(size) >= 0)


def _fits(array: Array, spec: ArraySpec) -> bool:
    return (
        array.ndim == len(spec.shape)
        and all(size in (None, n) for size, n in zip(spec.shape, array.shape, strict=True))
        and is_float(array.dtype) == is_float(spec.dtype)
    )


def describe_arrays(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{each.dtype} {tuple(each.shape)}" for each in arrays) or "no arrays"
