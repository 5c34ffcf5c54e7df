"""A quick way to tell that a model still has the layers and variables that it had."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any


class ChangeDetector:
    """A watch on the dicts, or the lists, that some objects hold under two or more names.

    Users may change a model at any time, and walking it for each batch costs more than a small
    model takes to run. This compares by identity, in loops that run in C.
    """

    def __init__(self, objects: Sequence[Any], *names: str, dicts: bool = True) -> None:
        self._objects, self._get, self._dicts = objects, operator.attrgetter(*names), dicts
        self._sizes, self._items = self._read()

    def _read(self) -> tuple[list[int], list[Any]]:
        tables = list(chain.from_iterable(map(self._get, self._objects)))
        filled = list(filter(None, tables))
        values = map(dict.values, filled) if self._dicts else ()
        return list(map(len, tables)), list(chain(*filled, *values))

    def is_current(self) -> bool:
        sizes, items = self._read()
        return sizes == self._sizes and all(map(operator.is_, items, self._items))


class Uncopied:
    """The base for facts about one model, which a copy of the model must find out for itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
