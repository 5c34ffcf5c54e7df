"""The state that Thinc's torch shims wrote, and that `serialize_model` callbacks write."""

import dataclasses
import io
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from thinc.util import get_torch_default_device

from ...errors import LoadError
from ..saved import Saved
from ..weights import Weights
from .contents import plain_path
from .script import TorchScriptBackend
from .tensors import to_array


def call_deserialize(deserialize: Callable[..., Any], module: Any, state: bytes) -> Any:
    first = None if module is None else next(module.parameters(), None)
    device = get_torch_default_device() if first is None else first.device
    # The callback is the user's, and may fail after it has changed some weights.
    tensors = () if module is None else (*module.parameters(), *module.buffers())
    before = [(each, each.data.clone()) for each in tensors if not torch.nn.parameter.is_lazy(each)]
    try:
        result = deserialize(module, state, device)
        if not isinstance(result, torch.nn.Module):
            raise LoadError(f"deserialize_model must return the model, not {result!r:.80}.")
    except BaseException:
        for tensor, value in before:
            tensor.data = value
        raise
    return result


def with_tensors(saved: Saved, weights: Weights | None) -> Saved:
    """The same data, with the tensors taken out of torch's own format."""
    architecture = saved.architecture or {}
    if architecture["kind"] == "callback":
        state = _state_dict(architecture["state"])
        saved = dataclasses.replace(saved, architecture=None)
    else:
        _check_archive(architecture["program"])
        state = TorchScriptBackend.rebuild(architecture).state_dict()
    extra_keys = set() if weights is None else set(weights.backend.extra_state() or ())
    extra = {
        key: value
        for key, value in state.items()
        if key in extra_keys or not isinstance(value, torch.Tensor)
    }
    arrays = {plain_path(key): to_array(value) for key, value in state.items() if key not in extra}
    return saved.holding(arrays, extra=lambda _backend: extra)


def _check_archive(data: bytes) -> None:
    """torch writes checksums into its zip archive, but doesn't read them."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        # A program's source is compressed, and its tensors are not.
        if sum(member.file_size for member in members) > len(data) + 2**28:
            raise LoadError("The data declares far more content than it holds. Save it again.")
        # Since 2.5, torch can be told to leave them as zeros.
        if all(member.CRC or not member.file_size for member in members) and archive.testzip():
            raise LoadError("The data is damaged: a checksum is wrong. Restore an intact copy.")


def _state_dict(data: bytes) -> Mapping[str, Any]:
    if data.startswith(b"PK"):
        _check_archive(data)
    advice = (
        "The data is not a plain torch state dict. If a serialize_model callback wrote it, pass "
        "the deserialize_model callback that goes with it to PyTorchWrapper_v3."
    )
    try:
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        raise LoadError(advice) from error
    if not isinstance(state, Mapping):
        raise LoadError(advice)
    return state
