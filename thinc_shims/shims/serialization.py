"""A shim's contents in a container, and the legacy formats of Thinc's own shims."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
from thinc.util import is_xp_array

from thinc_shims import values
from thinc_shims.arrays import aligned_copy, on
from thinc_shims.backend.contract import Backend
from thinc_shims.backend.tensors import input_spec
from thinc_shims.errors import LoadError, ShimError
from thinc_shims.framework import get_framework
from thinc_shims.storage import container, legacy

from .weights import SAVED, Weights

KIND = "shim"

# This starts the name of a tensor that is no variable, but a value inside the metadata.
ATTACHED = "#"

ContainerContents = tuple[str, dict[str, Any], dict[str, numpy.ndarray], dict[str, str]]


def contents(
    weights: Weights | None,
    config: dict[str, Any],
    inputs: Any,
    serialize: Callable[[Any], bytes] | None,
    with_code: bool,
) -> ContainerContents:
    """Return the arguments of `container.dumps` for a shim."""
    tensors: dict[str, numpy.ndarray] = {}
    aliases: dict[str, str] = {}

    def attach(value: Any) -> dict | None:
        if isinstance(value, bytes):
            tag, array = "blob", numpy.frombuffer(value, numpy.uint8)
        elif is_xp_array(value):
            tag, array = "array", value
        elif weights is not None and weights.backend.is_tensor(value):
            tag, array = "tensor", weights.backend.to_array(value)
        else:
            return None
        name = f"{ATTACHED}{len(tensors)}"
        tensors[name] = on(numpy, array)
        return {values.TAG: tag, "name": name}

    meta = dict.fromkeys(("framework", "class", "config", "architecture", "inputs", "extra"))
    meta.update(config=values.encode(config, "the shim's cfg", attach), frozen=[])
    if weights is None:
        return KIND, meta, tensors, aliases
    backend = weights.backend
    meta.update({"framework": backend.name, "class": type(backend.module).__name__})
    if serialize is not None:
        state = serialize(backend.module)
        if not isinstance(state, bytes):
            raise ShimError(f"serialize_model must return bytes, not {type(state).__name__}.")
        meta["architecture"] = {"kind": "callback", "state": attach(state)}
        return KIND, meta, tensors, aliases

    if (architecture := _architecture(backend, with_code)) is not None:
        meta["architecture"] = {key: attach(item) or item for key, item in architecture.items()}
    if inputs is None and backend.needs_example() and (example := backend.example()) is not None:
        inputs = input_spec(backend, example)
    meta["inputs"] = inputs
    meta["extra"] = values.encode(backend.extra_state(), "the model's extra state", attach)
    meta["frozen"] = [weights.slots[slot] for slot in weights.of_kind("frozen")]
    for path, slot in weights.paths.items():
        if weights.kinds[slot] not in SAVED:
            continue
        if path == weights.slots[slot]:
            tensors[path] = on(numpy, weights.read(slot))
        else:
            aliases[path] = weights.slots[slot]
    return KIND, meta, tensors, aliases


def _architecture(backend: Backend, with_code: bool) -> dict[str, Any] | None:
    if (recipe := backend.recipe()) is not None:
        return {"kind": "recipe", **recipe}
    return backend.architecture() if with_code or not backend.runs_saved_code else None


@dataclasses.dataclass(frozen=True)
class SavedShim:
    """What was saved of a shim, in any format."""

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
    """The function that gives a legacy format's ordered weights their paths in a built model."""

    def holding(self, arrays: Mapping[str, numpy.ndarray], **changes: Any) -> "SavedShim":
        return dataclasses.replace(self, tensors=arrays, read=arrays.__getitem__, **changes)


class LegacyReader:
    """A reader of what Thinc's own shim for one framework wrote."""

    def read(self, old: Any) -> SavedShim:
        """Convert one of the records of `storage.legacy`."""
        raise NotImplementedError

    def unpack(self, saved: SavedShim, backend: Backend | None, trusts_code: bool) -> SavedShim:
        """Take out any tensors that lie in the framework's own format.

        `backend` is the one that is to be loaded into, and None for an empty slot.
        """
        return saved


def read_bytes(data: Any) -> SavedShim:
    if isinstance(data, bytes | bytearray | memoryview) and container.is_container(data):
        return from_container(container.loads(data, KIND))
    old = legacy.read_legacy(data)
    return get_framework(old.framework).legacy_reader.read(old)


@contextlib.contextmanager
def read_file(path: str | Path) -> Iterator[SavedShim]:
    with open(path, "rb") as file:
        legacy_bytes = None if container.is_container(file.peek()) else file.read()
    if legacy_bytes is not None:
        yield read_bytes(legacy_bytes)
    else:
        with container.load(path, KIND) as opened:
            yield from_container(opened)


def from_container(opened: container.Container) -> SavedShim:
    return from_contents(opened.meta, opened.tensors, opened.aliases, opened.read)


def from_contents(
    meta: dict[str, Any],
    tensors: Mapping[str, Any],
    aliases: Mapping[str, str],
    read: Callable[[str], numpy.ndarray],
) -> SavedShim:
    """Undo `contents`. The values of `tensors` need only a shape and a dtype."""
    users: dict[str, dict] = {}

    def attached(item: dict, backend: Backend | None = None) -> Any:
        # Each use makes a copy, so a small file could fill the memory.
        if users.setdefault(item["name"], item) is not item or item["name"] in aliases:
            raise LoadError(f"The saved data uses {item['name']!r} twice. Save the model again.")
        array = read(item["name"])
        if item[values.TAG] == "blob":
            return array.tobytes()
        if item[values.TAG] == "tensor" and backend is not None:
            return backend.to_tensor(aligned_copy(array))
        return array.copy()

    def is_blob(item: Any) -> bool:
        return isinstance(item, dict) and item.get(values.TAG) == "blob"

    architecture = meta["architecture"] and {
        key: attached(item) if is_blob(item) else item for key, item in meta["architecture"].items()
    }
    return SavedShim(
        framework=meta["framework"],
        config=dict(values.decode(meta["config"], attached)),
        class_name=meta["class"],
        architecture=architecture,
        inputs=meta["inputs"],
        frozen=tuple(meta["frozen"]),
        tensors={key: info for key, info in tensors.items() if not key.startswith(ATTACHED)},
        aliases=aliases,
        read=read,
        extra=lambda backend: values.decode(meta["extra"], lambda item: attached(item, backend)),
    )
