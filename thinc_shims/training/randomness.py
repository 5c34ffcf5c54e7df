"""The position of every random stream in this process, as plain data.

`capture` gives what `values.encode` takes, and NumPy arrays. `restore` takes it back.
"""

import random
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy
from thinc.model import Model

from ..arrays import aligned_copy, module_of, on
from ..shims.lookup import require
from ..shims.process import Seeds
from ..shims.shim import FrameworkShim
from .tree import filled_shims, nodes

State = dict[str, Any]

# JAX has no global stream.
_PACKAGES = {"torch": "pytorch", "tensorflow": "tensorflow", "keras": "keras", "paddle": "paddle"}


def capture(*models: Model) -> State:
    """The global streams, and those that the wrapped layers of these models hold."""
    return {"process": of_process(), "shims": [of_shim(shim) for _, shim in _shims(models)]}


def restore(state: State, *models: Model) -> None:
    pairs = list(zip(_shims(models), state["shims"], strict=True))
    for (node, shim), own in pairs:
        set_shim(shim, own, node.attrs.get("dropout_rate"))
    set_process(state["process"])
    for (_, shim), own in pairs:
        mark_seeded(shim, own)


def _shims(models: tuple[Model, ...]) -> Iterator[tuple[Model, FrameworkShim]]:
    for node in (node for model in models for _, node in nodes(model)):
        yield from ((node, shim) for _, shim in filled_shims("", node))


# The process


def frameworks() -> dict[str, ModuleType]:
    """Our `randomness` module for each framework that is imported."""
    return {
        name: require(name, f"{package}.randomness")
        for name, package in _PACKAGES.items()
        if sys.modules.get(name)
    }


def of_process() -> State:
    state = {name: module.get_state() for name, module in frameworks().items()}
    version, words, gauss = random.getstate()
    state["python"] = (version, numpy.array(words, "uint32"), gauss)
    state["numpy"] = numpy.random.get_state(legacy=False)
    state["seeds"] = Seeds.generator and Seeds.generator.bit_generator.state
    cupy = sys.modules.get("cupy")
    if cupy and cupy.random._generator._random_states:
        # cuRAND's position can't be read, so both this run and a resumed one start anew from here.
        state["cupy"] = int(cupy.random.randint(2**31 - 1))
        cupy.random.seed(state["cupy"])
    return state


def set_process(state: State) -> None:
    for name, module in frameworks().items():
        if name in state:
            module.set_state(state[name])
    # After the frameworks, which draw from these when they make their own streams.
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    numpy.random.set_state(state["numpy"])
    if state["seeds"] is None:
        Seeds.generator = None
    else:
        # In place, or every other model in the process would be seeded again.
        Seeds.generator = Seeds.generator or numpy.random.default_rng()
        Seeds.generator.bit_generator.state = state["seeds"]
    if "cupy" in state and (cupy := sys.modules.get("cupy")) and cupy.cuda.is_available():
        cupy.random.seed(state["cupy"])


# One wrapped model


def of_shim(shim: FrameworkShim) -> State:
    weights, traced = shim.weights, getattr(shim.backend, "streams", None)
    if traced is not None and traced.hidden:
        warnings.warn(
            f"{shim.label}: TensorFlow doesn't show how far its {min(traced.hidden)} has come, so "
            "a resumed run will draw other numbers. Draw from a tf.random.Generator that the "
            "module holds.",
            stacklevel=1,
        )
    return {
        "traced": traced and traced.get_state(),
        "streams": {
            weights.slots[slot]: on(numpy, weights.read(slot)).copy()
            for slot in weights.of_kind("rng")
        },
        "is_seeded": Seeds.generator is None or shim._seeds is Seeds.generator,
    }


def set_shim(shim: FrameworkShim, state: State, dropout: float | None) -> None:
    """`dropout` is the rate that the layer sets on its model before each pass, if it sets one."""
    if dropout is not None and state["streams"].keys() - shim.weights.paths.keys():
        # A dropout layer that was made with a rate of zero gets its stream with its first rate.
        shim.backend.set_dropout(dropout or 0.5)
    weights = shim.weights
    if state["traced"] is not None:
        backend: Any = weights.backend
        backend.streams.set_state(state["traced"])
        backend.forget_graphs()
    for path, array in state["streams"].items():
        if (slot := weights.paths.get(path)) is not None:
            own = weights.read(slot)
            weights.backend.write(slot.handle, on(module_of(own), aligned_copy(array, own.dtype)))


def mark_seeded(shim: FrameworkShim, state: State) -> None:
    """Keep the next pass from seeding the model again, unless it was due to. Call this last."""
    shim._seeds = Seeds.generator if state["is_seeded"] else None
