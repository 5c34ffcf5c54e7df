"""Keeping a trial run from adjusting a model to the size of its input for good.

Swin, for one, shrinks its window when it meets a small image, and never widens it again.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .tracer import intercepted


class _Attributes:
    """The attributes that a layer has now, with the contents of its tables, such as of buffers."""

    def __init__(self, layer: Any) -> None:
        self._own = vars(layer)
        tables = [self._own, *(x for x in self._own.values() if isinstance(x, dict))]
        self._tables, self._numbers = [(table, dict(table)) for table in tables], self.numbers()

    def numbers(self) -> dict[str, Any]:
        return {name: x for name, x in self._own.items() if _is_number(x)}

    def restore(self) -> None:
        """Put all back if a number has changed, since that may be the size of a cached tensor."""
        for table, before in self._tables if self.numbers() != self._numbers else ():
            table.clear()
            table.update(before)


@contextlib.contextmanager
def adjustments_undone(backend: Any, layers: Iterable[Any]) -> Iterator[None]:
    """After each pass in the block, put back the attributes of layers whose numbers it changed.

    A number that every prediction changes, such as a count of calls, is state. It goes on
    changing until the block ends, so that the checks of an export can see its effect.
    """
    saved: list[_Attributes] = []

    def save() -> None:
        if not saved and not backend.is_lazy():  # What a lazy layer changes must stay.
            saved.extend(map(_Attributes, layers))

    def restore() -> None:
        for each in saved:
            each.restore()

    def numbers() -> list[dict[str, Any]]:
        return [each.numbers() for each in saved]

    def infer(method: Callable[..., Any], inputs: Any, mode: Any) -> Any:
        save()
        is_state, before, spare = False, numbers(), backend.cloned(inputs)
        try:
            outputs = method(inputs, mode)
            if (after := numbers()) != before:
                method(spare, mode)
                is_state = numbers() != after
            return outputs
        finally:
            if not is_state:
                restore()

    def record(method: Callable[..., Any], inputs: Any, mode: Any) -> Any:
        save()
        try:
            return method(inputs, mode)
        finally:
            restore()

    save()
    try:
        with intercepted(backend, "infer", infer), intercepted(backend, "record", record):
            yield
    finally:
        restore()


def _is_number(value: Any) -> bool:
    items = value if type(value) is tuple else (value,)
    return all(type(item) in (int, float) for item in items)
