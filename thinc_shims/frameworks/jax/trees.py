"""A pytree of immutable arrays as variables that can be assigned."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy

from thinc_shims.backend.trace_cache import IdentityKey
from thinc_shims.errors import ShimError

from .tensors import adopted, is_tensor


class LeafVariable:
    """A mutable holder of one array."""

    def __init__(self, value: jax.Array) -> None:
        self.value = value


class ParamTree:
    """A pytree that keeps one `LeafVariable` for each path, whatever trees are assigned."""

    variable_types: tuple[type, ...] = (numpy.ndarray, numpy.number, float)
    """The leaves that become variables, besides JAX's arrays. The others are constants."""

    def __init__(self, tree: Any) -> None:
        self.leaves: dict[str, LeafVariable] = {}
        self.assign(tree)

    def assign(self, tree: Any) -> None:
        self._take(tree)
        self._shown: list[Any] = []

    def show(self) -> Any:
        """Return the tree, whose containers the caller may change until a leaf is next written."""
        if not self._shown:
            self._shown = [self.filled({id(leaf): leaf.value for leaf in self.leaves.values()})]
        return self._shown[0]

    def refresh(self) -> None:
        """Take over any changes that were made to the tree that `show` gave."""
        if self._shown:
            self._take(self._shown[0])

    def write(self, leaves: Sequence[LeafVariable], values: Sequence[jax.Array]) -> None:
        if self._shown:
            self.assign(self._shown[0])
        for leaf, value in zip(leaves, values, strict=True):
            leaf.value = value

    def filled(self, values: Mapping[int, jax.Array]) -> Any:
        """Return the tree with other values, by the ids of the leaves."""
        items = [values[id(x)] if isinstance(x, LeafVariable) else x for x in self._items]
        return self._structure.unflatten(items)

    def by_path(self, tree: Any) -> dict[str, Any]:
        return by_path(tree)

    def _take(self, tree: Any) -> None:
        found = self.by_path(tree)
        arrays = {
            path: value if is_tensor(value) else adopted(value, repr(path))
            for path, value in found.items()
            if is_tensor(value) or isinstance(value, self.variable_types)
        }
        self.leaves = {path: self.leaves.get(path) or LeafVariable(x) for path, x in arrays.items()}
        for path, value in arrays.items():
            self.leaves[path].value = value
        self._items = [self.leaves.get(path, value) for path, value in found.items()]
        self._structure = jax.tree.structure(tree)
        self.fingerprint: Any = (self._structure, *map(_key, self._items))

    def __getstate__(self) -> dict[str, Any]:
        return {"tree": self.show()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ParamTree.__init__(self, state["tree"])


def _key(leaf: Any) -> Hashable:
    kind: Any = type(leaf)
    return kind, leaf if isinstance(leaf, Hashable) else IdentityKey(leaf)


def by_path(tree: Any) -> dict[str, Any]:
    """Return the leaves of a pytree by their dotted paths."""
    found = {}
    for keys, value in jax.tree_util.tree_leaves_with_path(tree):
        path = jax.tree_util.keystr(keys, simple=True, separator=".") or "params"
        if path in found:
            raise ShimError(f"Two leaves of the params have the path {path!r}. Rename one.")
        found[path] = value
    return found
