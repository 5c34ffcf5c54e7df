"""Generator schedules, which can be neither copied nor rewound."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import ShimError
from .part import Part
from .plan import Plan, refusal
from .positions import position
from .records import Record, Writer

# How far to look for a place in a bare generator, and past an optimizer's count of its updates.
MAX_STEPS = 1_000_000
_SLACK = 10_000

_END = object()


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
            if not self.reach(len(self.values)):
                break
            if self.values[-1] == value and position(self.source) == place:
                self._found[place] = len(self.values) - 1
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
        start = tape.find(record["start"], first, 100 * record["updates"] + _SLACK)
        if start is None and (record["updates"] or tape.updates):
            raise refusal(
                self.path,
                "the schedule never comes to the saved position: it is another one, or has passed "
                "it. Restore into a new optimizer with the schedule that was saved",
            )
        index = (start or 0) + record["steps"]
        if (
            not tape.reach(index)
            or tape.values[index] != last
            or (start is None and record["start"])
        ):
            index = min(index, len(tape.values) - 1)
            plan.notes.append(
                f"{self.path!r} is not the schedule that was saved. It goes on from step {index}, "
                f"where it gives {tape.values[index]}; the saved one gave {last}."
            )
        plan.change(setattr, tape, "index", index)
        plan.matched.append(self.path)


class BareSchedule(Part):
    """An iterator that the user holds, so that no tape can take its place."""

    type = "iterator"

    def save(self, writer: Writer) -> Record:
        if (place := position(self.obj)) is None:
            raise ShimError(
                f"Can't save {self.path!r}: this {type(self.obj).__name__} doesn't show how far it "
                "has come. Keep a count of its values in the checkpoint, and skip that many."
            )
        return {"position": place}

    def check(self, record: Record, source: str, plan: Plan) -> None:
        def search() -> None:
            for _ in range(MAX_STEPS):
                if position(self.obj) == record["position"]:
                    return
                if next(self.obj, _END) is _END:
                    break
            raise refusal(
                self.path,
                "it didn't come to the saved position, and is now used up. Pass a new iterator, "
                "made as the saved one was. Apart from iterators",
            )

        plan.searches.append(search)
        plan.matched.append(self.path)
