"""Reading an ONNX file with its external data, and checking a graph that came as bytes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper as external

from thinc_shims.errors import LoadError
from thinc_shims.limits import MAX_ONNX_BYTES

_POINTER = b"version https://git-lfs"


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Return the graph in a file, with the weights that lie in other files beside it."""
    path = Path(path).expanduser()
    _check_size(path.stat().st_size, path)
    data = path.read_bytes()
    model = _parsed(data, repr(str(path)))
    if not (tensors := list(_external_tensors(model))):
        return data
    try:
        places = [external.ExternalDataInfo(tensor) for tensor in tensors]
        sizes = [x.length or (path.parent / x.location).stat().st_size for x in places]
        _check_size(len(data) + sum(sizes), path)
        for tensor, place in zip(tensors, places, strict=True):
            external.load_external_data_for_tensor(tensor, _folder_of(path, tensor, place.location))
            tensor.ClearField("data_location")  # Older releases of onnx leave these to the caller.
            tensor.ClearField("external_data")
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise LoadError(f"Can't read the external data of {str(path)!r}: {error}") from error
    return model.SerializeToString()


def _folder_of(path: Path, tensor: onnx.TensorProto, location: str) -> str:
    """Return the folder of a tensor's data, which onnx doesn't let it leave.

    In the Hugging Face cache, the model and its data are both links into one other folder.
    """
    data, folder = (path.parent / location).resolve(), path.resolve().parent
    if not path.is_symlink() or data.parent != folder:
        return str(path.parent)
    next(x for x in tensor.external_data if x.key == "location").value = data.name
    return str(folder)


def _check_size(size: int, path: Path) -> None:
    if size > MAX_ONNX_BYTES:
        raise LoadError(f"{str(path)!r} takes {size:,} bytes, and the limit is {MAX_ONNX_BYTES:,}.")


def self_contained(data: bytes) -> onnx.ModelProto:
    """Parse a graph. Refuse one for which onnxruntime would open other files."""
    model = _parsed(data, "The data")
    for tensor in _external_tensors(model):
        raise LoadError(
            f"The graph keeps {tensor.name!r} in another file, which is read only when wrap is "
            "given the model's path."
        )
    return model


def _parsed(data: bytes, what: str) -> onnx.ModelProto:
    if data.startswith(_POINTER):
        raise LoadError(f"{what} is a Git LFS pointer. Fetch the model with: git lfs pull")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise LoadError(f"{what} is no ONNX model, or has been cut short.") from None
    if not model.graph.output:
        raise LoadError(f"{what} is no ONNX model: it holds no graph that has an output.")
    return model


def _external_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Look everywhere, since onnx's own search passes over sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        if external.uses_external_data(message):
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(item)
