"""The state that Thinc's torch shims wrote, and that `serialize_model` callbacks write."""

import dataclasses
import io
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch

from thinc_shims.backend.contract import Backend
from thinc_shims.errors import LoadError
from thinc_shims.shims.serialization import LegacyReader, SavedShim
from thinc_shims.storage.legacy import TorchState

from ._compat import hidden_changes, plain_path
from .backend import TorchScriptBackend
from .loading import plain_metadata
from .tensors import default_device, to_array


def call_deserialize(deserialize: Callable[..., Any], module: Any, state: bytes) -> Any:
    """Call a `deserialize_model` callback, and return the model that it gives."""
    first = None if module is None else next(module.parameters(), None)
    device = default_device() if first is None else first.device
    tensors = () if module is None else (*module.parameters(), *module.buffers())
    with hidden_changes([x for x in tensors if not torch.nn.parameter.is_lazy(x)]):
        result = deserialize(module, state, device)
    if not isinstance(result, torch.nn.Module):
        raise LoadError(f"deserialize_model must return the model, not {result!r:.80}.")
    return result


class TorchReader(LegacyReader):
    """The reader of the bytes of Thinc's `PyTorchShim` and `TorchScriptShim`."""

    def read(self, old: Any) -> SavedShim:
        architecture: dict[str, Any]
        if isinstance(old, TorchState):
            architecture = {"kind": "callback", "state": old.state}
        else:
            architecture = {"kind": "torchscript", "program": old.program, "with_weights": True}
        return SavedShim(old.framework, old.config, architecture=architecture)

    def unpack(self, saved: SavedShim, backend: Backend | None, trusts_code: bool) -> SavedShim:
        architecture = saved.architecture or {"kind": None}
        if architecture["kind"] == "torchscript" and not trusts_code:
            if backend is None or architecture.get("with_weights"):
                raise LoadError(
                    "The data is a TorchScript program, and loading it runs its code. If you trust "
                    "it, load it into TorchScriptWrapper_v1()."
                )
        elif architecture["kind"] == "callback" or architecture.get("with_weights"):
            return _with_tensors(saved)
        return saved


READER = TorchReader()


def _with_tensors(saved: SavedShim) -> SavedShim:
    """Return the same data, with the tensors taken out of torch's own format."""
    architecture = saved.architecture or {}
    if architecture["kind"] == "callback":
        state = _state_dict(architecture["state"])
        saved = dataclasses.replace(saved, architecture=None)
    else:
        _check_archive(architecture["program"])
        state = TorchScriptBackend.rebuild(architecture).state_dict()
    extra = {
        key: value
        for key, value in state.items()
        if not isinstance(value, torch.Tensor) or value.is_quantized
    }
    arrays = {plain_path(key): to_array(value) for key, value in state.items() if key not in extra}
    record = plain_metadata(state)
    return saved.holding(arrays, extra=lambda _backend: extra, record=lambda _backend: record)


def _check_archive(data: bytes) -> None:
    """Check the sizes and checksums in a zip archive, which torch writes but doesn't read."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        # A program's source is compressed, and its tensors are not.
        if sum(member.file_size for member in members) > len(data) + 2**28:
            raise LoadError("The data declares far more content than it holds. Save it again.")
        # Since 2.5, torch can be told to leave the checksums as zeros.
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
