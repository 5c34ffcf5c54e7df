"""Checking that a graph with open axes computes what the model does.

While such a graph is traced, `x.shape[1]` is None. Most code that uses it then fails, but a slice
such as `table[: x.shape[1]]` doesn't: it becomes `table[:None]`, and the graph is wrong.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import tensorflow as tf

from thinc_shims import pytree
from thinc_shims.arrays import on
from thinc_shims.framework import passes_through

from .graphs import InferenceGraph, ModelFunction, is_tensor
from .tensors import to_array


def has_open_length(specs: Sequence[tf.TensorSpec]) -> bool:
    """Tell whether any axis but the batch's is open."""
    return any(None in spec.shape.as_list()[1:] for spec in specs)


def check_open_axes(
    call: ModelFunction, graph: InferenceGraph, inputs: Sequence[tf.Tensor]
) -> None:
    """Raise `ValueError` if the graph and the model disagree on these inputs or shorter ones."""
    for probe in _probes(graph.specs, inputs):
        try:
            expected = call(probe)[0]
        except Exception as error:
            if passes_through(error):
                raise
            continue  # The model doesn't take this shape.
        if not _agree(graph(probe), expected) and _agree(call(probe)[0], expected):
            raise ValueError("it reads a static shape. Use ops.shape(x) in place of x.shape.")


def _probes(specs: Sequence[tf.TensorSpec], inputs: Sequence[tf.Tensor]) -> Iterator[list[Any]]:
    """Yield the inputs, and then the inputs with their open lengths cut by one and to one."""
    yield list(inputs)
    for cut in (lambda size: max(size - 1, 1), lambda _: 1):
        yield [
            tensor[
                tuple(
                    slice(cut(size) if axis and spec.shape[axis] is None else None)
                    for axis, size in enumerate(tensor.shape)
                )
            ]
            for spec, tensor in zip(specs, inputs, strict=True)
        ]


def _agree(first: Any, second: Any) -> bool:
    ours, theirs = (pytree.leaves(outputs, is_tensor) for outputs in (first, second))
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(first: tf.Tensor, second: tf.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if not first.dtype.is_floating:
        return True  # Rounding may change an argmax.
    found, expected = (on(numpy, to_array(each)).astype("float64") for each in (first, second))
    # A graph fuses and reorders operations, and so rounds differently.
    tolerance = (1e-3 if first.dtype.size >= 4 else 5e-2) * abs(expected).max(initial=1e-6)
    return bool(numpy.isclose(found, expected, 0, tolerance, equal_nan=True).all())
