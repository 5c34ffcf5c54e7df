"""A tree's weights and buffers as plain arrays by path, which is what safetensors stores."""

import collections
import fnmatch
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from thinc.model import Model, serialize_attr
from thinc.types import Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import pytree, tree
from thinc_shims.arrays import FLOAT32, Array, check_numeric, in_native_order, is_float, on
from thinc_shims.backend.contract import SAVED
from thinc_shims.errors import UNCHANGED, LoadError, ShimError, listed
from thinc_shims.framework import passes_through
from thinc_shims.interrupts import guarded, uninterrupted
from thinc_shims.shims.error_context import ErrorContext
from thinc_shims.shims.turns import Turn
from thinc_shims.shims.weights import Weights

from .matching import Match, check_model, matching
from .tree_load import IncompatibleKeys, TreeLoad

_KEEP_ALL = "Save the model with to_bytes or a Checkpoint, which keep all of its state."
_GIVE_SEED = "Give each HashEmbed a seed, or save the model with to_bytes or a Checkpoint."


def state_dict(model: Model, match: Match = "*") -> dict[str, numpy.ndarray]:
    """Return a NumPy copy of each weight and buffer whose path matches. A tied one appears once.

    bfloat16 and other types that NumPy lacks are widened, which changes no value. A warning names
    any state that matches and is no such array.
    """
    check_model(model)
    other = dict(_other_state(model))  # This comes first, as the model's saving code may write.
    if other and tree.is_built(model) and not tree.named_weights(model, SAVED):
        raise ShimError(f"The model's only state is {listed([*other])}, not weights. {_KEEP_ALL}")
    found = matching(model, match, SAVED)
    weights = {weight.path: weight for each in found.values() for weight in each}
    by_holder = collections.defaultdict(list)
    for weight in weights.values():
        by_holder[weight.holder].append(weight)
    arrays = {}
    for holder, own in by_holder.items():
        arrays.update(_copies(holder, own))
    lost, globs = collections.defaultdict(list), found.keys() - weights.keys()
    for path, remedy in other.items():
        if any(fnmatch.fnmatchcase(path, glob) for glob in globs):
            lost[remedy].append(path)
    for remedy, paths in lost.items():
        warnings.warn(
            f"state_dict has only weights and buffers, and leaves out {listed(paths)}. {remedy}",
            stacklevel=2,
        )
    return {path: arrays[path] for path in weights}


def _copies(holder: Model | Weights, weights: list[tree.Weight]) -> dict[str, numpy.ndarray]:
    if not isinstance(holder, Weights):
        return {weight.path: _plain_copy(weight.path, weight.read()) for weight in weights}
    # In evaluation mode a LoRA layer has added its adapter to its weight, and a model that loaded
    # both would add it again.
    with guarded(), Turn(holder), holder.internals.updating():
        holder.backend.fence()
        return {weight.path: _plain_copy(weight.path, weight.read()) for weight in weights}


def _plain_copy(path: str, array: Array) -> numpy.ndarray:
    check_numeric(array, repr(path))
    dtype = in_native_order(array.dtype)
    # safetensors reads none of ml_dtypes' types but bfloat16, and that only after its import.
    if dtype.type.__module__ != numpy.__name__:
        dtype = FLOAT32 if is_float(dtype) else numpy.dtype("int8")
    return numpy.array(on(numpy, array), dtype, order="C")


def _other_state(model: Model) -> Iterator[tuple[str, str]]:
    """Yield a path for each piece of state that is no weight or buffer, and how to keep it."""
    plain = serialize_attr.dispatch(object)
    for prefix, node in tree.nodes(model):
        for name, value in node.attrs.items():
            if serialize_attr.dispatch(type(value)) is not plain or _holds_array(value):
                yield prefix + name, _KEEP_ALL
        # Without a seed, Thinc's HashEmbed takes the layer's id, which no other instance has.
        if node.name == "hashembed" and node.attrs.get("seed") == node.id:
            yield f"{prefix}seed", _GIVE_SEED
        for where, _, shim in tree.visible_in(prefix, node):
            weights = shim.weights
            context = ErrorContext(shim, lambda: "the model's own saving code failed.")
            with guarded(), context, Turn(weights):
                names = weights.internals.state_hooks().other_state()
            # What the model's code saves under a variable's path is made from that variable.
            own = weights.saved_paths()
            yield from ((where + name, _KEEP_ALL) for name in names if name not in own)


def _holds_array(value: Any) -> bool:
    # `pytree.leaves` would refuse an attribute that holds itself.
    pending, seen = [value], {}
    while pending:
        if is_xp_array(item := pending.pop()) or isinstance(item, Ragged | Padded):
            return True
        if id(item) not in seen and (items := pytree.children(item)) is not None:
            seen[id(item)] = item
            pending += items.values()
    return False


def load_state_dict(
    model: Model, arrays: Mapping[str, Array], *, strict: bool = True
) -> IncompatibleKeys:
    """Copy arrays into the weights and buffers at their paths, all or nothing.

    `strict=False` allows paths that only one side has. They are returned, as `missing_keys` and
    `unexpected_keys`.
    """
    check_model(model)
    if not isinstance(arrays, Mapping):
        is_path = isinstance(arrays, str | os.PathLike)
        advice = "Read the file first, as with safetensors.numpy.load_file(path). " * is_path
        raise LoadError(
            f"The arrays must be a mapping from paths to arrays, not a {type(arrays).__name__}. "
            f"{advice}{UNCHANGED}"
        )
    given = {key: _read(arrays, key) for key in arrays}
    with uninterrupted():
        found, rounded = TreeLoad(model).run(given, strict)
    if rounded:
        message = f"Rounded {listed(rounded)} to the model's narrower float type."
        warnings.warn(message, stacklevel=2)
    return found


def _read(arrays: Mapping[str, Any], key: object) -> numpy.ndarray:
    """Return one of the caller's arrays on the CPU, in this machine's byte order."""
    if not isinstance(key, str):
        raise LoadError(f"The keys must be paths such as '0/W', not {key!r}. {UNCHANGED}")
    try:
        value = arrays[key]  # This may read a file.
    except Exception as error:
        if passes_through(error) or isinstance(error, OSError):
            raise
        problem = f"{type(error).__name__}: {error}"
        raise LoadError(f"Can't read {key!r}. {problem}\n{UNCHANGED}") from error
    value = numpy.asarray(value) if isinstance(value, numpy.generic) else value
    if not is_xp_array(value) or isinstance(value, numpy.ma.MaskedArray):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        advice = (
            "Pass one flat mapping, as state_dict gives it."
            if isinstance(value, Mapping)
            else "Convert it first, as with tensor.detach().cpu().numpy() or numpy.asarray(value)."
        )
        raise LoadError(
            f"Can't load {key!r}: it is a {kind}, not a NumPy or CuPy array. {advice} {UNCHANGED}"
        )
    try:
        check_numeric(value, repr(key))
    except ShimError as error:
        raise LoadError(f"{error} {UNCHANGED}") from None
    return numpy.asarray(on(numpy, value), in_native_order(value.dtype))
