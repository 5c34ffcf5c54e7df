"""Random state: seeding it, and saving and restoring that of the process and of one model.

Each framework's own global state is reached through its descriptor. Checkpoints store the plain
data and NumPy arrays that the functions here return.
"""

import contextlib
import numbers
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import thinc.util
from thinc.compat import has_cupy_gpu

from . import devices
from .arrays import aligned_copy, module_of, on
from .backend.builtin import Internals
from .backend.effects import snapshot
from .backend.lookup import outside_frameworks
from .backend.runtime import GlobalRng
from .errors import ShimError
from .framework import Framework, imported_frameworks
from .interrupts import guarded

State = dict[str, Any]


# Seeding


class Seeds:
    """The source from which models that hold their own random state are seeded again."""

    generator: numpy.random.Generator | None = None
    """The generator that `fix_random_seed` replaces. A shim draws from it when it next trains."""

    restores = 0
    """How many checkpoints this process has restored, after each of which old states come again."""

    @staticmethod
    def note_restore() -> None:
        Seeds.restores += 1

    @staticmethod
    def fresh() -> numpy.random.Generator:
        """Make a generator from NumPy's global state, so that it follows the user's seed."""
        return numpy.random.default_rng(numpy.random.randint(2**31))


def fix_random_seed(seed: int = 0) -> None:
    """Seed Python, NumPy, CuPy, each imported framework, and the dropout of wrapped models."""
    if not isinstance(seed, numbers.Integral):
        raise ShimError(f"The seed must be an integer, not {seed!r}.")
    seed = int(seed)
    with guarded():
        seed_frameworks(seed % 2**32)
        thinc.util.fix_random_seed(seed)
        Seeds.generator = numpy.random.default_rng(seed % 2**64)


def seedable_frameworks() -> list[Framework]:
    """List the frameworks in use that have a global random state, those from outside included."""
    return [each for each in (*imported_frameworks(), *outside_frameworks()) if each.rng]


def seed_frameworks(seed: int) -> None:
    """Seed the frameworks in use that Thinc doesn't seed."""
    for framework in seedable_frameworks():
        framework.rng.seed(seed)


# The process


def global_rngs() -> dict[str, GlobalRng]:
    """Return the global random state of each imported framework that lets it be read."""
    return {each.name: each.rng for each in imported_frameworks() if each.rng}


def get_process_state() -> State:
    state = {name: each.get_state() for name, each in global_rngs().items()}
    version, words, gauss = random.getstate()
    state["python"] = (version, numpy.array(words, "uint32"), gauss)
    state["numpy"] = numpy.random.get_state(legacy=False)
    state["seeds"] = Seeds.generator and Seeds.generator.bit_generator.state
    cupy = sys.modules.get("cupy")
    if cupy and devices.has_random_state():
        # cuRAND's position can't be read, so both this run and a resumed one start anew from here.
        state["cupy"] = int(cupy.random.randint(2**31 - 1))
        cupy.random.seed(state["cupy"])
    return state


def set_process_state(state: State) -> None:
    for name, each in global_rngs().items():
        if name in state:
            each.set_state(state[name])
    # These come after the frameworks, which draw from them when they make their own generators.
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    numpy.random.set_state(state["numpy"])
    if state["seeds"] is None:
        Seeds.generator = None
    else:
        # It is set in place. Otherwise every other model in the process would be seeded again.
        Seeds.generator = Seeds.generator or numpy.random.default_rng()
        Seeds.generator.bit_generator.state = state["seeds"]
    if "cupy" in state and (cupy := sys.modules.get("cupy")) and cupy.cuda.is_available():
        cupy.random.seed(state["cupy"])


def process_arrays() -> dict[str, numpy.ndarray]:
    """Return each global random state as an array, by the name that a signature gives it."""
    found = {
        "python": _get_python()[:-1].astype("uint32"),
        "numpy": _get_numpy()[:-1].astype("uint32"),
    }
    for each in global_rngs().values():
        found |= each.arrays()
    return found


@contextlib.contextmanager
def preserved_process() -> Iterator[None]:
    """Leave every global random state as it was before the block.

    Saving and restoring would not do, since that restarts those of CuPy and TensorFlow.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        if Seeds.generator is not None:
            bits = Seeds.generator.bit_generator
            stack.callback(setattr, bits, "state", bits.state)
        if has_cupy_gpu:  # Its state can't be read, so another generator stands in.
            import cupy

            stack.callback(cupy.random.set_random_state, cupy.random.get_random_state())
            cupy.random.set_random_state(cupy.random.RandomState(0))
        for each in global_rngs().values():
            each.preserve(stack)
        yield


class FlatRng(NamedTuple):
    """The functions that read and set a global Mersenne Twister as float64s.

    The values are its words, its position, and a cached normal variate or infinity.
    """

    get: Callable[[], numpy.ndarray]
    put: Callable[[numpy.ndarray], None]


def _get_python() -> numpy.ndarray:
    _, words, gauss = random.getstate()
    return numpy.array([*words, numpy.inf if gauss is None else gauss])


def _put_python(state: numpy.ndarray) -> None:
    gauss = None if state[-1] == numpy.inf else float(state[-1])
    random.setstate((random.Random.VERSION, tuple(state[:-1].astype("int64").tolist()), gauss))


def _get_numpy() -> numpy.ndarray:
    state: Any = numpy.random.get_state()
    _, words, position, has_gauss, gauss = state
    return numpy.append(words, [position, gauss if has_gauss else numpy.inf])


def _put_numpy(state: numpy.ndarray) -> None:
    has_gauss, gauss = (0, 0.0) if state[-1] == numpy.inf else (1, float(state[-1]))
    numpy.random.set_state(
        ("MT19937", state[:-2].astype("uint32"), int(state[-2]), has_gauss, gauss)
    )


FLAT_RNGS = {"python": FlatRng(_get_python, _put_python), "numpy": FlatRng(_get_numpy, _put_numpy)}


# One wrapped model


def get_model_state(internals: Internals) -> State:
    variables = snapshot(internals.backend, lambda _backend, _handle, kind: kind == "rng")
    return {
        "traced": internals.get_traced_rng(),
        "streams": {path: on(numpy, array) for path, array in variables.items()},
    }


def set_model_state(internals: Internals, state: State, dropout: float | None) -> None:
    """Restore what `get_model_state` gave.

    `dropout` is the rate that the layer sets on its model before each pass, if it sets one.
    """
    backend = internals.backend
    paths = {path for path, _, _ in backend.variables()}
    if dropout is not None and state["streams"].keys() - paths:
        # A dropout layer that was made with a rate of zero gets its state with its first rate.
        backend.set_dropout(dropout or 0.5)
    if state["traced"] is not None:
        internals.set_traced_rng(state["traced"])
    for path, handle, _ in list(backend.variables()):
        if path in state["streams"]:
            own = backend.read(handle)
            array = aligned_copy(state["streams"][path], own.dtype)
            backend.write(handle, on(module_of(own), array))
