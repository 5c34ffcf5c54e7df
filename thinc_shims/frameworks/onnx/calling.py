"""Matching the arguments of a call with a graph's inputs, by position or by name."""

from typing import Any

import numpy
from thinc.types import ArgsKwargs

from thinc_shims.arrays import check_integers, is_float
from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.masks import DeclaredInput, fitted_rank, mask_position
from thinc_shims.errors import ShimError, listed
from thinc_shims.strings import STRING, decoded, dtype_name

from .model import OnnxModel

# Hugging Face's exports ask for the segment of each piece, which in a single text is 0.
SEGMENTS = "token_type_ids"


def feed_of(model: OnnxModel, inputs: ArgsKwargs, mode: Mode) -> dict[str, numpy.ndarray]:
    """Return each input by its name, in the type that the graph declares."""
    declared = {each.name: each for each in (*model.inputs, *model.optional)}
    given = _masked(model.inputs, *inputs.args) if mode.masked else bound(model, inputs)
    return {name: _converted(value, declared[name]) for name, value in given.items()}


def bound(model: OnnxModel, inputs: ArgsKwargs) -> dict[str, Any]:
    """Give each argument the name of its input."""
    needed = [each.name for each in model.inputs]
    known = {*needed, *(each.name for each in model.optional)}
    given = dict(zip(needed, inputs.args, strict=False))
    if len(inputs.args) > len(needed):
        problem = f"got {len(inputs.args)} arrays"
    elif twice := [name for name in inputs.kwargs if name in given]:
        problem = f"got {listed(twice)} twice"
    elif unknown := [name for name in inputs.kwargs if name not in known]:
        problem = f"not {listed(unknown)}"
    elif missing := [name for name in needed if name not in given and name not in inputs.kwargs]:
        problem = f"didn't get {listed(missing)}"
    else:
        return given | inputs.kwargs
    raise ShimError(f"The model takes {listed(needed)}, and {problem}.")


def masked_places(inputs: list[DeclaredInput]) -> tuple[DeclaredInput, DeclaredInput | None, bool]:
    """Return the input for a padded batch, any for its mask, and whether there are segments."""
    own = [each for each in inputs if each.name != SEGMENTS]
    if len(own) not in (1, 2):
        raise ShimError(
            f"The model takes {listed([each.name for each in inputs])}, and wrap_sequences gives "
            "only a batch and its mask. Use wrap."
        )
    has_segments = len(own) < len(inputs)
    place = own.pop(mask_position(own)) if len(own) == 2 else None
    return own[0], place, has_segments


def _masked(inputs: list[DeclaredInput], padded: Any, mask: Any) -> dict[str, Any]:
    batch, place, has_segments = masked_places(inputs)
    is_column = len(batch.shape) == 2 and padded.shape[2:] == (1,)
    given = {batch.name: padded[:, :, 0] if is_column else padded}
    if place is not None:
        given[place.name] = fitted_rank(mask, place)
    if has_segments:
        given[SEGMENTS] = numpy.zeros(mask.shape, "int64")
    return given


def _converted(value: Any, declared: DeclaredInput) -> numpy.ndarray:
    array, name = numpy.asarray(value), f"The input {declared.name!r}"
    if array.dtype == declared.dtype:
        return decoded(array) if array.dtype == STRING else array
    if declared.dtype == STRING or (array.dtype.kind not in "biu" and not is_float(array.dtype)):
        wanted, given = map(dtype_name, (declared.dtype, array.dtype))
        raise ShimError(f"{name} must be an array of {wanted}, not of {given}.")
    check_integers(array, declared.dtype, name)
    with numpy.errstate(invalid="ignore"):
        converted = array.astype(declared.dtype)
    if not is_float(declared.dtype) and (converted != array).any():
        raise ShimError(f"{name} has values that the model's type, {declared.dtype}, can't hold.")
    return converted
