"""Telling a TensorFlow model's weights from its other variables.

A variable's own flag is not enough. Keras 2 leaves it set on the states of an RNN and on the
weights of a frozen layer, and only the model's `trainable_variables` leaves those out.
"""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from thinc_shims.backend.contract import Kind

from . import _compat
from .members import attributes, is_keras, is_variable, members

_GENERATOR_STATE = f".{_compat.GENERATOR_STATE}"

# The kind of each variable that its model doesn't train, by the variable's id.
Untrained = dict[int, Kind]


def kind_of(path: str, variable: Any, untrained: Untrained) -> Kind:
    """Tell whether a variable is a weight, a buffer or the state of an RNG."""
    if variable.trainable:
        # A counter is trainable by default too. Keras's variables name their type.
        dtype = variable.dtype if isinstance(variable, tf.Variable) else tf.as_dtype(variable.dtype)
        if dtype is tf.float32 or dtype.is_floating or dtype.is_complex:
            return untrained.get(id(variable), "trainable")
    # A SavedModel keeps only the names of a tf.random.Generator's state and of Keras's seeds.
    is_rng = path.endswith(_GENERATOR_STATE) or "seed_generator_state" in variable.name
    return "rng" if is_rng else "buffer"


def chooses_its_weights(module: Any) -> bool:
    """Tell whether a module's class overrides `trainable_variables`."""
    stock = tf.Module.trainable_variables
    return getattr(type(module), "trainable_variables", stock) is not stock


def untrained_in(model: Any) -> Untrained:
    """Find the variables that a model, or a loaded model inside it, doesn't list as trainable."""
    found: Untrained = {}
    trained: set[int] = set()
    for owner in [model] if chooses_its_weights(model) else _owners(model, set()):
        trained.update(map(id, owner.trainable_variables))
        weights = set(map(id, getattr(owner, "variables", ())))
        for _, item in members(owner):
            if is_variable(item):
                found[id(item)] = "frozen" if id(item) in weights else "buffer"
            elif is_keras(item, "Layer"):
                # The list may hold a Keras variable, or the tf.Variable inside it.
                unlisted = [x for x in item.trainable_variables if id(x.value) not in trained]
                found.update(dict.fromkeys(map(id, unlisted), "frozen"))
    return {key: kind for key, kind in found.items() if key not in trained}


def untrained_by_loaded_models() -> Untrained:
    """Find the untrained variables of each loaded SavedModel that is alive.

    A loaded function has no reference to the model that it came with.
    """
    found: Untrained = {}
    for each in gc.get_objects():
        if type(each).__name__ == _compat.LOADED_CLASS and "tensorflow_git_version" in vars(each):
            found |= untrained_in(each)
    return found


def _owners(obj: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the outermost objects that were saved with a list of their trainable variables."""
    if id(obj) in seen:
        return
    seen.add(id(obj))
    if _compat.is_node(obj):
        if isinstance(vars(obj).get("trainable_variables"), list | tuple):
            yield obj
            return
        obj = attributes(obj)
    if isinstance(obj, Mapping | list | tuple):
        for item in obj.values() if isinstance(obj, Mapping) else obj:
            yield from _owners(item, seen)
