"""The contract for each kind of object in a checkpoint, and the plan of what a restore changes."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from thinc_shims.errors import UNCHANGED, LoadError
from thinc_shims.framework import passes_through
from thinc_shims.interrupts import uninterrupted

from .records import Reader, Record, Writer

Action = Callable[[], object]


class Target:
    """A weight that is being restored. Its optimizer key may not be known until it is built."""

    def __init__(self) -> None:
        self._place: tuple[Any, Any] | None = None
        self._waiting: list[Callable[[Any, Any], None]] = []

    def found(self, key: Any, xp: Any) -> None:
        """Record the weight's key and array module, and run the actions that waited for them."""
        self._place = key, xp
        while self._waiting:
            self._waiting.pop()(key, xp)

    def then(self, action: Callable[[Any, Any], None]) -> None:
        """Call `action` with the weight's key and array module."""
        if self._place is None:
            self._waiting.append(action)
        else:
            action(*self._place)


class RestorePlan:
    """The changes that a restore will make, and the paths that it will report."""

    def __init__(self, saved: Reader, strict: bool) -> None:
        self.saved = saved
        self.strict = strict
        self.matched: list[str] = []
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.deferred: list[str] = []
        self.notes: list[str] = []
        self.targets: dict[str, list[Target]] = {}  # The key is the weight's name in the file.
        self.owners: dict[str, int] = {}  # The id of each shim that isn't ours, by saved path.
        self._claims: dict[int, tuple[str, str, Any]] = {}
        # The steps are taken in this order:
        self.searches: list[Action] = []  # These only advance iterators.
        self._attempts: list[tuple[str, Action, Action]] = []  # These may fail, and be undone.
        self.changes: list[Action] = []  # These can't fail.
        self.closing: list[Action] = []  # These need the final random state.

    def compare(self, prefix: str, own: Iterable[str], saved: Iterable[str]) -> list[str]:
        """Report names under `prefix`, and return those that both sides have."""
        own, saved = dict.fromkeys(own), dict.fromkeys(saved)
        both = [name for name in own if name in saved]
        self.matched += [f"{prefix}/{name}" for name in both]
        self.missing += [f"{prefix}/{name}" for name in own if name not in saved]
        self.unused += [f"{prefix}/{name}" for name in saved if name not in own]
        return both

    def target(self, name: str, path: str, weight: Any) -> Target:
        """Note that the tensor `name` goes to `weight`, which is None if it isn't made yet."""
        saved = self.saved
        if weight is not None:
            first, other, _ = self._claims.setdefault(id(weight), (name, path, weight))
            is_same = saved.first(first) == saved.first(name)
            if not is_same and saved.read(first).tobytes() != saved.read(name).tobytes():
                raise refusal(
                    path, f"it is tied to {other!r}, but they were saved with different values"
                )
        self.targets.setdefault(name, []).append(target := Target())
        return target

    def change(self, function: Callable[..., object], *args: Any) -> None:
        self.changes.append(functools.partial(function, *args))

    def attempt(self, path: str, assign: Callable[[Any], object], new: Any, old: Any) -> None:
        """Plan a change that is made by code that isn't ours, and that may refuse `new`."""
        self._attempts.append((path, lambda: assign(new), lambda: assign(old)))

    def search(self) -> None:
        """Move the iterators on, which may take long and can't be undone."""
        for search in self.searches:
            search()

    def apply(self) -> None:
        """Make all other changes, or none."""
        with uninterrupted():
            with contextlib.ExitStack() as undoing:
                for path, do, undo in self._attempts:
                    undoing.callback(undo)
                    try:
                        do()
                    except Exception as error:
                        if passes_through(error):
                            raise
                        kind = "" if isinstance(error, LoadError) else f"{type(error).__name__}: "
                        raise refusal(path, f"{kind}{error}") from error
                undoing.pop_all()
            for action in (*self.changes, *self.closing):
                action()


def refusal(path: str, problem: str) -> LoadError:
    """Make the error for a path that can't be restored."""
    problem = problem.removesuffix(UNCHANGED).strip().removesuffix(".")
    return LoadError(f"Can't restore {path!r}: {problem}. {UNCHANGED}")


def check_shape(path: str, saved: tuple[int, ...], own: tuple[int, ...]) -> None:
    if saved != own:
        raise refusal(
            path,
            f"saved as {saved}, but here it is {own}. Build it with the sizes it was saved with",
        )


class Child(NamedTuple):
    name: str
    obj: Any
    assign: Callable[[Any], object] | None = None  # It puts another value in its place.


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

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        """Compare with the record that was saved at `source`, and plan the changes. Make none."""

    def own_names(self) -> list[str]:
        """List the paths to report if the checkpoint has no record of this object."""
        return [self.path]
