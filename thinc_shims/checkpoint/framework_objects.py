"""What the frameworks' own models, optimizers and schedulers have in common as parts."""

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy

from thinc_shims.arrays import Array, is_equal, on
from thinc_shims.backend.contract import SAVED
from thinc_shims.shims.shim import FrameworkShim, shim_in_place

from .plan import Child, Part, RestorePlan, check_shape, refusal
from .records import Record, Writer
from .shims import WrappedShim
from .tensors import decode, encode, made

Shapes = list[list[tuple[int, ...] | None]]  # By group. A lazy weight has None.

_PROBE = 16  # So many values tell nearly all weights of one shape apart.


class Holder(Part):
    """An object that has no state but that of the objects which it leads to."""

    type = "holder"

    def __init__(self, obj: Any, path: str, children: Iterable[Child]) -> None:
        super().__init__(obj, path)
        self._children = list(children)

    def children(self) -> Iterator[Child]:
        return iter(self._children)

    def own_names(self) -> list[str]:
        return []


def guests(hosts: Iterable[Any]) -> list[Child]:
    """Name the Thinc models in these hosts, which hold random streams that the hosts don't show."""
    return [Child(f"#guest{index}", host.thinc_model) for index, host in enumerate(hosts)]


class FrameworkModel(Holder):
    """A framework's model that isn't wrapped. It is saved as if it were."""

    type = "model"
    is_late = True

    @functools.cached_property
    def _shim(self) -> FrameworkShim:
        return shim_in_place(self.obj)

    def _wrapped(self) -> WrappedShim:
        return WrappedShim(self._shim, self.path, self.path, None)

    def own_names(self) -> list[str]:
        return self._wrapped().own_names()

    def save(self, writer: Writer) -> Record:
        if self._children:
            self._share(writer)
        return self._wrapped().save(writer)

    def _share(self, writer: Writer) -> None:
        """Have the weights of the hosts stored once, since their Thinc models have them too."""
        stored = {_probe(array): name for name, array in writer.tensors.items()}
        weights = self._shim.weights
        for slot in weights.of_kind(*SAVED):
            array = weights.read(slot)
            name = stored.get(_probe(array))
            if name is not None and is_equal(on(numpy, array), writer.tensors[name]):
                writer.share(name, slot)

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        progress = dict(record["progress"])
        if 0 in (*progress["evaluating"], *self._shim.weights.internals.evaluating_layers()):
            # A loop switches the whole model as it goes, so that difference needs no warning.
            del progress["evaluating"]
        self._wrapped().check({**record, "progress": progress}, source, plan)


def _probe(array: Array) -> tuple[Any, ...]:
    return array.shape, array.dtype, on(numpy, array.flat[:_PROBE]).tobytes()


class Stateful(Part):
    """A framework's optimizer, scheduler or loss scaler, which only its own class can restore."""

    type = "framework state"

    def settings(self) -> dict[str, Any]:
        """Return the settings that decide what state there is, and so must be the saved ones."""
        return {}

    def get_state(self) -> Any:
        """Return plain data, which may hold tensors."""
        raise NotImplementedError

    def plan_state(self, state: Any, plan: RestorePlan) -> None:
        """Check what `get_state` gave, now with a `SavedTensor` for each tensor, and plan."""
        raise NotImplementedError

    def save(self, writer: Writer) -> Record:
        state = encode(writer, self.path, self.get_state())
        return {"class": type(self.obj).__name__, "settings": self.settings(), "state": state}

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        if record["class"] != (own := type(self.obj).__name__):
            raise refusal(
                self.path,
                f"it was saved from the class {record['class']}, but here it is {own}. Use the "
                "same class, or leave it out and pass strict=False",
            )
        for name, value in self.settings().items():
            if (saved := record["settings"].get(name, value)) != value:
                raise refusal(
                    self.path,
                    f"it was saved with {name}={saved!r}, but here it has {name}={value!r}. "
                    "Make it as it was made then",
                )
        self.plan_state(decode(plan.saved, self.path, record["state"]), plan)
        plan.matched.append(self.path)


class StateDict(Stateful):
    """An object with `state_dict` and `load_state_dict`. What is code in that stays its own."""

    def state_dict(self) -> dict[str, Any]:
        return self.obj.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.obj.load_state_dict(state)

    def is_code(self, value: Any) -> bool:
        """Tell whether a value is the script's to make, or is saved as a part of its own."""
        return callable(value)

    def get_state(self) -> Any:
        return self.without_code(self.state_dict())

    def without_code(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.without_code(x) for key, x in value.items() if not self.is_code(x)}
        if type(value) in (list, tuple):
            return type(value)(None if self.is_code(x) else self.without_code(x) for x in value)
        return value

    def with_code(self, own: Any, saved: Any) -> Any:
        """Undo `without_code`, and make the tensors. A subclass of dict, such as Counter, stays."""
        if self.is_code(own):
            return own
        if isinstance(own, dict) and isinstance(saved, dict):
            merged = copy.copy(own)
            for key in own.keys() - saved.keys():
                if not self.is_code(own[key]):
                    del merged[key]
            for key, item in saved.items():
                merged[key] = self.with_code(own.get(key), item)
            return merged
        if type(own) is type(saved) and type(own) in (list, tuple) and len(own) == len(saved):
            return type(own)(map(self.with_code, own, saved))
        return made(saved, own)

    def plan_state(self, state: Any, plan: RestorePlan) -> None:
        own = self.state_dict()
        plan.attempt(self.path, self.load_state_dict, self.with_code(own, state), own)


def check_groups(path: str, saved: Sequence[Sequence[Any]], own: Shapes) -> None:
    """Refuse an optimizer's state, which goes by position, if it was for other weights."""
    if (sizes := list(map(len, saved))) != (own_sizes := list(map(len, own))):
        raise refusal(
            path,
            f"its parameter groups were saved with {sizes} weights, but here have {own_sizes}. "
            "Give it the same weights, in the same groups and order",
        )
    for number, (group, own_group) in enumerate(zip(saved, own, strict=True)):
        for index, (shape, own_shape) in enumerate(zip(group, own_group, strict=True)):
            if shape is not None and own_shape is not None:
                check_shape(f"{path}/group{number}/weight{index}", shape, own_shape)


def held(obj: Any, cls: type) -> list[Any]:
    """List the instances of a class among an object's attributes, and in their lists."""
    lists = [x if isinstance(x, list | tuple) else [x] for x in vars(obj).values()]
    return [item for items in lists for item in items if isinstance(item, cls)]
