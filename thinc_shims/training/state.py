"""Copies of the weights and gradients of a whole tree."""

from thinc.model import Model

from ..arrays import FLOAT32, Array, is_float, module_of
from ..shims.weights import PARAMETERS
from .tree import Member, members


def parameters(model: Model) -> dict[str, Array]:
    """A copy of each weight, frozen ones included. A shared weight appears once."""
    return {member.path: _copy(member.value) for member in members(model, PARAMETERS)}


def gradients(model: Model) -> dict[str, Array]:
    """A copy of each weight's gradient since the last step, and zeros where there is none."""
    return {member.path: _copy(_gradient(member)) for member in members(model, PARAMETERS)}


def _gradient(member: Member) -> Array:
    gradient = member.gradient()
    return module_of(member.value).zeros_like(member.value) if gradient is None else gradient


def _copy(array: Array) -> Array:
    narrow = is_float(array.dtype) and array.dtype.itemsize < FLOAT32.itemsize
    return array.astype(FLOAT32 if narrow else array.dtype, order="C")
