"""The values that flow along the edges of a graph while it is lowered.

- A NumPy array is a constant.
- A NumPy array of objects is a few numbers, each a constant or a scalar tensor. Shapes are kept
  so, which lets a static size stay static through the arithmetic that exporters do on them.
- A `Permuted` is a transposition that has been put off, in the hope that the next undoes it.
- A list is a sequence, and anything else is a tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy
import tensorflow as tf

from thinc_shims.exporting.exporter import Unsupported

_FEW = 8


@dataclass(frozen=True, eq=False)
class Permuted:
    """A tensor and a transposition of it that has been put off."""

    base: tf.Tensor
    perm: tuple[int, ...]

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape([self.base.shape[axis] for axis in self.perm])


def is_constant(value: Any) -> bool:
    return isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype != object


def is_partial(value: Any) -> bool:
    """Tell whether the value is a few numbers, not all of which are constants."""
    return isinstance(value, numpy.ndarray) and value.dtype == object


def is_few(value: Any) -> bool:
    """Tell whether the value could be a shape, or a part of one."""
    if isinstance(value, (list, Permuted)):
        return False
    shape = tuple(value.shape)
    return shape == () or (len(shape) == 1 and shape[0] is not None and 0 < shape[0] <= _FEW)


def elements(value: Any) -> list[Any]:
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return list(value.flat)
    return tf.unstack(value) if len(value.shape) else [value]


def partial(items: Sequence[Any], shape: Sequence[int]) -> numpy.ndarray:
    """Pack scalars into a constant if they all are constants, or else into an array of objects."""
    if all(map(is_constant, items)):
        return numpy.array(items, items[0].dtype if items else "int64").reshape(shape)
    array = numpy.empty(len(items), object)
    for i, item in enumerate(items):
        array[i] = item
    return array.reshape(shape)


def tensor(value: Any) -> tf.Tensor:
    if isinstance(value, Permuted):
        return tf.transpose(value.base, value.perm)
    if is_partial(value):
        return tf.stack([tensor(each) for each in value]) if value.ndim else tensor(value[()])
    return tf.convert_to_tensor(value)


def known(value: Any) -> Any:
    """Return a constant as Python numbers, and refuse any other value."""
    if not is_constant(value):
        raise Unsupported("an argument that is computed at run time, where it needs a constant")
    return value.tolist()


def sizes(value: Any) -> list[Any]:
    """List the elements of a shape, each as an int or a scalar of int64."""
    if not isinstance(value, numpy.ndarray):
        value = tensor(value)
        if not value.shape.is_fully_defined():
            raise Unsupported("a number of axes that is only known at run time")
    return [int(n) if is_constant(n) else tf.cast(n, tf.int64) for n in elements(value)]


def dims(value: Any) -> list[Any]:
    """Return the size of each axis, as an int or a scalar of int64."""
    if isinstance(value, Permuted):
        base = dims(value.base)
        return [base[axis] for axis in value.perm]
    shape = list(value.shape)
    if None not in shape:
        return shape
    dynamic = tf.unstack(tf.shape(value, tf.int64))
    return [dynamic[axis] if n is None else n for axis, n in enumerate(shape)]


def vector(items: Sequence[Any]) -> tf.Tensor:
    return tf.convert_to_tensor(list(items), tf.int64)


def reshaped(x: tf.Tensor, shape: Sequence[Any]) -> tf.Tensor:
    return tf.reshape(x, vector(shape))


def permuted(value: Any, perm: Sequence[int]) -> Any:
    """Transpose a value lazily."""
    if isinstance(value, Permuted):
        value, perm = value.base, [value.perm[axis] for axis in perm]
    return value if list(perm) == sorted(perm) else Permuted(tensor(value), tuple(perm))


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def unpermuted(value: Any) -> tuple[tf.Tensor, Sequence[int]]:
    """Return the tensor as it lies in memory, and where each of the value's axes is in it."""
    if isinstance(value, Permuted):
        return value.base, value.perm
    return tensor(value), range(len(value.shape))


def channels_last(value: Any) -> tf.Tensor:
    return tensor(permuted(value, [0, *range(2, len(value.shape)), 1]))


def channels_first(x: tf.Tensor) -> Any:
    last = len(x.shape) - 1
    return permuted(x, [0, last, *range(1, last)])


# The annotation of a rule's input says in which form the rule gets it.
Tensor = Annotated[Any, tensor]
Known = Annotated[Any, known]
Sizes = Annotated[Any, sizes]
Value = Annotated[Any, lambda value: value]
