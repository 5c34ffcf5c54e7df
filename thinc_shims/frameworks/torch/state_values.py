"""The values other than plain tensors that torch's own modules put into a state dict."""

from collections.abc import Callable
from typing import Any

import torch

from thinc_shims.errors import LoadError

from . import _compat

_CONSTANTS = (torch.dtype, torch.qscheme, torch.layout)

# The packed weights of quantized layers. Data can't make an object of any other class.
_PACKED = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")


def reduce(value: Any) -> tuple[str, Any] | None:
    """Return a value's kind and its parts, or None if it is none of these."""
    if isinstance(value, _CONSTANTS):
        return "constant", str(value).removeprefix("torch.")
    if isinstance(value, torch.Size):
        return "size", list(value)
    if isinstance(value, torch.device):
        return "device", str(value)
    if isinstance(value, torch.ScriptObject):
        state = value.__getstate__()
        return ("packed", state) if state[1].startswith(_PACKED) else None
    if not isinstance(value, torch.Tensor) or not value.is_quantized:
        return None
    if value.qscheme() == torch.per_tensor_affine:
        scaling = [value.q_scale(), value.q_zero_point()]
    else:
        scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
        scaling = [scales, zeros, value.q_per_channel_axis()]
    return "quantized", [value.dtype, list(value.shape), value.int_repr(), scaling]


def _constant(name: str) -> Any:
    found = vars(torch).get(name)
    if not isinstance(found, _CONSTANTS):
        raise LoadError(f"The data names torch.{name}, which this version of torch lacks.")
    return found


def _packed(state: Any) -> Any:
    if not state[1].startswith(_PACKED):
        raise LoadError(f"The data holds a {state[1]}, which is not the weights of a layer.")
    made = torch.ScriptObject.__new__(torch.ScriptObject)
    made.__setstate__(state)
    return made


def _quantized(parts: Any) -> torch.Tensor:
    dtype, shape, integers, scaling = parts
    tensor = _compat.empty_quantized(shape, dtype, *scaling)
    raw = integers.cpu().contiguous().flatten().view(torch.uint8)
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    if len(raw) != len(memory):
        raise LoadError(f"The data has {len(raw)} bytes for a {dtype} tensor of shape {shape}.")
    memory[:] = raw
    return tensor


MAKERS: dict[str, Callable[[Any], Any]] = {
    "constant": _constant,
    "size": torch.Size,
    "device": torch.device,
    "packed": _packed,
    "quantized": _quantized,
}
