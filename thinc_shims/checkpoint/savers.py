"""Objects that a saver turns into plain data."""

import copy
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy

from thinc_shims import rng
from thinc_shims.errors import ShimError
from thinc_shims.registry import savers
from thinc_shims.registry.names import registered

from .plan import Part, RestorePlan, refusal
from .records import Record, Writer


class _NumpySaver:
    @staticmethod
    def accepts(obj: Any) -> bool:
        return isinstance(obj, numpy.random.Generator)

    @staticmethod
    def get_state(obj: numpy.random.Generator) -> Any:
        return obj.bit_generator.state

    @staticmethod
    def set_state(obj: numpy.random.Generator, state: Any) -> None:
        obj.bit_generator.state = state


class _RandomStateSaver:
    @staticmethod
    def accepts(obj: Any) -> bool:
        return isinstance(obj, numpy.random.RandomState)

    @staticmethod
    def get_state(obj: numpy.random.RandomState) -> Any:
        return obj.get_state(legacy=False)

    set_state = staticmethod(numpy.random.RandomState.set_state)


class _PythonSaver:
    @staticmethod
    def accepts(obj: Any) -> bool:
        return isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom)

    get_state = staticmethod(random.Random.getstate)
    set_state = staticmethod(random.Random.setstate)


def _savers() -> Iterator[tuple[str, Any]]:
    yield from registered(savers).items()
    yield "numpy.Generator", _NumpySaver
    yield "numpy.RandomState", _RandomStateSaver
    yield "random.Random", _PythonSaver
    for name, each in rng.global_rngs().items():
        if each.saver is not None:
            yield f"{name}.Generator", each.saver
    yield from savers.get_entry_points().items()


def with_saver(obj: Any, path: str) -> "Custom | None":
    """Return the part for an object that some saver accepts, or None."""
    for name, saver in _savers():
        if lacking := [x for x in ("accepts", "get_state", "set_state") if not hasattr(saver, x)]:
            raise ShimError(
                f"The saver {name!r} has no {lacking[0]}. It needs accepts(obj), get_state(obj) "
                "and set_state(obj, state)."
            )
        saver = saver() if isinstance(saver, type) else saver
        if saver.accepts(obj):
            return Custom(obj, path, name, saver)
    return None


class Custom(Part):
    """An object whose state a saver reads and sets."""

    type = "custom"

    def __init__(self, obj: Any, path: str, name: str, saver: Any) -> None:
        super().__init__(obj, path)
        self.name, self.saver = name, saver

    def save(self, writer: Writer) -> Record:
        state = self.saver.get_state(self.obj)
        return {"saver": self.name, "state": writer.value(self.path, state)}

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        if record["saver"] != self.name:
            raise refusal(
                self.path,
                f"it was saved by {record['saver']!r}, but this object's saver is {self.name!r}",
            )
        old = copy.deepcopy(self.saver.get_state(self.obj))
        assign = functools.partial(self.saver.set_state, self.obj)
        plan.attempt(self.path, assign, plan.saved.value(record["state"]), old)
        plan.matched.append(self.path)
