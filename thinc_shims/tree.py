"""The one walk over a tree of layers, to its shims and to its weights, native and wrapped alike."""

import collections
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from thinc.model import Model
from thinc.shims import Shim
from thinc.types import Unserializable

from . import _thinc
from .arrays import FLOAT32, Array, address_of, aligned_copy, is_float, module_of, on
from .backend.contract import Kind
from .optimizers.groups import DEFAULT_GROUP, ParamGroup
from .row_gradient import RowGradient
from .shims.base_weights import Changed, digest_of
from .shims.settings import Settings
from .shims.shim import FrameworkShim, is_filled
from .shims.slots import Slot
from .shims.views import SETTINGS, describe_hidden, support_for, view_of
from .shims.weights import PARAMETERS, Weights

_CHANGED = "thinc_shims_changed"  # The attribute that has `Weight.changed` by name.

_NO_SETTINGS = Settings()

# Layers and shims


def inner(model: Model) -> Model:
    """Return the model inside a DataParallel, which adds no step to paths, or else `model`."""
    return getattr(model, "_stands_for", model)


def nodes(model: Model) -> Iterator[tuple[str, Model]]:
    """Yield each layer once, depth first, with the positions that lead to it, such as "0/2/".

    Names would not do: `chain` makes its name of its layers' names, and loading replaces them.
    """
    seen = set()
    pending = collections.deque([("", model)])
    while pending:
        prefix, node = pending.popleft()
        node = inner(node)
        if id(node) not in seen:
            seen.add(id(node))
            yield prefix, node
            pending.extendleft((f"{prefix}{i}/", x) for i, x in reversed([*enumerate(node.layers)]))


class WrappedModel(NamedTuple):
    """One of our shims that holds a model, and where it lies."""

    prefix: str
    """The text that comes before the paths of its variables."""

    node: Model
    shim: FrameworkShim


def wrapped_in(prefix: str, node: Model) -> Iterator[WrappedModel]:
    """Yield the wrapped models of one layer, which lies at `prefix`."""
    for index, shim in enumerate(node.shims):
        if isinstance(shim, FrameworkShim) and is_filled(shim):
            yield WrappedModel(f"{prefix}shim{index}/" if index else prefix, node, shim)


def wrapped_models(model: Model) -> Iterator[WrappedModel]:
    for prefix, node in nodes(model):
        yield from wrapped_in(prefix, node)


def visible_in(prefix: str, node: Model) -> Iterator[WrappedModel]:
    """Yield a layer's wrapped models, with a view of each that a shim of Thinc's own holds."""
    for index, shim in enumerate(node.shims):
        ours = shim if isinstance(shim, FrameworkShim) else view_of(shim)
        if ours is not None and is_filled(ours):
            if ours is not shim:
                ours.layer_name = node.name
            yield WrappedModel(f"{prefix}shim{index}/" if index else prefix, node, ours)


def visible_models(model: Model) -> Iterator[WrappedModel]:
    for prefix, node in nodes(model):
        yield from visible_in(prefix, node)


def hidden_weights(model: Model) -> Iterator[tuple[str, str]]:
    """Yield the prefix of each shim whose weights can't be reached, and words that say so."""
    for prefix, node, shim in foreign_shims(model):
        if support_for(shim) is None:
            yield prefix, describe_hidden(node, shim)


def foreign_shims(model: Model) -> Iterator[tuple[str, Model, Shim]]:
    """Yield each shim of Thinc or of another package, with its layer and that layer's prefix."""
    for prefix, node in nodes(model):
        yield from ((prefix, node, x) for x in node.shims if not isinstance(x, FrameworkShim))


def empty_foreign_shims(model: Model) -> Iterator[tuple[str, Model]]:
    """Yield each layer, after its prefix, in which one of Thinc's own shims holds no model yet."""
    for prefix, node, shim in foreign_shims(model):
        if support_for(shim) is not None and view_of(shim) is None:
            yield prefix, node


def empty_slots(model: Model) -> Iterator[tuple[str, Model, FrameworkShim]]:
    """Yield each of our shims that holds no model, with its layer and that layer's prefix."""
    for prefix, node in nodes(model):
        for shim in node.shims:
            if isinstance(shim, FrameworkShim) and not is_filled(shim):
                yield prefix, node, shim


def is_lazy(model: Model) -> bool:
    """Tell whether a wrapped model will make its weights when it first runs."""
    return any(each.shim.backend.is_lazy() for each in wrapped_models(model))


def has_params(node: Model) -> bool:
    """Tell whether all of a layer's own parameters are set."""
    return all(map(node.has_param, node.param_names))


def is_built(model: Model) -> bool:
    return not (is_lazy(model) or any(empty_slots(model))) and all(map(has_params, model.walk()))


# Weights


class Weight(ABC):
    """One weight or other variable of a tree, under its path."""

    path: str
    kind: Kind

    holder: Any
    """A Thinc layer, or the `Weights` of a wrapped model."""

    name: str
    """Its name or path in the holder."""

    settings = _NO_SETTINGS
    """Those of its holder, which only `finetuning` may change."""

    @property
    def param_group(self) -> ParamGroup:
        return self.settings.group(self.name) if self.settings.has_groups else DEFAULT_GROUP

    @property
    def is_fixed(self) -> bool:
        """Whether it lies only in fixed feature extractors, which makes its kind "frozen"."""
        return self.settings.stop_gradient

    refuses_non_finite = False
    """Whether its holder skips a step on a gradient that isn't finite. Thinc's own don't."""

    def can_unfreeze(self) -> bool:
        return True

    @property
    def changed(self) -> Changed:
        """Its mark. One that has no place for a mark always counts as changed."""
        return True

    def mark_changed(self, changed: Changed = True) -> None:  # noqa: B027
        """Set the mark, which goes with the weight into copies and pickles."""

    def is_changed(self) -> bool:
        """Tell whether a step or a restore may have changed it. Loading a base doesn't count."""
        changed = self.changed
        return changed != digest_of(self.read()) if isinstance(changed, str) else changed

    def expect_unseen_steps(self) -> None:
        """Note that an optimizer which isn't Thinc's may step it from now on."""
        if self.kind == "trainable":
            self.mark_changed()
        elif self.kind == "frozen" and not self.changed:
            self.mark_changed(digest_of(self.read()))

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """A value that is equal wherever this variable is used."""

    @abstractmethod
    def read(self) -> Array:
        """Return the current value, which may be a view."""

    @functools.cached_property
    def value(self) -> Array:
        """The value as it was first read."""
        return self.read()

    @abstractmethod
    def assign(self, array: Array) -> None:
        """Copy `array` into the variable."""

    @abstractmethod
    def replace(self, array: Array) -> None:
        """Hand `array` itself to the variable, and leave the old memory unchanged."""

    @abstractmethod
    def gradient(self) -> Array | None: ...

    @abstractmethod
    def set_gradient(self, array: Array | None) -> None: ...

    def gradient_values(self) -> Array | None:
        """Return the gradient, or of a sparse one only the rows that it has."""
        return self.gradient()

    def scale_gradient(self, factor: float) -> None:
        # It is not changed in place, because `set_grad` may have been given the caller's array.
        if (gradient := self.gradient()) is not None:
            self.set_gradient(gradient * FLOAT32.type(factor))

    def swap_gradient(self, array: Array | None) -> Array | None:
        """Put `array` in the gradient's place, and return the gradient for the caller to keep."""
        found = self.gradient()
        if found is not None or array is not None:
            self.set_gradient(array)
        return found


class NativeWeight(Weight):
    """A parameter of one of Thinc's own layers."""

    holder: Model

    def __init__(self, path: str, node: Model, name: str) -> None:
        self.path, self.holder, self.name = path, node, name
        self.settings = node.attrs[SETTINGS].obj if SETTINGS in node.attrs else _NO_SETTINGS
        self.kind = "frozen" if name in self.settings.frozen else "trainable"

    @property
    def identity(self) -> tuple[int, str]:
        return self.holder.id, self.name

    @property
    def changed(self) -> Changed:
        # Thinc's step leaves no trace but a gradient of zeros.
        return self.holder.has_grad(self.name) or self._marks().get(self.name, False)

    def mark_changed(self, changed: Changed = True) -> None:
        if (marks := self._marks()).get(self.name) is not True:
            self.holder.attrs[_CHANGED] = Unserializable({**marks, self.name: changed})

    def _marks(self) -> dict[str, Changed]:
        return self.holder.attrs[_CHANGED].obj if _CHANGED in self.holder.attrs else {}

    def read(self) -> Array:
        return self.holder.get_param(self.name)

    def assign(self, array: Array) -> None:
        value = self.read()
        if getattr(value.flags, "writeable", True):  # Writing in place keeps tied layers tied.
            value[...] = on(module_of(value), array)
        else:
            self.replace(array.copy())

    def replace(self, array: Array) -> None:
        self.holder.set_param(self.name, array)

    def gradient(self) -> Array | None:
        return self.holder.maybe_get_grad(self.name)

    def set_gradient(self, array: Array | None) -> None:
        if array is None:
            if self.holder.has_grad(self.name):
                self.mark_changed()
            _thinc.drop_gradient(self.holder, self.name)
        else:
            self.holder.set_grad(self.name, array)


class WrappedWeight(Weight):
    """A variable of a wrapped model."""

    holder: Weights

    def __init__(self, prefix: str, weights: Weights, slot: Slot) -> None:
        self.holder, self.slot = weights, slot
        self.name, self.kind = weights.slots[slot], weights.kinds[slot]
        self.path, self.settings = prefix + self.name, weights.settings
        self.refuses_non_finite = not weights.is_view
        if self.is_fixed and self.kind == "trainable":
            self.kind = "frozen"

    def can_unfreeze(self) -> bool:
        is_ours = self.holder.internals.can_freeze or self.name in self.settings.frozen
        return is_ours or self.kind == "trainable"

    @property
    def identity(self) -> Slot:
        return self.slot

    @property
    def changed(self) -> Changed:
        return self.slot.changed

    def mark_changed(self, changed: Changed = True) -> None:
        self.slot.changed = changed

    def read(self) -> Array:
        return self.holder.read(self.slot)

    def assign(self, array: Array) -> None:
        self.holder.assign(self.slot, array)

    def replace(self, array: Array) -> None:
        self.holder.replace({self.slot: array})

    def gradient(self) -> Array | None:
        return self.holder.gradient(self.slot)

    def set_gradient(self, array: Array | None) -> None:
        if array is not None and self.holder.backend.keeps_gradients:  # It needs the weights' type.
            array = array.astype(self.read().dtype, copy=False)
        self.holder.set_gradient(self.slot, array)

    def gradient_values(self) -> Array | None:
        gradient = self.holder.stored_gradient(self.slot)
        return gradient.values if isinstance(gradient, RowGradient) else gradient

    def scale_gradient(self, factor: float) -> None:
        self.holder.scale_gradient(self.slot, factor)

    def swap_gradient(self, array: Array | None) -> Array | None:
        found, segment = super().swap_gradient(array), self.slot.segment
        if found is not None and segment is not None and address_of(found) == address_of(segment):
            return aligned_copy(found)  # The next sum goes to the same buffer.
        return found


def named_weights(model: Model, kinds: Collection[str], root: str = "") -> list[Weight]:
    """List each native weight, and each wrapped variable of these kinds, under its first path."""
    found: dict[Hashable, Weight] = {}
    for prefix, node in nodes(model):
        for name in filter(node.has_param, node.param_names):
            found[node.id, name] = NativeWeight(root + prefix + name, node, name)
        for where, _, shim in visible_in(root + prefix, node):
            weights = shim.weights
            for slot in weights.of_kind(*kinds):
                first = found.get(slot)
                if first is None or (first.is_fixed and not weights.settings.stop_gradient):
                    found[slot] = weight = WrappedWeight(where, weights, slot)
                    weight.path = (first or weight).path
    return list(found.values())


def read_all(weights: Sequence[Any]) -> list[Array]:
    """Read weights of one holder, in one operation where the framework has one."""
    if weights and isinstance(weights[0], WrappedWeight):
        return weights[0].holder.internals.read_all([each.slot.handle for each in weights])
    return [each.read() for each in weights]


def replace_all(arrays: Mapping[Any, Array]) -> None:
    """Replace weights of one holder, in one operation where the framework has one."""
    if isinstance(first := next(iter(arrays), None), WrappedWeight):
        first.holder.replace({each.slot: array for each, array in arrays.items()})
    else:
        for each, array in arrays.items():
            each.replace(array)


def parameters(model: Model) -> dict[str, Array]:
    """Return a copy of each weight, frozen ones included. A shared weight appears once."""
    return {weight.path: _copy(weight.value) for weight in _reachable(model, "parameters")}


def gradients(model: Model) -> dict[str, Array]:
    """Return a copy of each weight's gradient since the last step, or zeros where there is none."""
    return {weight.path: _copy(_gradient(weight)) for weight in _reachable(model, "gradients")}


def _reachable(model: Model, caller: str) -> list[Weight]:
    for _, problem in hidden_weights(model):
        warnings.warn(f"{caller}() leaves some weights out: {problem}", stacklevel=3)
    return named_weights(model, PARAMETERS)


def _gradient(weight: Weight) -> Array:
    gradient = weight.gradient() if weight.kind == "trainable" else None
    return module_of(weight.value).zeros_like(weight.value) if gradient is None else gradient


def _copy(array: Array) -> Array:
    is_half = is_float(array.dtype) and array.dtype.itemsize < FLOAT32.itemsize
    return array.astype(FLOAT32 if is_half else array.dtype, order="C")
