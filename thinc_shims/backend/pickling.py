"""Copying and pickling models that `copy` and `pickle` would get wrong or refuse."""

import copy
import io
import pickle
import types
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class PickleRules:
    """The rules for taking a framework's objects apart."""

    outside: tuple[type, ...] = ()
    """The types that are left to the caller's pickler, and so stay shared with other objects."""

    def is_variable(self, obj: Any) -> bool:
        """Tell whether `obj` is a variable.

        Variables are pickled on their own, so that models that share one still do afterwards.
        """
        return False

    def split(self, obj: Any) -> tuple[Callable[..., Any], tuple, dict[str, Any]] | None:
        """Return a function and arguments that make an empty `obj`, and its attributes."""
        return None

    def reduce(self, obj: Any) -> Any:
        """Return what `obj.__reduce__()` should have returned, or None if that is right."""
        return None

    def repair(self, obj: Any) -> None:
        """Repair an object that was split, once all such objects have their attributes back."""


_in_progress: WeakValueDictionary[int, "Picklable"] = WeakValueDictionary()


class Picklable:
    """A stand-in for an object in a `__getstate__`, which is copied or unpickled as that object."""

    obj: Any
    rules: PickleRules

    def __new__(cls, obj: Any, rules: PickleRules) -> "Picklable":
        # Each object has one, kept alive by the memo of the pickler or copier that meets it.
        packed = _in_progress.get(id(obj))
        if packed is None:
            packed = _in_progress[id(obj)] = super().__new__(cls)
            packed.obj, packed.rules = obj, rules
        return packed

    def __reduce__(self) -> tuple[Any, ...]:
        data, outside = _Pickler(self, self.rules.outside).run()
        return unpickle, (data, outside, self.rules)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self.obj) not in memo:
            data, outside = _Pickler(self, _CODE).run()
            copies = [copy.deepcopy(x, memo) if isinstance(x, Picklable) else x for x in outside]
            memo[id(self.obj)] = unpickle(data, copies, self.rules)
        return memo[id(self.obj)]


class _Pickler(cloudpickle.Pickler):
    def __init__(self, root: Picklable, by_reference: tuple[type, ...]) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream)
        self.root, self.rules, self.by_reference = root.obj, root.rules, by_reference
        self.outside: list[Any] = []
        self.unfilled: list[tuple[Any, dict[str, Any]]] = []

    def run(self) -> tuple[bytes, list[Any]]:
        self.dump(self.root)
        # They go one by one, because recursing through a deep graph of layers overflows the stack.
        while self.unfilled:
            self.dump(self.unfilled.pop())
        self.dump(None)
        return self.stream.getvalue(), self.outside

    def persistent_id(self, obj: Any) -> int | None:
        if obj is not self.root and self.rules.is_variable(obj):
            obj = Picklable(obj, self.rules)
        elif not isinstance(obj, self.by_reference):
            return None
        self.outside.append(obj)
        return len(self.outside) - 1

    def reducer_override(self, obj: Any) -> Any:
        parts = self.rules.split(obj)
        if parts is None:
            return self.rules.reduce(obj) or super().reducer_override(obj)
        self.unfilled.append((obj, parts[2]))
        return parts[:2]


class _Unpickler(pickle.Unpickler):
    outside: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.outside[index]


def unpickle(data: bytes, outside: list[Any], rules: PickleRules) -> Any:
    """Rebuild the object that a `Picklable` stood for."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.outside = outside
    root = unpickler.load()
    filled = list(iter(unpickler.load, None))
    for obj, attributes in filled:
        vars(obj).update(attributes)
    for obj, _ in filled:
        rules.repair(obj)
    return root
