"""A checkpoint's contents: a record for each object by its path, and the tensors that they name."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy
from thinc.util import is_xp_array

from thinc_shims import values
from thinc_shims.arrays import Array, on
from thinc_shims.errors import ShimError, check_version
from thinc_shims.shims.base_weights import digest_of
from thinc_shims.storage.container import Container
from thinc_shims.storage.manifest import DTYPES, TensorInfo

KIND = "checkpoint"
VERSION = 2  # The newest. A file gets the oldest version whose readers take all of it.

Record = dict[str, Any]


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def label(key: Hashable) -> str:
    """Turn a dict's key into one step of a path. No two keys get the same one."""
    text = key if isinstance(key, str) else repr(key)
    for char in "%/#[":
        text = text.replace(char, f"%{ord(char):02X}")
    return text if isinstance(key, str) and key else f"[{text}]"


class Writer:
    """The records and tensors of a checkpoint that is being saved."""

    def __init__(self, copy: bool, base: set[Any] | None = None) -> None:
        """Start empty. Without `copy` the tensors are views, valid until training goes on.

        `base` has the identities of the weights to leave out, and is None if all are to be saved.
        """
        self.base = base or set()
        self.omits_base = base is not None
        self.left_out: dict[str, Record] = {}
        self.objects: dict[str, Record] = {}
        self.links: dict[str, str] = {}
        self.tensors: dict[str, numpy.ndarray] = {}
        self.aliases: dict[str, str] = {}
        self.weights: dict[Any, list[str]] = collections.defaultdict(list)  # By optimizer key.
        self.owners: dict[int, str] = {}  # The path of each shim that isn't ours, by its id.
        self.has_other_weights = False  # Whether some are those of `use_params`.
        self.version = 1
        self._copy = copy
        self._first: dict[int, tuple[str, Any]] = {}

    def meta(self) -> Record:
        meta = {"version": self.version, "objects": self.objects, "links": self.links}
        return {**meta, "left_out": self.left_out} if self.left_out else meta

    def leave_out(self, name: str, array: Array) -> str:
        """Record a weight's digest in place of its value."""
        self._check_free(name)
        self.version = max(self.version, 2)
        form = {"dtype": array.dtype.name, "shape": list(array.shape)}
        self.left_out[name] = {**form, "digest": digest_of(array)}
        return name

    def _check_free(self, name: str) -> None:
        if name in self.tensors or name in self.aliases or name in self.left_out:
            raise ShimError(f"Can't save {name!r}: two weights have that path. Rename one.")

    def tensor(self, name: str, array: Array, identity: Any = None) -> str:
        """Store an array, unless that array or `identity` is stored under another name."""
        self._check_free(name)
        identity = array if identity is None else identity
        first, _ = self._first.setdefault(id(identity), (name, identity))
        if first != name:
            self.aliases[name] = first
        else:
            host = on(numpy, array)
            self.tensors[name] = host.copy() if self._copy and host is array else host
        return name

    def share(self, name: str, identity: Any) -> None:
        """Have the tensor `name` stand for `identity` too, which has the same values."""
        self._first.setdefault(id(identity), (name, identity))

    def value(self, path: str, value: Any) -> Any:
        """Encode plain data as JSON, with its arrays and bytes as tensors."""
        names = (f"{path}#{number}" for number in itertools.count())

        def attach(item: Any) -> Record | None:
            if isinstance(item, collections.deque):
                inside = values.encode(list(item), repr(path), attach)
                return {values.TAG: "deque", "value": inside, "maxlen": item.maxlen}
            if type(item) is bytes:
                name = self.tensor(next(names), numpy.frombuffer(item, numpy.uint8))
                return {values.TAG: "blob", "name": name}
            if is_xp_array(item):
                return {values.TAG: "array", "name": self.tensor(next(names), item)}
            return None

        return values.encode(value, repr(path), attach)


class Reader:
    """The records and tensors of an open checkpoint file."""

    def __init__(self, opened: Container) -> None:
        check_version("The checkpoint", opened.meta["version"], VERSION)
        self.objects: dict[str, Record] = opened.meta["objects"]
        self.links: dict[str, str] = opened.meta["links"]
        self.left_out: dict[str, Record] = opened.meta.get("left_out", {})
        self.read: Callable[[str], numpy.ndarray] = opened.read
        self._opened = opened

    def info(self, name: str) -> Any:
        """Return a tensor's shape and dtype."""
        if (absent := self.left_out.get(name)) is not None:
            return TensorInfo(tuple(absent["shape"]), DTYPES[absent["dtype"]])
        return self._opened.tensors[self.first(name)]

    def digest(self, name: str) -> str:
        """Return the digest of a tensor, whether that is stored or left out."""
        absent = self.left_out.get(name)
        return digest_of(self.read(name)) if absent is None else absent["digest"]

    def first(self, name: str) -> str:
        """Return the name under which a tensor, or an alias of it, is stored."""
        return self._opened.aliases.get(name, name)

    def value(self, data: Any) -> Any:
        # What was one object is read once, so that many references can't fill the memory.
        @functools.cache
        def read(tag: str, name: str) -> Any:
            return self.read(name).tobytes() if tag == "blob" else self.read(name)

        def attached(item: Record) -> Any:
            if item[values.TAG] == "deque":
                return collections.deque(values.decode(item["value"], attached), item["maxlen"])
            return read(item[values.TAG], self.first(item["name"]))

        return values.decode(data, attached)
