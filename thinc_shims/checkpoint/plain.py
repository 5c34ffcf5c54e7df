"""Python's own data, and the lists, dicts and dataclasses that lead to other objects."""

import collections
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy
from thinc.util import is_xp_array

from thinc_shims import values
from thinc_shims.arrays import module_of, on
from thinc_shims.errors import ShimError
from thinc_shims.limits import MAX_NESTING
from thinc_shims.storage.manifest import DTYPES

from .plan import Child, Part, RestorePlan, check_shape, refusal
from .records import Record, Writer, label

_ATOMS = {type(None), bool, int, float, str, bytes}
_MUTABLE = (dict, list, set, collections.deque)


def is_plain_data(value: Any, depth: int = 0, passed: dict[int, int] | None = None) -> bool:
    """Tell whether a value is data that a checkpoint can store as a whole.

    `passed` has the greatest depth at which each container was plain, to spare a shared one's walk.
    """
    if type(value) in _ATOMS:
        return True
    if is_xp_array(value):
        return value.dtype.name in DTYPES and not isinstance(value, numpy.ma.MaskedArray)
    if isinstance(value, numpy.generic):
        return value.dtype.kind in "biuf"
    if depth > values.MAX_DEPTH:
        return False
    if not isinstance(value, _MUTABLE) and type(value) not in (tuple, frozenset):
        return False
    passed = {} if passed is None else passed
    if passed.get(id(value), -1) < depth:
        if not all(is_plain_data(item, depth + 1, passed) for item in values.items_of(value) or ()):
            return False
        passed[id(value)] = depth
    return True


def is_branch(obj: Any) -> bool:
    """Tell whether `obj` is a container that a checkpoint looks into."""
    is_record = dataclasses.is_dataclass(obj) and not isinstance(obj, type)
    return is_record or isinstance(obj, MutableMapping | list | tuple | types.SimpleNamespace)


class PlainValue(Part):
    """Plain data, which is stored and restored as a whole."""

    type = "value"

    def __init__(self, obj: Any, path: str, assign: Callable[[Any], object] | None) -> None:
        super().__init__(obj, path)
        self.assign = assign

    def save(self, writer: Writer) -> Record:
        if self.assign is None and not has_identity(self.obj):
            raise ShimError(
                f"Can't save {self.path!r}: it couldn't be restored, because what holds it can't "
                "be changed. Put it in a list, a dict, or a dataclass that isn't frozen."
            )
        return {"value": writer.value(self.path, self.obj)}

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        own, saved = self.obj, plan.saved.value(record["value"])
        if is_xp_array(own) and is_xp_array(saved):
            check_shape(self.path, saved.shape, own.shape)
            if own.dtype.name != saved.dtype.name:
                raise refusal(self.path, f"saved as {saved.dtype}, but here it is {own.dtype}")
        if _can_fill(own, saved):
            plan.change(filled, own, saved)
        elif self.assign is not None and (not has_identity(own) or is_xp_array(saved)):
            plan.change(self.assign, saved)
        else:
            raise refusal(
                self.path,
                f"it was saved as a {type(saved).__name__}, which can't be put into this "
                f"{type(own).__name__}. Pass the kind of object that was saved",
            )
        plan.matched.append(self.path)


def has_identity(value: Any) -> bool:
    """Tell whether a value can be changed in place, so that two references to it matter."""
    return isinstance(value, _MUTABLE) or is_xp_array(value)


def _can_fill(own: Any, saved: Any) -> bool:
    if is_xp_array(own) and is_xp_array(saved):
        is_writable = getattr(own.flags, "writeable", True)
        return is_writable and own.shape == saved.shape and own.dtype == saved.dtype
    return any(isinstance(own, kind) and isinstance(saved, kind) for kind in _MUTABLE)


def filled(own: Any, saved: Any, taken: set[int] | None = None) -> Any:
    """Put the contents of `saved` into `own`, so that all references to it see them.

    The result is `own`, or `saved` where `own` can't take them.
    """
    taken = set() if taken is None else taken
    # One object in two places, as in `[[]] * 2`, can't hold what each of them was saved with.
    if id(own) in taken or not _can_fill(own, saved):
        return on(module_of(own), saved) if is_xp_array(own) and is_xp_array(saved) else saved
    taken.add(id(own))
    if is_xp_array(own):
        own[...] = on(module_of(own), saved)
    elif isinstance(own, dict):
        items = {key: filled(own.get(key), item, taken) for key, item in saved.items()}
        own.clear()
        for key, item in items.items():  # A Counter's `update` would add.
            own[key] = item
    elif isinstance(own, set):
        own.clear()
        own.update(saved)
    else:
        kept = [filled(old, new, taken) for old, new in zip(own, saved, strict=False)]
        own.clear()
        own.extend([*kept, *list(saved)[len(kept) :]])
    return own


class Branch(Part):
    """A container of other objects, which are matched one by one."""

    type = "branch"

    def children(self) -> Iterator[Child]:
        obj = self.obj
        if self.path.count("/") >= MAX_NESTING:
            raise ShimError(
                f"A checkpoint can't hold {self.path.partition('/')[0]!r}: it is nested over "
                f"{MAX_NESTING} levels deep. Flatten it."
            )
        if isinstance(obj, MutableMapping | list | tuple):
            is_mapping = isinstance(obj, MutableMapping)
            for key, item in obj.items() if is_mapping else enumerate(obj):  # type: ignore[union-attr]
                if not is_plain_data(key):
                    raise ShimError(
                        f"Can't save {self.path!r}: it has a {type(key).__name__} for a key. "
                        "Use strings or numbers."
                    )
                assign = functools.partial(operator.setitem, obj, key)
                name = label(key) if is_mapping else str(key)
                yield Child(name, item, None if isinstance(obj, tuple) else assign)
        else:
            is_class = dataclasses.is_dataclass(obj)
            is_frozen = is_class and obj.__dataclass_params__.frozen
            for name in [x.name for x in dataclasses.fields(obj)] if is_class else list(vars(obj)):
                assign = functools.partial(setattr, obj, name)
                yield Child(label(name), getattr(obj, name), None if is_frozen else assign)

    def own_names(self) -> list[str]:
        return []
