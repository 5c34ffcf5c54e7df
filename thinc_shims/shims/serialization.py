"""A shim's contents in a container, and the legacy formats of Thinc's own shims."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
from thinc.util import is_xp_array

from thinc_shims import values
from thinc_shims.arrays import aligned_copy, on
from thinc_shims.backend.contract import SAVED, Backend
from thinc_shims.backend.lookup import internals_of
from thinc_shims.backend.tensors import input_spec
from thinc_shims.errors import LoadError, ShimError
from thinc_shims.framework import get_framework
from thinc_shims.storage import container, legacy
from thinc_shims.storage.manifest import TensorInfo

from .base_weights import digest_of
from .slots import Slot
from .weights import Weights

KIND = "shim"

# This starts the name of a tensor that is no variable, but a value inside the metadata.
ATTACHED = "#"

_EXTRA = "the model's extra state"

ContainerContents = tuple[str, dict[str, Any], dict[str, numpy.ndarray], dict[str, str]]


def contents(
    weights: Weights | None,
    config: dict[str, Any],
    inputs: Any,
    serialize: Callable[[Any], bytes] | None,
    with_code: bool,
    *,
    with_variables: bool = False,
    unread: Collection[Slot] = (),
) -> ContainerContents:
    """Return the arguments of `container.dumps` for a shim.

    What `serialize` returns is stored in place of the variables, or `with_variables` beside them.
    The variables in `unread` stay on their device, since the caller won't store them.
    """
    tensors: dict[str, numpy.ndarray] = {}
    aliases: dict[str, str] = {}

    def store(array: numpy.ndarray) -> str:
        tensors[name := f"{ATTACHED}{len(tensors)}"] = array
        return name

    attach = functools.partial(_attach, weights, store)
    attach_object = functools.partial(_attach_object, weights, store)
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
        if not with_variables:
            meta["architecture"] = {"kind": "callback", "state": attach(state)}
            return KIND, meta, tensors, aliases
        meta["callback"] = callback = {"state": attach(state), "has_extra": True}

    if (architecture := _architecture(backend, with_code)) is not None:
        meta["architecture"] = {key: attach(item) or item for key, item in architecture.items()}
    elif (obstacle := weights.internals.obstacle_to_rebuilding()) is not None:
        meta["obstacle"] = obstacle
    if inputs is None and backend.needs_example() and (example := backend.example()) is not None:
        inputs = input_spec(backend, example)
    meta["inputs"] = inputs
    extra, record = weights.internals.state_hooks().save()
    weights.refresh()
    try:
        meta["extra"] = values.encode(extra, _EXTRA, attach_object)
        if record is not None:
            meta["hooks"] = values.encode(record, _EXTRA, attach_object)
    except ShimError:
        if serialize is None:
            raise
        callback["has_extra"] = False  # The callback is there to save such state.
    meta["frozen"] = [weights.slots[slot] for slot in weights.of_kind("frozen")]
    for path, slot in weights.paths.items():
        if weights.kinds[slot] not in SAVED:
            continue
        if path == weights.slots[slot]:
            tensors[path] = weights.read(slot) if slot in unread else on(numpy, weights.read(slot))
        else:
            aliases[path] = weights.slots[slot]
    return KIND, meta, tensors, aliases


def outline(weights: Weights, config: dict[str, Any], inputs: Any) -> bytes | None:
    """Return a shim's bytes without the variables' values, or None if they'd fill no empty slot."""
    kind, meta, tensors, aliases = contents(
        weights, config, inputs, None, False, unread=weights.slots
    )
    if meta["architecture"] is None:
        return None
    attached = {name: tensors.pop(name) for name in list(tensors) if name.startswith(ATTACHED)}
    meta["outline"] = {
        "variables": {path: [x.dtype.name, list(x.shape)] for path, x in tensors.items()},
        "aliases": aliases,
    }
    return container.dumps(kind, meta, attached, {}, version=version_of(meta))


def read_outline(data: bytes) -> "SavedShim":
    """Undo `outline`. The variables can't be read, since they are to keep their first values."""
    opened = container.loads(data, KIND)
    variables = {
        path: TensorInfo(tuple(shape), values.numeric_dtype(dtype))
        for path, (dtype, shape) in opened.meta["outline"]["variables"].items()
    }
    saved = from_contents(opened.meta, variables, opened.meta["outline"]["aliases"], opened.read)
    return dataclasses.replace(saved, is_outline=True)


def version_of(meta: dict[str, Any]) -> int:
    """Return the oldest format version that holds this metadata.

    A reader of version 1 would silently drop what a model's own code or a callback has saved.
    """
    record = meta.get("hooks") or {}
    return 2 if "callback" in meta or "keys" in record or record.get("layers") else 1


def _attach(
    weights: Weights | None, store: Callable[[numpy.ndarray], str], value: Any
) -> dict | None:
    """Tag a value that is no plain data. `store` takes any array in it, and gives it a name."""
    if isinstance(value, bytes):
        tag, array = "blob", numpy.frombuffer(value, numpy.uint8)
    elif is_xp_array(value):
        tag, array = "array", value
    elif weights is not None and weights.backend.is_tensor(value):
        tag, array = "tensor", weights.backend.to_array(value)
    else:
        return None
    return {values.TAG: tag, "name": store(on(numpy, array))}


def _attach_object(weights: Any, store: Callable[[numpy.ndarray], str], value: Any) -> dict | None:
    """Encode an array, a tensor, or one of the framework's own values, such as a type."""
    if (reduced := weights.internals.state_hooks().reduce(value)) is None:
        return _attach(weights, store, value)
    parts = values.encode(reduced[1], _EXTRA, functools.partial(_attach_object, weights, store))
    return {values.TAG: "object", "kind": reduced[0], "parts": parts}


def holds(weights: Weights, saved: "SavedShim") -> bool:
    """Tell whether a model has the very variables and extra state that were saved."""

    def encoded(extra: Any) -> Any:
        return values.encode(extra, _EXTRA, functools.partial(_attach_object, weights, digest_of))

    paths = weights.saved_paths()
    if paths.keys() != {*saved.tensors, *saved.aliases} or any(
        digest_of(weights.read(slot)) != digest_of(saved.read(saved.aliases.get(path, path)))
        for path, slot in paths.items()
    ):
        return False
    extra, _ = weights.internals.state_hooks().save()
    return encoded(extra) == encoded(saved.extra(weights.backend))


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
    extra_keys: Collection[str] = ()
    obstacle: str | None = None
    """Why there is no architecture, if one part of the model is the cause."""
    record: Callable[[Backend], Any] = lambda _backend: None
    """The function that gives the record of `StateHooks.save`."""
    callback: bytes | None = None
    """What `serialize_model` returned, where it was saved beside the variables."""
    has_extra: bool = True
    """Whether there is extra state. Plain arrays have none, and a callback may stand in."""
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The digest of each of `tensors` that the data leaves to the model. See `loading.on_base`."""
    is_outline: bool = False
    """Whether the data has only the types and shapes of `tensors`."""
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
        if item[values.TAG] == "object" and backend is not None:
            parts = decoded(item["parts"], backend)
            return internals_of(backend).state_hooks().rebuild(item["kind"], parts)
        # Each use makes a copy, so a small file could fill the memory.
        if users.setdefault(item["name"], item) is not item or item["name"] in aliases:
            raise LoadError(f"The saved data uses {item['name']!r} twice. Save the model again.")
        array = read(item["name"])
        if item[values.TAG] == "blob":
            return array.tobytes()
        if item[values.TAG] == "tensor" and backend is not None:
            return backend.to_tensor(aligned_copy(array))
        return array.copy()

    def decoded(data: Any, backend: Backend) -> Any:
        return values.decode(data, lambda item: attached(item, backend))

    def is_blob(item: Any) -> bool:
        return isinstance(item, dict) and item.get(values.TAG) == "blob"

    architecture = meta["architecture"] and {
        key: attached(item) if is_blob(item) else item for key, item in meta["architecture"].items()
    }
    callback = meta.get("callback")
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
        extra=functools.partial(decoded, meta["extra"]),
        extra_keys=meta["extra"] if isinstance(meta["extra"], dict) else (),
        obstacle=meta.get("obstacle"),
        record=functools.partial(decoded, meta.get("hooks")),
        callback=callback and attached(callback["state"]),
        has_extra=not callback or callback["has_extra"],
    )
