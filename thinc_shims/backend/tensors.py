"""Turning arrays into a framework's tensors, and describing those inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
from thinc.types import ArgsKwargs
from thinc.util import is_xp_array

from thinc_shims import devices, pytree, strings, values
from thinc_shims.arrays import (
    FLOAT32,
    Array,
    aligned_copy,
    check_integers,
    in_native_order,
    is_float,
)
from thinc_shims.errors import LoadError, ShimError

from .builtin import BuiltinBackend
from .contract import Backend

# A file must not be able to ask for terabytes of example input.
MAX_EXAMPLE_SIZE = 2**28
MAX_EXAMPLE_STRINGS = 2**22
MAX_EXAMPLE_AXES = 32
MAX_EXAMPLE_TENSORS = 10_000


def input_tensor(backend: Backend, array: Array, name: str) -> Any:
    """Check one input array, and make a tensor of it in the type that the model takes."""
    if isinstance(array, numpy.ma.MaskedArray):
        raise ShimError(f"{name} is a masked array. Pass its data and its mask as two inputs.")
    if array.dtype.kind not in "biucf" and not is_float(array.dtype):
        return _string_tensor(backend, array, name)
    given = array.dtype
    dtype = backend.input_dtype(given if given.isnative else in_native_order(given))
    if dtype is not given:
        check_integers(array, dtype, name)
    return backend.to_tensor(aligned_copy(array, dtype))


def _string_tensor(backend: Backend, array: Array, name: str) -> Any:
    is_text = strings.holds_strings(array)
    if is_text and isinstance(backend, BuiltinBackend) and backend.takes_strings:
        return backend.to_tensor(strings.checked_strings(array, name))
    others = " Only models that run on TensorFlow, and ONNX files, take strings." if is_text else ""
    raise ShimError(
        f"{name} has dtype {array.dtype}, but the model takes floats, integers or booleans. "
        f"Convert it to one of these first.{others}"
    )


def input_tensors(backend: Backend, arrays: Any, is_train: bool = False) -> Any:
    """Replace each array in a structure with an input tensor, which in training is watched."""
    found = [(name, x) for name, x in pytree.named_leaves(arrays, "X") if is_xp_array(x)]
    tensors = [input_tensor(backend, array, name) for name, array in found]
    return pytree.replace(arrays, is_xp_array, map(backend.watch, tensors) if is_train else tensors)


def forms_of(backend: Backend, inputs: ArgsKwargs) -> tuple[pytree.Form, ...]:
    """Return what tells the shape and the type of each input tensor."""
    if type(inputs) is pytree.FlatInputs:
        return inputs.forms
    # As text, so that no framework's type is compared with one of NumPy's.
    return tuple([(tuple(x.shape), str(x.dtype)) for x in pytree.leaves(inputs, backend.is_tensor)])


def copied_tensors(backend: Backend, obj: Any) -> Any:
    """Copy each tensor in `obj`, for a trial run that may change them."""
    tensors, treedef = pytree.flatten(obj, backend.is_tensor)
    return treedef.unflatten(backend.to_tensor(aligned_copy(backend.to_array(x))) for x in tensors)


def full(backend: Backend, shape: Any, value: int, dtype: numpy.dtype = FLOAT32) -> Any:
    if devices.HAS_CUPY and dtype != strings.STRING and (gpu_id := backend.gpu_id) is not None:
        with devices.selected(gpu_id):
            return backend.to_tensor(devices.cupy().full(tuple(shape), value, dtype))
    return backend.to_tensor(aligned_copy(strings.filled(shape, value, dtype)))


def describe_tensors(backend: Backend, obj: Any) -> str:
    """Describe the tensors in `obj`, for a message."""
    arrays = map(backend.to_array, pytree.leaves(obj, backend.is_tensor))
    return ", ".join(f"{strings.dtype_name(x.dtype)} {x.shape}" for x in arrays) or "no tensors"


def input_spec(backend: Backend, inputs: ArgsKwargs) -> Any:
    """Return the inputs' types and shapes as JSON data, or None if they hold other objects."""

    def of_tensor(value: Any) -> dict | None:
        if not backend.is_tensor(value) and not is_xp_array(value):
            return None
        array = value if is_xp_array(value) else backend.to_array(value)
        shape = [size or 1 for size in array.shape]
        return {values.TAG: "tensor", "dtype": strings.dtype_name(array.dtype), "shape": shape}

    try:
        return values.encode({"args": inputs.args, "kwargs": inputs.kwargs}, "X", of_tensor)
    except ShimError:
        return None


def example_inputs(backend: Backend, spec: Any) -> ArgsKwargs:
    """Make inputs of zeros from what `input_spec` gave."""
    examples: list[numpy.ndarray] = []

    def declared(item: dict) -> numpy.ndarray:
        check_example_shapes([item.get("shape")])
        is_text = item.get("dtype") == strings.dtype_name(strings.STRING)
        dtype = strings.STRING if is_text else values.numeric_dtype(item.get("dtype"))
        zero = strings.filled((), 0, dtype)
        examples.append(numpy.broadcast_to(zero, item["shape"]))
        return examples[-1]

    arguments = ArgsKwargs(**values.decode(spec, declared))
    check_example_shapes([array.shape for array in examples])
    if sum(x.size for x in examples if x.dtype == strings.STRING) > MAX_EXAMPLE_STRINGS:
        raise _too_large(f"over {MAX_EXAMPLE_STRINGS} strings")
    tensors = (input_tensor(backend, array, "The saved example input") for array in examples)
    return pytree.replace(arguments, is_xp_array, tensors)


def check_example_shapes(shapes: Sequence[Any]) -> None:
    """Refuse saved shapes that are impossible, or too large to build a model on."""
    if len(shapes) > MAX_EXAMPLE_TENSORS:
        problem = f"over {MAX_EXAMPLE_TENSORS:,} tensors"
    elif not all(map(_is_shape, shapes)):
        problem = f"a shape that is not up to {MAX_EXAMPLE_AXES} sizes from 0 up"
    # An empty tensor counts by its other axes, since a lazy layer is sized by those.
    elif sum(math.prod(filter(None, shape)) for shape in shapes) > MAX_EXAMPLE_SIZE:
        problem = f"over {MAX_EXAMPLE_SIZE} values"
    else:
        return
    raise _too_large(problem)


def _too_large(problem: str) -> LoadError:
    return LoadError(
        f"The saved example input has {problem}. Build the model with initialize(X) before loading."
    )


def _is_shape(shape: Any) -> bool:
    is_short = isinstance(shape, list | tuple) and len(shape) <= MAX_EXAMPLE_AXES
    return is_short and all(type(size) is int and size >= 0 for size in shape)
