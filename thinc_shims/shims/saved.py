"""A saved shim in one form, whether this package or one of Thinc's shims wrote it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy

from .. import values
from ..arrays import aligned_copy
from ..storage import container, legacy
from .backend import Backend
from .lookup import require
from .saving import ATTACHED, KIND


@dataclasses.dataclass(frozen=True)
class Saved:
    framework: str | None  # None for an empty slot.
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    class_name: str = "model"
    architecture: dict[str, Any] | None = None
    inputs: Any = None
    frozen: tuple[str, ...] = ()
    tensors: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # With shape and dtype.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    read: Callable[[str], numpy.ndarray] = dict[str, numpy.ndarray]().__getitem__
    extra: Callable[[Backend], Any] = lambda _backend: None
    unnamed: Callable[[Backend], Mapping[str, numpy.ndarray]] | None = None
    """For Keras's older formats, which give weights in order: their paths in a built model."""

    def holding(self, arrays: Mapping[str, numpy.ndarray], **changes: Any) -> "Saved":
        return dataclasses.replace(self, tensors=arrays, read=arrays.__getitem__, **changes)


def read_bytes(data: Any) -> Saved:
    if isinstance(data, bytes | bytearray | memoryview) and container.is_container(data):
        return from_container(container.loads(data, KIND))
    return _from_thinc(legacy.read_legacy(data))


@contextlib.contextmanager
def read_file(path: str | Path) -> Iterator[Saved]:
    with open(path, "rb") as file:
        older = None if container.is_container(file.peek()) else file.read()
    if older is not None:
        yield read_bytes(older)
    else:
        with container.load(path, KIND) as opened:
            yield from_container(opened)


def from_container(opened: container.Container) -> Saved:
    def attached(item: dict, backend: Backend | None = None) -> Any:
        array = opened.read(item["name"])
        if item[values.TAG] == "blob":
            return array.tobytes()
        if item[values.TAG] == "tensor" and backend is not None:
            return backend.to_tensor(aligned_copy(array))
        return array.copy()

    def is_blob(item: Any) -> bool:
        return isinstance(item, dict) and item.get(values.TAG) == "blob"

    meta = opened.meta
    architecture = meta["architecture"] and {
        key: attached(item) if is_blob(item) else item for key, item in meta["architecture"].items()
    }
    return Saved(
        framework=meta["framework"],
        config=dict(values.decode(meta["config"], attached)),
        class_name=meta["class"],
        architecture=architecture,
        inputs=meta["inputs"],
        frozen=tuple(meta["frozen"]),
        tensors={key: info for key, info in opened.tensors.items() if not key.startswith(ATTACHED)},
        aliases=opened.aliases,
        read=opened.read,
        extra=lambda backend: values.decode(meta["extra"], lambda item: attached(item, backend)),
    )


def _from_thinc(old: Any) -> Saved:
    if isinstance(old, legacy.TorchState):
        return Saved("torch", old.config, architecture={"kind": "callback", "state": old.state})
    if isinstance(old, legacy.TorchScript):
        architecture = {"kind": "torchscript", "program": old.program, "with_weights": True}
        return Saved("torch", old.config, architecture=architecture)
    older = require("keras", "keras.older")
    if isinstance(old, legacy.KerasH5):
        return Saved(
            "keras",
            architecture={"kind": "h5", "data": old.data},
            unnamed=lambda backend: older.from_h5(backend, old.data),
        )
    return Saved(
        "keras",
        architecture={"kind": "recipe", "name": old.name, "args": [], "kwargs": {}},
        unnamed=lambda backend: older.from_list(backend, old.weights),
    )
