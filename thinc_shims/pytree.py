"""Walking the nested inputs and outputs of a model.

Tuples, lists, mappings, dataclasses and `ArgsKwargs` are containers. All else is a leaf.
Each walk lists the containers that it has entered in `seen`, which its callers leave out.
"""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from thinc.types import ArgsKwargs, Padded, Ragged

from .errors import ShimError
from .limits import check_nesting

_leaf_types: set[type] = {Ragged, Padded}

# A walk checks the whole structure when it has entered this many containers, so few pay nothing.
_UNCHECKED = 16
_ANY = "An input, output or gradient"


Form = tuple[tuple[int, ...], Any]  # The shape and the type of a tensor.


class FlatInputs(ArgsKwargs):
    """The arguments that the default converters make, which nothing need walk again.

    Their `tensors` are new copies that nobody else has, and so will be the gradients of the pass.
    """

    def __init__(
        self, args: tuple, kwargs: dict, tensors: list[Any], forms: tuple[Form, ...]
    ) -> None:
        self.args, self.kwargs, self.tensors, self.forms = args, kwargs, tensors, forms


_ARGUMENTS = (ArgsKwargs, FlatInputs)


def is_leaf_type(kind: type) -> bool:
    if kind not in _leaf_types:
        if issubclass(kind, (tuple, list, Mapping)) or dataclasses.is_dataclass(kind):
            return False
        _leaf_types.add(kind)
    return True


def children(obj: Any) -> Mapping[Any, Any] | None:
    """Return the items of a container by index, key or field, or None for a leaf."""
    kind = type(obj)
    if is_leaf_type(kind):
        return None
    if kind in _ARGUMENTS:
        return {**dict(enumerate(obj.args)), **obj.kwargs}
    if isinstance(obj, tuple | list):
        return dict(enumerate(obj))
    if isinstance(obj, Mapping):
        return obj
    return {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}


def with_children(obj: Any, items: dict[Any, Any]) -> Any:
    """Make a container like `obj` that holds `items`."""
    kind = type(obj)
    if kind in _ARGUMENTS:
        count = len(obj.args)
        return ArgsKwargs(tuple(items.values())[:count], dict(list(items.items())[count:]))
    if isinstance(obj, tuple):
        return kind(*items.values()) if hasattr(obj, "_fields") else kind(items.values())
    if isinstance(obj, list):
        return list(items.values())
    if kind is dict:
        return items
    if isinstance(obj, Mapping) and not isinstance(obj, MutableMapping):
        return kind(items)
    # Constructors of these types often convert or check their arguments.
    result = copy.copy(obj)
    for key, value in items.items():
        if isinstance(result, MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result


def check(obj: Any, name: str = _ANY) -> None:
    """Refuse a structure that holds itself, or is beyond the limits on nesting."""
    check_nesting(obj, _values, name)


def _values(obj: Any) -> list[Any] | None:
    items = children(obj)
    return None if items is None else list(items.values())


def map_leaves(convert: Callable[[Any], Any], obj: Any, seen: list | None = None) -> Any:
    kind = type(obj)
    if kind not in _ARGUMENTS and is_leaf_type(kind):
        return convert(obj)
    seen = [] if seen is None else seen
    seen += (obj,)
    if len(seen) == _UNCHECKED:
        check(seen[0])
    if kind in _ARGUMENTS:
        args = tuple([map_leaves(convert, value, seen) for value in obj.args])
        return ArgsKwargs(args, {k: map_leaves(convert, x, seen) for k, x in obj.kwargs.items()})
    items: Any = children(obj)
    return with_children(obj, {key: map_leaves(convert, x, seen) for key, x in items.items()})


def leaves(obj: Any, wanted: Callable[[Any], bool], seen: list | None = None) -> list[Any]:
    if type(obj) in _ARGUMENTS:
        values: Iterable[Any] = (*obj.args, *obj.kwargs.values())
    elif (items := children(obj)) is not None:
        values = items.values()
    else:
        return [obj] if wanted(obj) else []
    found = []
    for value in values:
        if type(value) not in _leaf_types and not is_leaf_type(type(value)):
            seen = [obj] if seen is None else seen
            seen += (value,)
            if len(seen) == _UNCHECKED:
                check(seen[0])
            found += leaves(value, wanted, seen)
        elif wanted(value):
            found.append(value)
    return found


def input_leaves(inputs: ArgsKwargs, is_tensor: Callable[[Any], bool]) -> list[Any]:
    """List the tensors among a pass's arguments."""
    return inputs.tensors if type(inputs) is FlatInputs else leaves(inputs, is_tensor)


def named_leaves(obj: Any, name: str, seen: list | None = None) -> Iterator[tuple[str, Any]]:
    """Yield every leaf, with an expression such as `X[0]['ids']` for messages."""
    items = children(obj)
    if items is None:
        yield name, obj
        return
    seen = [] if seen is None else seen
    seen += (obj,)
    if len(seen) == _UNCHECKED:
        check(seen[0], name.partition("[")[0])
    for key, value in items.items():
        yield from named_leaves(value, f"{name}[{key!r}]", seen)


def replace(obj: Any, wanted: Callable[[Any], bool], values: Iterable[Any]) -> Any:
    """Return `obj` with `values` in the places of the wanted leaves, as the inverse of `leaves`."""
    remaining = iter(values)
    return map_leaves(lambda leaf: next(remaining) if wanted(leaf) else leaf, obj)


def fingerprint(obj: Any, of_leaf: Callable[[Any], Hashable], seen: list | None = None) -> Hashable:
    """Make a value that is equal for objects of one structure whose leaves `of_leaf` equates."""
    items = children(obj)
    if items is None:
        return of_leaf(obj)
    seen = [] if seen is None else seen
    seen += (obj,)
    if len(seen) == _UNCHECKED:
        check(seen[0])
    kind: Any = ArgsKwargs if type(obj) is FlatInputs else type(obj)
    return kind, *[(key, fingerprint(x, of_leaf, seen)) for key, x in items.items()]


class Placeholder:
    """The mark that stands where a leaf was taken out of a structure."""


def is_placeholder(obj: Any) -> bool:
    return obj is Placeholder


class TreeDef:
    """A structure without the leaves that `flatten` took out of it."""

    def __init__(self, skeleton: Any) -> None:
        self.skeleton = skeleton  # The containers and the other leaves, with placeholders.

    def unflatten(self, values: Iterable[Any]) -> Any:
        """Rebuild the structure with `values` for its leaves. Any surplus is ignored."""
        if self.skeleton is Placeholder:
            return next(iter(values))
        return replace(self.skeleton, is_placeholder, values)

    def paths(self, name: str) -> list[str]:
        """Name each leaf with an expression such as `X[0]['ids']`."""
        return [path for path, leaf in named_leaves(self.skeleton, name) if leaf is Placeholder]

    def match(self, gradients: Any, name: str = "dY") -> list[tuple[str, Any]]:
        """Pair the path of each leaf with its gradient, by the rules of the function `match`."""
        return [(path, x) for path, _, x in match(self.skeleton, gradients, is_placeholder, name)]


def flatten(obj: Any, wanted: Callable[[Any], bool]) -> tuple[list[Any], TreeDef]:
    """Split `obj` into its wanted leaves, and the structure that puts them back."""
    found = []

    def take(leaf: Any) -> Any:
        if not wanted(leaf):
            return leaf
        found.append(leaf)
        return Placeholder

    return found, TreeDef(map_leaves(take, obj))


def match(
    outputs: Any, gradients: Any, is_output: Callable[[Any], bool], name: str = "dY"
) -> Iterator[tuple[str, Any, Any]]:
    """Yield each output with its name and its gradient, which is None where none was given.

    A list may stand for a tuple, and a dict with some of the keys for a mapping or dataclass.
    """
    items = children(outputs)
    if items is None:
        if is_output(outputs):
            yield name, outputs, gradients
        return
    given = {} if gradients is None else children(gradients)
    if given is None and not leaves(outputs, is_output):
        return
    ordered = isinstance(outputs, tuple | list)
    if hasattr(outputs, "_fields") and isinstance(gradients, Mapping):
        items, ordered = outputs._asdict(), False
    if (
        given is None
        or any(key not in items and value is not None for key, value in given.items())
        or (ordered and gradients is not None and len(given) != len(items))
    ):
        found = type(gradients).__name__ + ("" if given is None else f" with items {list(given)}")
        raise ShimError(
            f"{name} is a {found}, but the output is a {type(outputs).__name__} with items "
            f"{list(items)}. Give the gradient the structure of the output, with None for "
            "each part that has no gradient."
        )
    for key, value in items.items():
        yield from match(value, given.get(key), is_output, f"{name}[{key!r}]")
