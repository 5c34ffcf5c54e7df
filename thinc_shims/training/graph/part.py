"""What the walk needs to know about one kind of object."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from .plan import Plan
from .records import Record, Writer


class Child(NamedTuple):
    name: str
    obj: Any
    assign: Callable[[Any], object] | None = None  # Puts another value in its place.


class Part:
    """One object of the graph. It answers for its own state, and its children for theirs."""

    type: ClassVar[str]

    is_late: ClassVar[bool] = False
    """Whether it refers to weights, and so has its turn when the whole graph is known."""

    def __init__(self, obj: Any, path: str) -> None:
        self.obj = obj
        self.path = path

    def children(self) -> Iterable[Child]:
        return ()

    def save(self, writer: Writer) -> Record:
        return {}

    def check(self, record: Record, source: str, plan: Plan) -> None:
        """Compare with the record that was saved at `source`, and plan the changes. Make none."""

    def own_names(self) -> list[str]:
        """The paths to report if the checkpoint has no record of this object."""
        return [self.path]
