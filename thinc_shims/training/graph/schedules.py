"""Generator schedules, which can be neither copied nor rewound."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from ...errors import LoadError, ShimError
from .part import Part
from .plan import Plan, refusal
from .positions import position
from .records import Record, Writer

# How far to look for a place in a bare generator, and past an optimizer's count of its updates.
MAX_STEPS = 1_000_000
_SLACK = 10_000

_END = object()
_NEW = "Pass a new iterator, made as the saved one was"

# The positions at which each generator has been seen, and to which it can't return.
_passed: WeakKeyDictionary[Any, set[str | None]] = WeakKeyDictionary()


class Tape:
    """Takes a schedule's place in an optimizer, and keeps what it gave, so that it can go back.

    `values[0]` is what the optimizer held when the tape was put in, at the position `start`.
    """

    def __init__(self, source: Iterator[Any], value: Any, updates: Mapping[Any, int]) -> None:
        self.source = source
        self.values = [value]
        self.index = 0
        self.updates = max(updates.values(), default=0)
        self.start = position(source)
        self._found = {self.start: 0} if self.start else {}

    def __iter__(self) -> "Tape":
        return self

    def __next__(self) -> Any:
        if not self.reach(self.index + 1):
            raise StopIteration
        self.index += 1
        return self.values[self.index]

    def reach(self, index: int) -> bool:
        self.values.extend(itertools.islice(self.source, max(0, index + 1 - len(self.values))))
        return index < len(self.values)

    def find(self, place: str | None, value: Any, limit: int) -> int | None:
        """The index at which the source gives `value` and has the position `place`."""
        while place and place not in self._found and len(self.values) <= limit:
            has_more = self.reach(len(self.values))
            if self.values[-1] == value and position(self.source) == place:
                self._found[place] = len(self.values) - 1
            if not has_more:
                break
        return self._found.get(place or "")


class Schedule(Part):
    type = "schedule"
    obj: Tape

    def save(self, writer: Writer) -> Record:
        tape = self.obj
        if tape.start is None and tape.updates:
            raise ShimError(
                f"Can't save {self.path!r}: it had run before the Checkpoint was made, and doesn't "
                "show how far. Make the Checkpoint before the first step."
            )
        first, last = writer.value(self.path, [tape.values[0], tape.values[tape.index]])
        return {
            "start": tape.start,
            "updates": tape.updates,
            "first": first,
            "steps": tape.index,
            "last": last,
        }

    def check(self, record: Record, source: str, plan: Plan) -> None:
        tape = self.obj
        first, last = plan.saved.value([record["first"], record["last"]])
        start = tape.find(record["start"], first, 10 * record["updates"] + _SLACK)
        if start is None and (record["updates"] or tape.updates):
            raise refusal(
                self.path,
                "the schedule never comes to the saved position: it is another one, or has passed "
                "it. Restore into a new optimizer with the schedule that was saved",
            )
        index = (start or 0) + record["steps"]
        is_other = start is None and record["start"] is not None
        if not tape.reach(index) or tape.values[index] != last or is_other:
            index = min(index, len(tape.values) - 1)
            plan.notes.append(
                f"{self.path!r} is not the schedule that was saved. It goes on after step {index}, "
                f"for which it gives {tape.values[index]} and the saved one gave {last}."
            )
        plan.change(setattr, tape, "index", index)
        plan.matched.append(self.path)


class BareSchedule(Part):
    """An iterator that the user holds, so that no tape can take its place."""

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
        return {"name": self._name(), "position": place}

    def check(self, record: Record, source: str, plan: Plan) -> None:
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

        plan.searches.append(search)
        plan.matched.append(self.path)
