"""How far an iterator has come, told from its variables, since it keeps no count.

A new iterator is brought to the same place by taking values until its variables are the same.
"""

import gc
import inspect
import itertools
import numbers
import operator
import types
from collections.abc import Iterator
from typing import Any

import xxhash

_SIZED: tuple[Any, ...] = ([], (), range(0), range(2**70), {}.values())
_COUNTED = tuple(type(iter(each)) for each in _SIZED)
_TRANSPARENT = (itertools.chain, map, zip)
_CONSTANT = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)
_MAX_ITEMS = 100
_MAX_DEPTH = 20


class _Hidden(Exception):
    pass


def position(iterator: Iterator[Any]) -> str | None:
    """A digest of the iterator's variables. None if some of them can't be read."""
    try:
        return xxhash.xxh3_64_hexdigest(repr(_describe(iterator, 0)).encode())
    except _Hidden:
        return None


def _describe(item: Any, depth: int) -> Any:
    def each(items: Any) -> list[Any]:
        return [_describe(inner, depth + 1) for inner in items]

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
        return each(inside) if len(item) <= _MAX_ITEMS else len(item)
    if isinstance(item, Iterator) and hasattr(item, "__dict__"):
        return each(vars(item).values())
    raise _Hidden
