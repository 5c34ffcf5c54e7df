"""Loading arrays by path into a whole tree, all or nothing."""

import difflib
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy
from thinc.model import Model

from thinc_shims import tree
from thinc_shims.arrays import Array, address_of, aligned_copy, overlapping
from thinc_shims.backend.contract import SAVED
from thinc_shims.checkpoint.deferred_restore import DeferredRestore
from thinc_shims.devices import device_of, moved
from thinc_shims.errors import UNCHANGED, LoadError, listed
from thinc_shims.shims import loading
from thinc_shims.shims.array_load import ArrayLoad

_NEAREST = 5


class IncompatibleKeys(NamedTuple):
    """The model's paths that got no array, and the arrays' keys that the model doesn't have."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _NativeLoad:
    """The part that `ArrayLoad` has for a wrapped model, for one of Thinc's own layers."""

    def __init__(self, prefix: str, node: Model) -> None:
        self.prefix, self.node = prefix, node
        names = filter(node.has_param, node.param_names)
        self.values: dict[str, Array] = {name: node.get_param(name) for name in names}
        self.arrays: dict[str, numpy.ndarray] = {}

    def paths(self) -> list[str]:
        return list(self.node.param_names)

    def has(self, name: str) -> bool:
        return name in self.values or self.node.has_param(name) is None

    def identity(self, name: str) -> Hashable:
        """Thinc's layers are tied by being given one array."""
        if (value := self.values.get(name)) is None or not value.size:
            return self, name
        return address_of(value), value.shape, value.strides, value.dtype

    def missing(self) -> list[str]:
        return [name for name in self.node.param_names if name not in self.arrays]

    def check(self, strict: bool) -> Iterator[str]:
        """Raise `LoadError` if an array doesn't fit, and yield the paths that will be rounded."""
        for name in self.node.param_names:
            path, array = self.prefix + name, self.arrays.get(name)
            if name not in self.values and (strict or array is not None):
                raise LoadError(
                    f"Can't load {path!r}: its layer {self.node.name!r} isn't initialized. "
                    f"Call model.initialize(X, Y) first. {UNCHANGED}"
                )
            if array is not None:
                loading.check_shape(path, array.shape, self.values[name].shape)
                if not loading.is_exact_in(path, array, self.values[name].dtype):
                    yield path


_Holder = ArrayLoad | _NativeLoad


class TreeLoad:
    """One load. It copies only the models that have their own loading code, to undo a failure."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # For each layer, these are its holders, each with the step that leads to its paths.
        self._inside: dict[int, list[tuple[str, _Holder]]] = {}
        self._holders: list[_Holder] = []
        by_shim: dict[int, ArrayLoad] = {}
        for prefix, node in tree.nodes(model):
            self._holders.append(native := _NativeLoad(prefix, node))
            inside = self._inside[id(node)] = [("", native)]
            for where, _, shim in tree.visible_in(prefix, node):
                if DeferredRestore.on(node) is not None:
                    raise LoadError(
                        f"{shim.label}: restored weights are waiting for it to be built. "
                        f"Call model.initialize(X) first. {UNCHANGED}"
                    )
                if id(shim) not in by_shim:
                    by_shim[id(shim)] = ArrayLoad(where, shim)
                    self._holders.append(by_shim[id(shim)])
                inside.append((where.removeprefix(prefix), by_shim[id(shim)]))
        self._wrapped = list(by_shim.values())
        self._native = [x for x in self._holders if isinstance(x, _NativeLoad)]

    def run(
        self, arrays: Mapping[str, numpy.ndarray], strict: bool
    ) -> tuple[IncompatibleKeys, list[str]]:
        """Load, and return what was skipped and the paths that were rounded."""
        strays = self._hand_out(self._apart_from_model(arrays))
        self._refuse_hidden_weights(strays, strict)
        rounded = [path for each in self._native for path in each.check(strict)]
        for each in self._wrapped:
            each.check()
        try:
            for each in self._wrapped:
                each.run_own_code()
            found = self._compare(list(arrays), strays, strict)
        except BaseException:
            for each in reversed(self._wrapped):
                each.undo()
            raise
        for each in self._wrapped:
            each.finish()
            rounded += [each.prefix + x for x in each.plan.rounded] if each.plan else []
        self._write_native()
        return found, rounded

    def _apart_from_model(self, arrays: Mapping[str, numpy.ndarray]) -> dict[str, numpy.ndarray]:
        """Copy the arrays that are views of weights, which the load would change under its feet."""
        own = {each.identity(x): each.values[x] for each in self._native for x in each.values}
        for weights in (each.weights for each in self._wrapped if each.weights.backend.in_place):
            own |= {slot: weights.read(slot) for slot in weights.of_kind(*SAVED)}
        given = list({id(array): array for array in arrays.values()}.values())
        shared = overlapping([*given, *[x for x in own.values() if isinstance(x, numpy.ndarray)]])
        copies = {id(array): array.copy() for i, array in enumerate(given) if i in shared}
        return {key: copies.get(id(array), array) for key, array in arrays.items()}

    def _places(self, key: str) -> Iterator[tuple[_Holder, str]]:
        """Yield each holder on the way that a key describes, with the rest of the key."""
        node = tree.inner(self.model)
        while True:
            for step, holder in self._inside[id(node)]:
                if key.startswith(step):
                    yield holder, key.removeprefix(step)
            step, slash, key = key.partition("/")
            is_position = slash and step.isdecimal() and str(int(step)) == step
            if not is_position or int(step) >= len(node.layers):
                return
            node = tree.inner(node.layers[int(step)])

    def _hand_out(self, arrays: Mapping[str, numpy.ndarray]) -> list[str]:
        """Give each array to all that hold its weight, and return the keys that lead to none."""
        keys: dict[Hashable, str] = {}
        strays = []
        for key, array in arrays.items():
            places = list(self._places(key))
            # A wrapped model may have a use for any key: it may be lazy, or rename keys.
            found = [x for x in places if x[0].has(x[1])]
            found = found or [x for x in places if isinstance(x[0], ArrayLoad)]
            if not found:
                strays.append(key)
                continue
            holder, path = found[-1]
            first = keys.setdefault(holder.identity(path), key)
            if arrays[first] is not array and not loading.has_same_values(arrays[first], array):
                raise LoadError(
                    f"Can't load {key!r}: the model ties it to {first!r}, but the two have "
                    f"different values. Leave one of them out, or untie them. {UNCHANGED}"
                )
            holder.arrays[path] = array
        for holder in self._holders:
            for path in holder.paths():
                if (given := keys.get(holder.identity(path))) is not None:
                    holder.arrays[path] = arrays[given]
        return strays

    def _refuse_hidden_weights(self, strays: list[str], strict: bool) -> None:
        """Refuse a part whose weights can't be listed, if all must load or a key leads there."""
        hidden = dict(tree.hidden_weights(self.model))
        for prefix, node in tree.empty_foreign_shims(self.model):
            hidden[prefix] = f"layer {node.name!r} holds no model yet. Initialize it first."
        for prefix, _, empty in tree.empty_slots(self.model):
            hidden[prefix] = (
                f"{empty.label} holds no model, and arrays don't say how to make one. "
                "Initialize it first, or wrap an instance."
            )
        for prefix, problem in hidden.items():
            if strict or any(key.startswith(prefix) for key in strays):
                raise LoadError(f"Can't load the arrays: {problem} {UNCHANGED}")

    def _compare(self, keys: list[str], strays: list[str], strict: bool) -> IncompatibleKeys:
        """Find what only one side has, and raise `LoadError` if that is too much."""
        unexpected = list(strays)
        for each in self._wrapped:
            each.check_built(strict)
            unexpected += [each.prefix + path for path in each.plan.unused] if each.plan else []
        missing: dict[Hashable, str] = {}
        loaded = set()
        for holder in self._holders:
            left_out = dict.fromkeys(holder.missing())
            loaded |= {holder.identity(path) for path in holder.paths() if path not in left_out}
            for path in left_out:
                missing.setdefault(holder.identity(path), holder.prefix + path)
        found = IncompatibleKeys([x for key, x in missing.items() if key not in loaded], unexpected)
        if not loaded and len(unexpected) >= len(keys) and (keys or missing):
            raise LoadError(f"{_nothing_matches(keys, found.missing_keys)} {UNCHANGED}")
        if strict and any(found):
            raise LoadError(
                f"The arrays don't fit the model. {loading.differences(*found)} To load the rest, "
                f"pass strict=False. {UNCHANGED}"
            )
        return found

    def _write_native(self) -> None:
        """Give Thinc's layers new arrays, as pending backprops and `use_params` hold the old."""
        old = {each.identity(x): each.values[x] for each in self._native for x in each.values}
        identities = list(old)
        views = {identities[index] for index in overlapping(list(old.values()))}
        new: dict[Hashable, Array] = {}
        for each in self._native:
            for name, array in each.arrays.items():
                weight = tree.NativeWeight(each.prefix + name, each.node, name)
                value, identity = each.values[name], each.identity(name)
                if identity not in new:
                    new[identity] = moved(aligned_copy(array, value.dtype), device_of(value))
                if identity in views:  # A matrix and its transpose stay tied only in their memory.
                    weight.assign(new[identity])
                else:
                    weight.replace(new[identity])
                weight.set_gradient(None)


def _nothing_matches(keys: list[str], paths: list[str]) -> str:
    if not keys or not paths:
        return "The model has no weights to load." if keys else "There are no arrays to load."
    # The usual slip is a prefix that only one side has.
    key = keys[0]
    nearest = [path for path in paths if path.endswith(key) or key.endswith(path)]
    nearest = nearest[:_NEAREST] or difflib.get_close_matches(key, paths, _NEAREST, 0)
    return (
        f"No key is a path of the model. The nearest paths to {key!r} are {listed(nearest)}. "
        "Rename the keys, or load into the layer that they were saved from."
    )
