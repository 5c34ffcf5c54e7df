"""The user's example, and passes of the model over it and over others like it."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
from thinc.model import Model
from thinc.types import ArgsKwargs
from thinc.util import is_xp_array

from thinc_shims import _thinc, pytree
from thinc_shims.arrays import FLOAT32, Array, is_float, module_of, on
from thinc_shims.backend.lookup import internals_of
from thinc_shims.errors import ShimError
from thinc_shims.layers import converters, sequences, wrapper
from thinc_shims.strings import checked_strings, decoded, holds_strings, with_string_batches
from thinc_shims.tree import nodes, wrapped_models

from . import nesting
from .nesting import Flat
from .tracer import tracer_of

# The names of Thinc's layers over a list of sequences begin with these.
_OVER_SEQUENCES = ("with_array", "with_flatten", "with_list", "with_padded", "with_ragged", "list2")


class Example:
    def __init__(self, model: Model, X: Any, training: bool) -> None:
        self.model, self.training = model, training
        X = _as_arrays(model, X)
        flat = nesting.flatten(X, is_sequences(model, X))
        self.like, self.structure, self.keys = X, flat.structure, flat.keys
        self.paths = [path_of("X", key) for key in flat.keys]
        self.arrays = [_checked(model, *x) for x in zip(flat.arrays, self.paths, strict=True)]
        for opaque in nesting.find_nodes(self.structure, nesting.Opaque):
            raise ShimError(
                f"X holds a {opaque.type}, which a signature can't describe. Pass arrays, numbers "
                "and strings, in tuples, lists and dicts."
            )
        if not self.arrays:
            raise ShimError("X holds no array. Pass an example batch, as for predict.")

    def run(
        self, arrays: Sequence[Array], training: bool = True
    ) -> tuple[Flat, Any, Callable[[Any], Any]]:
        """Return the flat outputs, the outputs and their backprop. The arrays may be changed."""
        Y, backprop = self.model(self.nested(arrays), training and self.training)
        mask = nesting.mask_of(self.structure, arrays)
        lengths = None if mask is None else mask.sum(axis=1).tolist()
        return nesting.flatten(Y, lengths=lengths), Y, backprop

    def nested(self, arrays: Sequence[Array]) -> Any:
        return nesting.unflatten(self.structure, arrays, like=self.like)

    def copies(self) -> list[Array]:
        return [array.copy() for array in self.arrays]

    def names(self) -> list[str]:
        """Name the inputs, after the model's arguments where it has them, as in `torch.export`."""
        arguments = _arguments(self.model, self.like)
        names = []
        for key in self.keys:
            first = key[0] if key else 0
            if isinstance(first, int) and first < len(arguments):
                names.append(name_of("input", (arguments[first], *key[1:])))
            else:
                names.append(name_of("input", key))
        return unique(names, set())


def noise(arrays: Sequence[Array], scale: float) -> list[Array]:
    """Return random floats in place of these floats, and copies of the other arrays."""
    generator = numpy.random.default_rng(0)
    return [
        on(module_of(x), numpy.asarray(generator.normal(0, scale, x.shape)).astype(x.dtype))
        if is_float(x.dtype)
        else x.copy()
        for x in arrays
    ]


def path_of(root: str, key: tuple[Any, ...]) -> str:
    return root + "".join(".mask" if step is nesting.MASK else f"[{step!r}]" for step in key)


def name_of(default: str, key: tuple[Any, ...]) -> str:
    name = re.sub("[^A-Za-z0-9_]", "_", "_".join(map(str, key)))
    return name if name[:1].isalpha() else f"{default}_{name}".strip("_")


def unique(names: Iterable[str], taken: set[str]) -> list[str]:
    """Add a number to each name that is taken, and add the results to `taken`."""
    found = []
    for name in names:
        free, number = name, 0
        while free in taken:
            free = f"{name}_{(number := number + 1)}"
        taken.add(free)
        found.append(free)
    return found


def _as_arrays(model: Model, X: Any) -> Any:
    """Turn the tensors in `X` into arrays.

    A bare model's example often comes as its framework's tensors.
    """
    backends = [shim.backend for _, _, shim in wrapped_models(model)]
    is_on_gpu = model.ops.xp is not numpy

    def convert(leaf: Any) -> Any:
        owners = [] if is_xp_array(leaf) else [x for x in backends if x.is_tensor(leaf)]
        array = owners[0].to_array(leaf) if owners else leaf
        is_numeric = is_xp_array(array) and (array.dtype.kind in "biuc" or is_float(array.dtype))
        return on(model.ops.xp, array) if is_numeric and (owners or is_on_gpu) else array

    declared = [shape for backend in backends for shape in internals_of(backend).string_inputs()]
    return pytree.map_leaves(convert, with_string_batches(X, declared))


def _checked(model: Model, array: Array, path: str) -> Array:
    if not array.size:
        raise ShimError(f"{path} has shape {array.shape}. Pass an example that is not empty.")
    backends = [shim.backend for _, _, shim in wrapped_models(model)]
    if holds_strings(array) and any(internals_of(each).takes_strings for each in backends):
        return decoded(checked_strings(array, path))
    if array.dtype.kind not in "biuc" and not is_float(array.dtype):
        raise ShimError(f"{path} has dtype {array.dtype}. Pass floats, integers or booleans.")
    dtype = array.dtype.newbyteorder("=")
    # NumPy makes float64 by default, and the wrappers convert it for a float32 model.
    if dtype == "float64" and all(each.input_dtype(dtype) != dtype for each in backends):
        dtype = FLOAT32
    return array.astype(dtype, order="C")


def is_sequences(model: Model, X: Any) -> bool:
    """Tell whether the model takes `X` as a batch of sequences.

    To a plain wrapper, a list of arrays is its arguments.
    """
    if not isinstance(X, list | tuple) or not all(map(is_xp_array, X)):
        return False

    def is_over_sequences(node: Model) -> bool:
        return _thinc.forward_of(node) is sequences.forward or node.name.startswith(_OVER_SEQUENCES)

    first = model
    while first.layers and not is_over_sequences(first):
        first = first.layers[0]
    if _thinc.forward_of(first) is sequences.forward:
        return isinstance(X, list) or not model.name.startswith("with_getitem")
    if _thinc.forward_of(first) is wrapper.forward or not isinstance(X, list):
        return False
    return any(is_over_sequences(node) for _, node in nodes(model))


def _arguments(model: Model, X: Any) -> list[str]:
    if (
        _thinc.forward_of(model) is not wrapper.forward
        or model.attrs["convert_inputs"] is not converters.convert_inputs
        or not (is_xp_array(X) or isinstance(X, tuple | list | ArgsKwargs))
    ):
        return []
    backend = converters.backend_of(model)
    return tracer_of(backend).argument_names(backend)
