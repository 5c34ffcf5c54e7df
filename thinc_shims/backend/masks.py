"""Handing the mask of a padded batch to a model of the user's own."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from thinc.types import ArgsKwargs

from thinc_shims.errors import ShimError

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)

_MODES = ("train", "training", "is_train", "is_training", "deterministic", "use_running_average")


def call_masked(function: Callable[..., Any], signature_of: Any, padded: Any, mask: Any) -> Any:
    """Call `function` with the mask where the signature of `signature_of` asks for it.

    `signature_of` may be the model's `forward`, for example.
    """
    inputs = masked_inputs(inspect.signature(signature_of).parameters.values(), padded, mask)
    return function(*inputs.args, **inputs.kwargs)


def masked_inputs(
    parameters: Iterable[inspect.Parameter], padded: Any, mask: Any, supplied: Collection[str] = ()
) -> ArgsKwargs:
    """Arrange a padded batch and its mask for a function with these parameters.

    The caller fills those that are named in `supplied`. A function without a place for the mask
    works on each position alone, and gets none.
    """
    parameters = list(parameters)
    if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
        parameters.insert(0, parameters[0])
    others = parameters[1:]
    place = _mask_parameter([x for x in others if x.name not in (*_MODES, *supplied)])
    if place is None:
        return ArgsKwargs((padded,), {})
    is_positional = place.kind in (place.POSITIONAL_ONLY, place.VAR_POSITIONAL)
    if place.kind is not place.KEYWORD_ONLY and place is others[0] and place.name != "mask":
        return ArgsKwargs((padded, mask), {})
    if not is_positional:
        return ArgsKwargs((padded,), {place.name: mask})
    return ArgsKwargs((padded, mask) if place is others[0] else (padded,), {})


def _mask_parameter(parameters: list[inspect.Parameter]) -> inspect.Parameter | None:
    """Choose the place for the mask among the parameters that follow the batch."""
    named = [x for x in parameters if is_mask_name(x.name) and not _is_setting(x)]
    best = min(named, key=lambda x: (x.name != "mask", "pad" not in x.name), default=None)
    first = parameters[0] if parameters else None
    if first is None or (best is not None and best.name == "mask"):
        return best
    if first.kind in POSITIONAL and first.default is first.empty:
        return first
    takes_one = first.kind in (*POSITIONAL, first.VAR_POSITIONAL) and not _is_setting(first)
    return best or (first if takes_one else None)


def _is_setting(parameter: inspect.Parameter) -> bool:
    return parameter.name != "mask" and isinstance(parameter.default, bool | int | float | str)


def is_mask_name(name: str) -> bool:
    """Tell whether a parameter or an input of this name may take the mask of the padding."""
    return name.endswith(("mask", "masks")) and "causal" not in name


class DeclaredInput(NamedTuple):
    """An input of a saved program or a functional model. `dtype` is in the framework's form."""

    name: str
    dtype: Any
    shape: Sequence[int | None]


def mask_position(declared: Sequence[DeclaredInput]) -> int:
    """Tell which of a program's two inputs is the mask. Where nothing tells, it is the second."""

    def evidence(position: int) -> tuple[bool, ...]:
        name, dtype, shape = declared[position]
        return tuple(shape[2:]) in ((), (1,)), is_mask_name(name), "bool" in str(dtype).lower()

    return max((1, 0), key=evidence)


def fitted_rank(mask: Any, declared: DeclaredInput) -> Any:
    """Give the mask a last axis of one, if the input declares that."""
    return mask[:, :, None] if tuple(declared.shape[2:]) == (1,) else mask


def cannot_pass_mask(container: Any, layer: Any) -> ShimError:
    return ShimError(
        f"A {_name(container)} can't pass the mask on to its {_name(layer)}. "
        "Write a model that takes (padded, mask), or wrap each layer alone."
    )


def _name(layer: Any) -> str:
    return layer if isinstance(layer, str) else type(layer).__name__
