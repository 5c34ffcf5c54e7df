"""Generator schedules, which can be neither copied nor rewound.

A recorder counts the values of an optimizer's schedule. For an iterator that ran before that, or
that the user holds, a digest of its variables tells how far it has come. Checkpoints store that
digest, so what goes into it must never change.
"""

import gc
import inspect
import itertools
import numbers
import operator
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import xxhash

from thinc_shims.errors import LoadError, ShimError

from .plan import Part, RestorePlan, refusal
from .records import Record, Writer

_SIZED: tuple[Any, ...] = ([], (), range(0), range(2**70), {}.values())
_COUNTED = tuple(type(iter(each)) for each in _SIZED)
_TRANSPARENT = (itertools.chain, map, zip)
_CONSTANT = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)
_MAX_ITEMS = 100
_MAX_CONTENTS = 100_000  # This many are read once, when a position is saved or has been found.
_MAX_DEPTH = 20


class _Hidden(Exception):
    pass


def position(iterator: Iterator[Any], max_items: int = _MAX_ITEMS) -> str | None:
    """Return a digest of the iterator's variables, or None if some of them can't be read.

    A container of over `max_items` counts only by its length.
    """
    try:
        return xxhash.xxh3_64_hexdigest(repr(_describe(iterator, 0, max_items)).encode())
    except _Hidden:
        return None


def _describe(item: Any, depth: int, max_items: int) -> Any:
    def each(items: Any) -> list[Any]:
        return [_describe(inner, depth + 1, max_items) for inner in items]

    if item is None or isinstance(item, str | range):
        return item
    if isinstance(item, numbers.Real):
        return float(item)
    if isinstance(item, itertools.count | itertools.repeat):
        return repr(item)
    if isinstance(item, _COUNTED):
        return [operator.length_hint(item), *map(operator.length_hint, gc.get_referents(item))]
    if isinstance(item, _CONSTANT):
        return None
    if depth > _MAX_DEPTH:
        raise _Hidden
    if inspect.isgenerator(item):
        frame = item.gi_frame
        if frame is None:
            return "finished"
        names = sorted(frame.f_locals)
        # The iterator of a `for` loop is in no variable. Python 3.10 keeps it in the frame.
        loops = [x for x in gc.get_referents(item, frame) if isinstance(x, Iterator)]
        line = frame.f_lineno - frame.f_code.co_firstlineno
        return [item.__name__, line, names, each(map(frame.f_locals.get, names)), each(loops)]
    if isinstance(item, _TRANSPARENT):
        return each(gc.get_referents(item))
    if isinstance(item, list | tuple | dict):
        inside = item.values() if isinstance(item, dict) else item
        return each(inside) if len(item) <= max_items else len(item)
    if isinstance(item, Iterator) and hasattr(item, "__dict__"):
        return each(vars(item).values())
    raise _Hidden


# How far to look for a place in a bare generator, and past an optimizer's count of its updates.
MAX_STEPS = 1_000_000
_SLACK = 10_000

MAX_POSITION = 20_000_000
"""The last step to which an optimizer's schedule is moved on, which draws and keeps each value."""

_END = object()
_NEW = "Pass a new iterator, made as the saved one was"

# The positions at which each generator has been seen, and to which it can't return.
_passed: WeakKeyDictionary[Any, set[str | None]] = WeakKeyDictionary()


class ScheduleRecorder:
    """A stand-in for an optimizer's schedule, which keeps its values so that it can go back.

    `values[0]` is what the optimizer held when the recorder was put in, at the position `start`.
    """

    def __init__(self, source: Iterator[Any], value: Any, updates: Mapping[Any, int]) -> None:
        self.source = source
        self.values = [value]
        self.index = 0
        self.updates = max(updates.values(), default=0)
        self.start = position(source)
        self._found = {self.start: 0} if self.start else {}

    def __iter__(self) -> "ScheduleRecorder":
        return self

    def __next__(self) -> Any:
        if not self.reach(self.index + 1):
            raise StopIteration
        self.index += 1
        return self.values[self.index]

    def reach(self, index: int) -> bool:
        """Draw values up to `index`, and tell whether the source had that many."""
        self.values.extend(itertools.islice(self.source, max(0, index + 1 - len(self.values))))
        return index < len(self.values)

    def find(self, place: str | None, value: Any, limit: int) -> int | None:
        """Find the index at which the source gives `value` and has the position `place`."""
        while place and place not in self._found and len(self.values) <= limit:
            has_more = self.reach(len(self.values))
            if self.values[-1] == value and position(self.source) == place:
                self._found[place] = len(self.values) - 1
            if not has_more:
                break
        return self._found.get(place or "")


class Schedule(Part):
    type = "schedule"
    obj: ScheduleRecorder

    def save(self, writer: Writer) -> Record:
        recorder = self.obj
        if recorder.start is None and recorder.updates:
            raise ShimError(
                f"Can't save {self.path!r}: it had run before the Checkpoint was made, and doesn't "
                "show how far. Make the Checkpoint before the first step."
            )
        if recorder.updates + recorder.index > MAX_POSITION:
            warnings.warn(
                f"{self.path!r} has taken over {MAX_POSITION:,} steps, so a new optimizer can't "
                "be restored from this checkpoint. Write the schedule as a class with a saver.",
                stacklevel=5,
            )
        first, last = writer.value(self.path, [recorder.values[0], recorder.values[recorder.index]])
        return {
            "start": recorder.start,
            "updates": recorder.updates,
            "first": first,
            "steps": recorder.index,
            "last": last,
        }

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        recorder = self.obj
        first, last = plan.saved.value([record["first"], record["last"]])
        steps, updates = record["steps"], record["updates"]
        last_step = max(MAX_POSITION, recorder.updates + len(recorder.values))
        if not all(type(n) is int and n >= 0 for n in (steps, updates)) or (
            steps + updates > last_step
        ):
            raise refusal(
                self.path,
                f"it claims {steps!r} steps after {updates!r} updates, and a schedule can be moved "
                f"on by 0 to {MAX_POSITION:,} steps",
            )
        start = recorder.find(record["start"], first, min(10 * updates + _SLACK, MAX_POSITION))
        if start is None and (updates or recorder.updates):
            raise refusal(
                self.path,
                "the schedule never comes to the saved position: it is another one, or has passed "
                "it. Restore into a new optimizer with the schedule that was saved",
            )
        index = (start or 0) + steps
        is_other = start is None and record["start"] is not None
        if not recorder.reach(index) or recorder.values[index] != last or is_other:
            index = min(index, len(recorder.values) - 1)
            plan.notes.append(
                f"{self.path!r} is not the schedule that was saved. It goes on after step {index}, "
                f"for which it gives {recorder.values[index]} and the saved one gave {last}."
            )
        plan.change(setattr, recorder, "index", index)
        plan.matched.append(self.path)


class BareSchedule(Part):
    """An iterator that the user holds, so that no recorder can take its place."""

    type = "iterator"

    def _position(self) -> str | None:
        place = position(self.obj)
        if inspect.isgenerator(self.obj):
            _passed.setdefault(self.obj, set()).add(place)
        return place

    def _name(self) -> str:
        return getattr(self.obj, "__name__", type(self.obj).__name__)

    def save(self, writer: Writer) -> Record:
        if (place := self._position()) is None:
            raise ShimError(
                f"Can't save {self.path!r}: this {type(self.obj).__name__} doesn't show how far it "
                "has come. Keep a count of its values in the checkpoint, and skip that many."
            )
        contents = position(self.obj, _MAX_CONTENTS)
        record = {"name": self._name(), "position": place}
        return record if contents in (None, place) else record | {"contents": contents}

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        wanted, now = record["position"], self._position()
        has_passed = inspect.isgenerator(self.obj) and wanted in _passed[self.obj] - {now}
        if has_passed or now is None or record["name"] != self._name():
            raise refusal(self.path, f"it can't come to the saved position. {_NEW}")

        def search() -> None:
            for _ in range(MAX_STEPS):
                if position(self.obj) == wanted or next(self.obj, _END) is _END:
                    break
            if self._position() != wanted:
                raise LoadError(
                    f"Can't restore {self.path!r}: it didn't come to the saved position within "
                    f"{MAX_STEPS:,} values. {_NEW}. Only iterators were changed."
                )
            if "contents" in record and record["contents"] != position(self.obj, _MAX_CONTENTS):
                warnings.warn(
                    f"{self.path!r} has come to the saved position, but a list or dict in it holds "
                    "other values, so it may be in another pass. Count the passes in a variable.",
                    stacklevel=1,
                )

        plan.searches.append(search)
        plan.matched.append(self.path)
