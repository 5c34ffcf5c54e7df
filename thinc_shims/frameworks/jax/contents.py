"""The contents of an NNX module, and a quick way to tell that they are still the same."""

import itertools
import operator
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy
from flax import nnx

from thinc_shims.backend.trace_cache import IdentityKey
from thinc_shims.errors import ShimError

from . import _compat
from .tensors import is_tensor

_NUMBERS = (bool, int, float)
_CONTAINERS = (dict, list, tuple, set)


class Contents:
    """The variables, layers and constants that one walk over a module finds, by path.

    `nnx.split` costs too much to do for each batch, and gives no paths for tied variables.
    """

    def __init__(self, module: nnx.Module) -> None:
        self.variables: dict[str, nnx.Variable] = {}
        self.layers: list[nnx.Module] = []
        self.constants: dict[str, Any] = {}
        self.places: dict[str, tuple[Any, Any]] = {}  # The dict or list, and the key in it.
        self._watched: list[Iterable[Any]] = []
        self._visit("", module, ())
        self._seen = list(itertools.chain.from_iterable(self._watched))

    def is_current(self) -> bool:
        now = list(itertools.chain.from_iterable(self._watched))
        return len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))

    def fingerprint(self) -> tuple[Any, ...]:
        """Return a key that is equal for two states of a module that compute alike."""
        variables = [(path, IdentityKey(variable)) for path, variable in self.variables.items()]
        constants = [(path, type(x), _comparable(x)) for path, x in self.constants.items()]
        return (*variables, *constants)

    def arrays(self) -> dict[str, Any]:
        """Return the arrays that are plain attributes, and not in a variable."""
        return {
            path: value
            for path, value in self.constants.items()
            if path in self.places and _is_array(value)
        }

    def numbers(self) -> dict[str, Any]:
        return {path: x for path, x in self.constants.items() if isinstance(x, _NUMBERS)}

    def _visit(self, path: str, obj: Any, above: tuple[int, ...]) -> None:
        if isinstance(obj, nnx.Variable):
            self._visit_variable(path, obj)
            return
        items = _items(obj)
        # Other objects may have more state than their attributes show.
        self.constants[path] = type(obj) if isinstance(obj, (*_CONTAINERS, nnx.Pytree)) else obj
        if items is None or id(obj) in above:
            return
        if isinstance(obj, nnx.Module):
            self.layers.append(obj)
        self._watch(items)
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            if not str(key).startswith(_compat.NNX_BOOKKEEPING):
                inner = f"{path}.{key}" if path else str(key)
                self.places[inner] = (items, key)
                self._visit(inner, item, (*above, id(obj)))

    def _visit_variable(self, path: str, variable: nnx.Variable) -> None:
        value = variable.get_raw_value()
        if _is_array(value) or isinstance(value, (*_NUMBERS, numpy.number)):
            self.variables[path] = variable
        elif value is not None and not isinstance(variable, nnx.Intermediate):
            raise ShimError(
                f"The variable {path!r} holds a {type(value).__name__}. Give each array a "
                "variable of its own."
            )
        else:
            self._watched.append(_Value(variable))

    def _watch(self, items: Any) -> None:
        self._watched += [items, items.values()] if isinstance(items, dict) else [items]


class _Value:
    """A view of a variable's value, which shows when one that held no array is given one."""

    def __init__(self, variable: nnx.Variable) -> None:
        self.variable = variable

    def __iter__(self) -> Any:
        yield self.variable.get_raw_value()


def _is_array(value: Any) -> bool:
    return is_tensor(value) or (isinstance(value, numpy.ndarray) and value.dtype.kind in "biufcV")


def _items(obj: Any) -> Any:
    """Return the items of a module, a container or an object of settings, or else None."""
    if isinstance(obj, _CONTAINERS):
        return obj
    if isinstance(obj, nnx.Pytree):
        return vars(obj)
    if isinstance(obj, type | types.ModuleType | types.FunctionType) or _is_array(obj):
        return None
    home = type(obj).__module__.partition(".")[0]
    return None if home in ("jax", "jaxlib", "logging") else getattr(obj, "__dict__", None) or None


def _comparable(value: Any) -> Hashable:
    return value if isinstance(value, (*_NUMBERS, str, type(None))) else IdentityKey(value)
