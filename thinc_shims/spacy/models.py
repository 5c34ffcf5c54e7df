"""Making a registered model from the name and arguments in a config."""

import random
import sys
from typing import Any

import numpy
from thinc.model import Model

from thinc_shims.errors import LoadError, ShimError
from thinc_shims.framework import Framework, all_frameworks, missing_package
from thinc_shims.layers.sequences import wrap_sequences
from thinc_shims.layers.wrapper import wrap
from thinc_shims.registry.names import find_model
from thinc_shims.rng import seed_frameworks, seedable_frameworks


def Wrapper(
    model: str,
    args: dict[str, Any] = {},  # noqa: B006  (the default is written into filled configs)
    nI: int | None = None,
    nO: int | None = None,
    dropout: float | None = None,
    sequences: bool = False,
) -> Model:
    """Put `wrap`, or `wrap_sequences`, around the model that is registered as `model`."""
    return (wrap_sequences if sequences else wrap)(make(model, args), nI=nI, nO=nO, dropout=dropout)


def make(name: str, args: dict[str, Any]) -> Any:
    """Make a registered model, with all frameworks seeded.

    A config's seed reaches Python, NumPy and torch. The other frameworks follow from NumPy.
    """
    seed = int(numpy.random.randint(2**31))
    state = random.getstate(), numpy.random.get_state()
    while True:
        seed_frameworks(seed)
        seeded = _in_use()
        random.setstate(state[0])
        numpy.random.set_state(state[1])
        maker = _find(name)
        if _in_use() == seeded:
            module = _call(maker, name, args)
        # A framework that was imported only now has missed the seed, or has drawn numbers.
        if _in_use() == seeded:
            return module


def _in_use() -> tuple[list[Framework], list[str]]:
    """List the frameworks that can be seeded, and the packages of models that are imported."""
    packages = [name for each in all_frameworks() for name in each.packages if name in sys.modules]
    return seedable_frameworks(), packages


def _find(name: str) -> Any:
    try:
        return find_model(name)
    except ModuleNotFoundError as error:
        raise missing_package(error) from error
    except LoadError as error:
        raise ShimError(f"{error} spaCy's commands import a file with --code.") from None


def _call(maker: Any, name: str, args: dict[str, Any]) -> Any:
    try:
        return maker(**args)
    except ModuleNotFoundError as error:
        raise missing_package(error) from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShimError(f"Can't make {name!r} from its args, {args}: {error}") from error
