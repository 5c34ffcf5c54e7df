"""The frameworks' tensors inside plain data, and the contract of a framework's savers."""

import collections
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy
from thinc.util import is_xp_array

from thinc_shims import values
from thinc_shims.arrays import Array, aligned_copy
from thinc_shims.framework import imported_frameworks

from .plain import PlainValue, has_identity, is_plain_data
from .plan import Child, Part, RestorePlan, check_shape, refusal
from .records import Reader, Record, Writer, label
from .savers import with_saver

_SEQUENCES = (list, tuple, collections.deque)


class FrameworkSavers:
    """What a checkpoint knows of one framework's tensors, models and optimizers."""

    def part(self, child: Child, path: str) -> Part | None:
        """Return the part for one of its objects that is no tensor, and None for any other."""
        return None

    def settle(self) -> None:
        """Wait for passes that are still running, which change statistics and random state."""

    def is_tensor(self, obj: Any) -> bool:
        raise NotImplementedError

    def is_variable(self, tensor: Any) -> bool:
        """Tell whether a tensor is restored in place, and not replaced."""
        return False

    def to_array(self, tensor: Any) -> Array:
        raise NotImplementedError

    def shape(self, tensor: Any) -> tuple[int, ...]:
        """Return the shape of the tensor's array."""
        return tuple(tensor.shape)

    def traits(self, tensor: Any) -> Record:
        """Return, as JSON data, what the tensor's array doesn't show."""
        return {}

    def to_tensor(self, array: numpy.ndarray, traits: Record, like: Any) -> Any:
        """Make a tensor, on the device of `like` unless that is None. It may keep the array."""
        raise NotImplementedError

    def assign(self, variable: Any, array: numpy.ndarray) -> None:
        raise NotImplementedError


def framework_savers() -> dict[str, FrameworkSavers]:
    return {each.name: each.savers for each in imported_frameworks() if each.savers}


def savers_of(obj: Any) -> tuple[str, FrameworkSavers] | None:
    """Return the name and the savers of a tensor's framework, and None for any other object."""
    if type(obj).__module__ in ("builtins", "numpy"):
        return None
    return next((pair for pair in framework_savers().items() if pair[1].is_tensor(obj)), None)


def is_data(value: Any, depth: int = 0) -> bool:
    """Tell whether a value is plain data but for tensors that no registered saver accepts."""
    if is_plain_data(value, depth):
        return True
    if depth > values.MAX_DEPTH:
        return False
    if isinstance(value, dict):
        return is_plain_data(list(value)) and all(is_data(x, depth + 1) for x in value.values())
    if isinstance(value, list | collections.deque) or type(value) is tuple:
        return all(is_data(item, depth + 1) for item in value)
    return savers_of(value) is not None and with_saver(value, "") is None


@dataclasses.dataclass(frozen=True, eq=False)
class SavedTensor:
    savers: FrameworkSavers
    array: numpy.ndarray
    traits: Record

    def made(self, like: Any = None) -> Any:
        """Make the tensor, on the device of `like` if that is one of the same framework."""
        like = like if self.savers.is_tensor(like) else None
        return self.savers.to_tensor(aligned_copy(self.array), self.traits, like)


def encode(writer: Writer, path: str, value: Any) -> Any:
    """Encode data that may hold a framework's tensors, which `Writer.value` doesn't take."""
    names = (f"{path}#{number}" for number in itertools.count())

    def attach(item: Any) -> Record | None:
        if isinstance(item, collections.deque):
            inside = values.encode(list(item), repr(path), attach)
            return {values.TAG: "deque", "value": inside, "maxlen": item.maxlen}
        if type(item) is bytes or is_xp_array(item):
            return writer.value(next(names), item)
        if (found := savers_of(item)) is None:
            return None
        framework, savers = found
        name = writer.tensor(next(names), savers.to_array(item), item)
        return {values.TAG: "tensor", "name": name, "of": framework, **savers.traits(item)}

    return values.encode(value, repr(path), attach)


def decode(reader: Reader, path: str, data: Any) -> Any:
    """Undo `encode`, but give a `SavedTensor` for each tensor."""
    arrays: dict[str, numpy.ndarray] = {}  # Many references to one must not fill the memory.

    def attached(item: Record) -> Any:
        if item[values.TAG] == "deque":
            return collections.deque(values.decode(item["value"], attached), item["maxlen"])
        if item[values.TAG] != "tensor":
            return reader.value(item)
        if (savers := framework_savers().get(item["of"])) is None:
            raise refusal(path, f"it holds a tensor of {item['of']!r}. Import that first")
        if (name := reader.first(item["name"])) not in arrays:
            arrays[name] = reader.read(name)
        return SavedTensor(savers, arrays[name], item)

    return values.decode(data, attached)


def made(saved: Any, like: Any = None) -> Any:
    """Make each tensor in what `decode` gave."""
    if isinstance(saved, SavedTensor):
        return saved.made(like)
    if isinstance(saved, dict):
        return {key: made(item, like) for key, item in saved.items()}
    if isinstance(saved, _SEQUENCES):
        return _like(saved, [made(item, like) for item in saved])
    return saved


def _like(sequence: Any, items: list[Any]) -> Any:
    is_deque = isinstance(sequence, collections.deque)
    return collections.deque(items, sequence.maxlen) if is_deque else type(sequence)(items)


def check_fits(path: str, saved: Array, own: Array) -> None:
    """Refuse an array that can't take the place of `own` as it is."""
    check_shape(path, saved.shape, own.shape)
    if saved.dtype.name != own.dtype.name:
        raise refusal(path, f"saved as {saved.dtype}, but here it is {own.dtype}")


def _is_variable(obj: Any) -> bool:
    return (found := savers_of(obj)) is not None and found[1].is_variable(obj)


def _is_table(value: Any) -> bool:
    """Tell whether a value is a dict of nothing but tensors, as a model's weights are."""
    if not isinstance(value, dict) or not value:
        return False
    return all(isinstance(x, SavedTensor) or savers_of(x) or _is_table(x) for x in value.values())


class TensorValue(PlainValue):
    """A tensor, or plain data that holds some. Variables are filled, and the rest is replaced."""

    type = "tensors"

    def __init__(self, obj: Any, path: str, assign: Callable[[Any], object] | None) -> None:
        super().__init__(obj, path, assign)
        self._filled: dict[int, numpy.ndarray] = {}

    def has_identity(self) -> bool:
        return has_identity(self.obj) or _is_variable(self.obj)

    def encoded(self, writer: Writer) -> Any:
        return encode(writer, self.path, self.obj)

    def decoded(self, record: Record, plan: RestorePlan) -> Any:
        saved = decode(plan.saved, self.path, record["value"])
        return self._fitted(self.path, self.obj, saved, plan)

    def _fitted(self, path: str, own: Any, saved: Any, plan: RestorePlan) -> Any:
        """Return the value to put in the place of `own`, and plan to fill its variables."""
        if isinstance(saved, SavedTensor):
            return self._tensor(path, own, saved, plan)
        if isinstance(saved, dict) and isinstance(own, dict):
            keys, kept = list(saved), {}
            if _is_table(own) and _is_table(saved):
                plan.missing += [f"{path}/{label(key)}" for key in own if key not in saved]
                plan.unused += [f"{path}/{label(key)}" for key in saved if key not in own]
                keys, kept = [key for key in saved if key in own], own
            return kept | {
                key: self._fitted(f"{path}/{label(key)}", own.get(key), saved[key], plan)
                for key in keys
            }
        if isinstance(saved, _SEQUENCES) and isinstance(own, _SEQUENCES):
            pairs = enumerate(
                zip(itertools.chain(own, itertools.repeat(None)), saved, strict=False)
            )
            return _like(saved, [self._fitted(f"{path}/{i}", *pair, plan) for i, pair in pairs])
        return made(saved)

    def _tensor(self, path: str, own: Any, saved: SavedTensor, plan: RestorePlan) -> Any:
        if (found := savers_of(own)) is None:
            return saved.made()
        savers, array = found[1], saved.array
        if not savers.is_variable(own):
            check_shape(path, array.shape, savers.shape(own))
            return saved.made(own)
        check_fits(path, array, savers.to_array(own))
        # One tensor in two places can't hold what each of them was saved with.
        if self._filled.setdefault(id(own), array) is not array:
            return saved.made(own)
        plan.change(savers.assign, own, array)
        return own
