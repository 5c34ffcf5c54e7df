"""Making a registered model from the name and arguments in a config."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy
from thinc.model import Model
from thinc.shims import PyTorchGradScaler

from thinc_shims.errors import LoadError, ShimError
from thinc_shims.framework import Framework, all_frameworks, missing_package
from thinc_shims.layers.sequences import wrap_sequences
from thinc_shims.layers.wrapper import wrap
from thinc_shims.registry.names import find_model
from thinc_shims.rng import seed_frameworks, seedable_frameworks


def Wrapper(
    model: Any,
    args: dict[str, Any] = {},  # noqa: B006  (the default is written into filled configs)
    nI: int | None = None,
    nO: int | None = None,
    dropout: float | None = None,
    sequences: bool = False,
    *,
    convert_inputs: Callable | None = None,
    convert_outputs: Callable | None = None,
    max_length: int | None = None,
    group_by_length: bool = False,
    retain_graph: bool = False,
    strict: bool = True,
    mixed_precision: bool | str = False,
    grad_scaler: Any = None,
    jit_compile: bool = False,
    lr_scale: float | None = None,
    stop_gradient: bool = False,
    vmap: bool = True,
) -> Model:
    """Put `wrap`, or `wrap_sequences`, around a model or the one that is registered as `model`."""
    of_wrap = {"convert_inputs": convert_inputs, "convert_outputs": convert_outputs}
    of_sequences = {"max_length": max_length, "group_by_length": group_by_length}
    own, other = (of_sequences, of_wrap) if sequences else (of_wrap, of_sequences)
    for name in (name for name, value in other.items() if value not in (None, False)):
        raise ShimError(f"{name} needs sequences = {str(not sequences).lower()}.")
    wrapper: Any = wrap_sequences if sequences else wrap
    return wrapper(
        make(model, args),
        nI=nI,
        nO=nO,
        dropout=dropout,
        retain_graph=retain_graph,
        strict=strict,
        mixed_precision=mixed_precision,
        grad_scaler=_scaler(grad_scaler),
        jit_compile=jit_compile,
        lr_scale=lr_scale,
        stop_gradient=stop_gradient,
        vmap=vmap,
        **own,
    )


def _scaler(given: Any) -> Any:
    """Make a gradient scaler of a config's block, which holds its arguments."""
    if not isinstance(given, dict):
        return given
    try:
        return PyTorchGradScaler(**{"enabled": True, **given})
    except TypeError as error:
        raise ShimError(f"Can't make a grad_scaler of {given}: {error}") from None


def make(name: Any, args: dict[str, Any]) -> Any:
    """Make a registered model, with all frameworks seeded, or take one that a block has made.

    A config's seed reaches Python, NumPy and torch. The other frameworks follow from NumPy.
    """
    if isinstance(name, dict):
        raise ShimError(f"The block of a model must name its function, as in @layers: {name}.")
    if not isinstance(name, str):
        if args:
            raise ShimError("args is for a model that is given by name. Put them in its block.")
        return name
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
