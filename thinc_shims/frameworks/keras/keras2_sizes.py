"""The sizes that a Keras 2 graph reads with `tf.shape`, and the functions that take them.

In Keras 3 a size is no tensor: under JAX it must stay a Python number. So arithmetic on sizes is
collected into an expression, which the operation that uses it works out when it runs.
"""

import dataclasses
import functools
import json
import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy
from keras import ops

from .keras2_layers import PACKAGE


@dataclasses.dataclass(frozen=True, eq=False)
class Size:
    """The size of a tensor's axis, or one of `ARITHMETIC` on two sizes or numbers."""

    function: str
    first: Any
    second: Any


def _extreme(of_numbers: Callable, of_tensors: Callable) -> Callable[[Any, Any], Any]:
    return lambda a, b: (of_numbers if type(a) is type(b) is int else of_tensors)(a, b)


ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_div": operator.floordiv,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "maximum": _extreme(max, ops.maximum),
    "minimum": _extreme(min, ops.minimum),
}


def shape_of(input: keras.KerasTensor, out_type: Any = None) -> numpy.ndarray:
    """Return a shape as an array of `Size`s, which Keras takes for one value."""
    return numpy.array([Size("size", input, axis) for axis in range(len(input.shape))], object)


def has_sizes(value: Any) -> bool:
    return any(isinstance(leaf, Size) for leaf in keras.tree.flatten(_listed(value)))


def are_sizes(value: Any) -> bool:
    """Tell whether a value is made only of sizes and of integers."""
    return all(isinstance(leaf, Size | int) for leaf in keras.tree.flatten(_listed(value)))


def computed(function: str, x: Any, y: Any) -> Any:
    """Apply one of `ARITHMETIC` to sizes, shapes or integers."""
    pairwise = numpy.frompyfunc(functools.partial(Size, function), 2, 1)
    return pairwise(numpy.array(x, object), numpy.array(y, object))


def _listed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_listed, value))
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    if isinstance(value, slice):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    return value.tolist() if isinstance(value, numpy.ndarray) else value


# The functions that take sizes, with TensorFlow's names for their parameters


def check_interpolation(method: str, antialias: bool = False) -> None:
    """Refuse a method of resizing whose results aren't TensorFlow's under this backend."""
    is_exact = method == "nearest" or (method == "bilinear" and not antialias)
    if not is_exact and keras.backend.backend() != "tensorflow":
        raise ValueError("its interpolation differs by backend. Set KERAS_BACKEND=tensorflow.")


def resize(
    images: Any,
    size: Any,
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
) -> Any:
    if preserve_aspect_ratio:
        raise ValueError("preserve_aspect_ratio isn't converted. Give the size itself.")
    check_interpolation(method, antialias)
    images = images if method == "nearest" else ops.cast(images, "float32")
    return ops.image.resize(images, tuple(size), method, antialias, data_format="channels_last")


def index_of(slice_spec: Any) -> Any:
    """Make Python's index of what Keras 2 saved for one."""

    def part(item: Any) -> Any:
        return slice(item["start"], item["stop"], item["step"]) if isinstance(item, dict) else item

    many = isinstance(slice_spec, list | tuple)
    return tuple(map(part, slice_spec)) if many else part(slice_spec)


def _range(start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None) -> Any:
    start, limit = (0, start) if limit is None else (start, limit)
    is_float = any(isinstance(each, float) for each in (start, limit, delta))
    return ops.arange(start, limit, delta, dtype or ("float32" if is_float else "int32"))


def _slice(input_: Any, begin: Any, size: Any) -> Any:
    ends = [
        None if isinstance(n, int) and n < 0 else i + n for i, n in zip(begin, size, strict=True)
    ]
    return input_[tuple(map(slice, begin, ends))]


def _depth_to_space(input: Any, block_size: int, data_format: str = "NHWC") -> Any:
    batch, height, width, channels = _image_shape(input, data_format)
    channels //= block_size**2
    blocks = ops.reshape(input, (batch, height, width, block_size, block_size, channels))
    shape = (batch, height * block_size, width * block_size, channels)
    return ops.reshape(ops.transpose(blocks, (0, 1, 3, 2, 4, 5)), shape)


def _space_to_depth(input: Any, block_size: int, data_format: str = "NHWC") -> Any:
    batch, height, width, channels = _image_shape(input, data_format)
    height, width = height // block_size, width // block_size
    blocks = ops.reshape(input, (batch, height, block_size, width, block_size, channels))
    shape = (batch, height, width, channels * block_size**2)
    return ops.reshape(ops.transpose(blocks, (0, 1, 3, 2, 4, 5)), shape)


def _image_shape(image: Any, data_format: str) -> Any:
    if data_format != "NHWC":
        raise ValueError(f"data_format={data_format!r} isn't converted. Put the channels last.")
    return ops.shape(image)


def _fill(dims: Any, value: Any) -> Any:
    dtype = {bool: "bool", int: "int32", float: "float32"}.get(type(value)) or value.dtype
    return ops.full(tuple(dims), value, dtype)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "broadcast_to": lambda input, shape: ops.broadcast_to(input, tuple(shape)),
    "convert_to_tensor": lambda value: ops.cast(ops.convert_to_tensor(value), "int32"),
    "depth_to_space": _depth_to_space,
    "fill": _fill,
    "getitem": lambda x, slice_spec: x[index_of(slice_spec)],
    "ones": lambda shape, dtype="float32": ops.ones(tuple(shape), dtype),
    "range": _range,
    "reshape": lambda x, shape: ops.reshape(x, tuple(shape)),
    "resize": resize,
    "slice": _slice,
    "space_to_depth": _space_to_depth,
    "tile": lambda x, multiples: ops.tile(x, multiples),
    "zeros": lambda shape, dtype="float32": ops.zeros(tuple(shape), dtype),
}


@keras.saving.register_keras_serializable(PACKAGE)
class SizedOp(keras.Operation):
    """One of `FUNCTIONS`, with arguments in JSON that refer to the tensors it is called on."""

    def __init__(self, function: str, arguments: str, name: str | None = None) -> None:
        super().__init__(name=name)
        self.function, self.arguments = function, arguments

    def call(self, *tensors: Any) -> Any:
        def decode(item: dict[str, Any]) -> Any:
            if "size" in item:
                return ops.shape(item["size"][0])[item["size"][1]]
            if "arithmetic" in item:
                return ARITHMETIC[item["arithmetic"][0]](*item["arithmetic"][1:])
            return tensors[item["tensor"]] if "tensor" in item else ... if "..." in item else item

        args, kwargs = json.loads(self.arguments, object_hook=decode)
        return FUNCTIONS[self.function](*args, **dict(kwargs))

    def get_config(self) -> dict[str, Any]:
        return {"function": self.function, "arguments": self.arguments, "name": self.name}


def call(function: str, /, *args: Any, **kwargs: Any) -> Any:
    """Add one of `FUNCTIONS` to the graph."""
    tensors: dict[int, Any] = {}

    def encode(item: Any) -> Any:
        if isinstance(item, Size) and item.function == "size":
            return {"size": [item.first, item.second]}
        if isinstance(item, Size):
            return {"arithmetic": [item.function, item.first, item.second]}
        if isinstance(item, keras.KerasTensor):
            tensors.setdefault(id(item), item)
            return {"tensor": list(tensors).index(id(item))}
        if item is ...:
            return {"...": None}
        raise ValueError(f"a {type(item).__name__} among its arguments isn't converted.")

    arguments = json.dumps(_listed([args, list(kwargs.items())]), default=encode)
    return SizedOp(function, arguments)(*tensors.values())


def as_tensors(value: Any) -> Any:
    """Put a tensor of int32 in place of each size or shape, for a function that takes tensors."""
    if not has_sizes(value):
        return value
    if are_sizes(value):
        return call("convert_to_tensor", value)
    if isinstance(value, dict):
        return {key: as_tensors(item) for key, item in value.items()}
    return list(map(as_tensors, value))
