"""Putting a saved shim into a model or an empty slot: everything is checked, and then applied."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from thinc_shims.arrays import aligned_copy, is_float, module_of, on
from thinc_shims.backend.contract import Backend
from thinc_shims.backend.lookup import backend_named
from thinc_shims.backend.tensors import example_inputs, input_tensors
from thinc_shims.errors import UNCHANGED, LoadError, listed
from thinc_shims.framework import FRAMEWORK_NAMES, get_framework
from thinc_shims.registry import recipes

from .building import try_copy
from .serialization import SavedShim
from .slots import Slot
from .weights import SAVED, Weights


class LoadResult(NamedTuple):
    weights: Weights | None
    skipped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class LoadPlan(NamedTuple):
    saved: SavedShim
    sources: dict[Slot, str]
    extra: dict[str, Any]
    missing: list[str]
    unused: list[str]
    rounded: list[str]


def load(
    saved: SavedShim,
    weights: Weights | None,
    adopt: Callable[[Any], Weights],
    *,
    strict: bool,
    trusts_code: bool,
) -> LoadResult:
    """Check a saved shim against a model, and then load it.

    `weights` is None for an empty slot, which `adopt` fills with a module.
    """
    if weights is not None and weights.backend.name != saved.framework:
        raise LoadError(
            f"The data was saved from {saved.framework or 'an empty slot'}, but this model is in "
            f"{weights.backend.name}. Load it into the model that it was saved from. {UNCHANGED}"
        )
    if saved.framework is None:
        return LoadResult(None)
    is_builtin = saved.architecture is not None and saved.framework in FRAMEWORK_NAMES
    if is_builtin and (reader := get_framework(saved.framework).legacy_reader):
        saved = reader.unpack(saved, None if weights is None else weights.backend, trusts_code)

    rebuilt = weights is None
    if weights is None:
        weights = adopt(_rebuild(saved))
    elif weights.backend.is_lazy() and (other := try_copy(weights.backend)) is not None:
        make_plan(saved, built(saved, Weights(other, weights.key_id)), strict, rebuilt)
    plan = make_plan(saved, built(saved, weights, rebuilt), strict, rebuilt)
    untied = _apply(plan, weights, rebuilt)
    return LoadResult(weights, (*plan.missing, *plan.unused), _notes(plan, untied, weights.backend))


def _rebuild(saved: SavedShim) -> Any:
    if saved.architecture is None:
        raise LoadError(
            f"The data holds the weights of a {saved.class_name}, but not how to make one. Load "
            "it into a wrapped instance. To fill an empty slot, decorate the class or its factory "
            'with @thinc_shims.register("name.v1") and save again.'
        )
    if saved.architecture["kind"] == "recipe":
        if saved.framework in FRAMEWORK_NAMES:
            backend_named(saved.framework)  # This gives advice if the framework isn't installed.
        return recipes.rebuild(saved.architecture)
    return backend_named(str(saved.framework)).rebuild(saved.architecture)


def built(saved: SavedShim, weights: Weights, rebuilt: bool = False) -> Weights:
    """Make the variables of a lazy model, from the saved shapes or from an example input."""
    backend = weights.backend
    if rebuilt or backend.is_lazy():
        aliases = {path: saved.tensors[first] for path, first in saved.aliases.items()}
        backend.allocate({**saved.tensors, **aliases})
    if backend.is_lazy() and (saved.tensors or saved.unnamed):
        if saved.inputs is not None:
            backend.build(example_inputs(backend, saved.inputs))
        elif (example := backend.example()) is not None:
            backend.build(input_tensors(backend, example))
    return weights.refresh()


def make_plan(saved: SavedShim, weights: Weights, strict: bool, rebuilt: bool) -> LoadPlan:
    """Match the saved tensors with the model's variables, or raise `LoadError`."""
    backend = weights.backend
    if saved.unnamed is not None:
        saved = saved.holding(saved.unnamed(backend))
    paths = {path: slot for path, slot in weights.paths.items() if weights.kinds[slot] in SAVED}
    stored = {**{path: path for path in saved.tensors}, **saved.aliases}
    sources: dict[Slot, str] = {}
    rounded = []
    for path, slot in paths.items():
        if path not in stored:
            continue
        info, current = saved.tensors[stored[path]], weights.read(slot)
        if tuple(info.shape) != current.shape:
            raise LoadError(
                f"Can't load {path!r}: saved as {tuple(info.shape)}, but the model has "
                f"{current.shape}. Build the model with the sizes it was trained with. {UNCHANGED}"
            )
        if not rebuilt and not _fits(path, saved, stored[path], current.dtype):
            rounded.append(path)
        first = sources.setdefault(slot, stored[path])
        if first != stored[path] and saved.read(first).tobytes() != saved.read(path).tobytes():
            raise LoadError(
                f"Can't load {path!r}: the model ties it to {weights.slots[slot]!r}, but the two "
                f"were saved with different values. Untie them. {UNCHANGED}"
            )
    missing = [path for path, slot in paths.items() if slot not in sources]
    unused = [path for path in stored if path not in paths]
    extra, own_extra = saved.extra(backend) or {}, backend.extra_state() or {}
    missing += [key for key in own_extra if key not in extra]
    unused += [key for key in extra if key not in own_extra]
    unbuilt = "The model isn't built, and the data doesn't say how: call initialize(X) first. "
    if unused and not sources and backend.is_lazy():
        raise LoadError(unbuilt + UNCHANGED)
    if strict and (missing or unused):
        raise LoadError(
            f"The data doesn't fit the model. {_differences(missing, unused)} "
            f"{unbuilt if unused and backend.is_lazy() else ''}To load the rest, pass "
            f"strict=False to wrap or to the shim's from_bytes. {UNCHANGED}"
        )
    extra = {key: item for key, item in extra.items() if key not in unused}
    return LoadPlan(saved, sources, extra, missing, unused, rounded)


def _fits(path: str, saved: SavedShim, source: str, dtype: numpy.dtype) -> bool:
    """Tell whether a tensor keeps its values in the model's type. Only floats may be rounded."""
    found = saved.tensors[source].dtype
    if found == dtype:
        return True
    array = saved.read(source)
    with numpy.errstate(all="ignore"):
        converted = array.real.astype(dtype)
    if is_float(found) == is_float(dtype) and (converted.astype(found) == array).all():
        return True
    if is_float(found) and is_float(dtype) and (numpy.isinf(converted) == numpy.isinf(array)).all():
        return False
    raise LoadError(
        f"Can't load {path!r}: saved as {found}, with values that the model's {dtype} can't "
        f"hold. Build the model with the types it was trained with. {UNCHANGED}"
    )


def _apply(plan: LoadPlan, weights: Weights, rebuilt: bool) -> list[str]:
    """Carry out a plan, and return the paths that were saved tied and can't be tied here."""
    saved, backend = plan.saved, weights.backend
    # This comes first, because it runs the model's own code, which may refuse.
    if plan.extra:
        before = copy.deepcopy(backend.extra_state())
        try:
            backend.set_extra_state(plan.extra)
        except BaseException:
            backend.set_extra_state(before or {})
            raise
    for slot, source in plan.sources.items():
        array = saved.read(source)
        if rebuilt:  # It gets the saved type, which may not be the one that the recipe makes.
            weights.replace({slot: on(module_of(weights.read(slot)), aligned_copy(array))})
        else:
            weights.assign(slot, array)
        slot.master = None
        if rebuilt and source in saved.frozen:
            backend.freeze(slot.handle)
        elif weights.kinds[slot] == "trainable":
            weights.set_gradient(slot, None)  # It was computed at other weights.
    untied = []
    for path, first in saved.aliases.items():
        own, other = weights.paths.get(path), weights.paths.get(first)
        if own and other and own is not other and not backend.tie(path, other.handle):
            untied.append(path)
    backend.loaded()
    return untied


def _differences(missing: list[str], unused: list[str]) -> str:
    parts = [("Not in the data", missing), ("Not in the model", unused)]
    return " ".join(f"{where}: {listed(paths)}." for where, paths in parts if paths)


def _notes(plan: LoadPlan, untied: list[str], backend: Backend) -> tuple[str, ...]:
    notes = []
    if plan.missing or plan.unused:
        notes.append(f"skipped some state. {_differences(plan.missing, plan.unused)}")
    if plan.rounded:
        notes.append(f"rounded {listed(plan.rounded)} to the model's narrower float type.")
    if untied:
        notes.append(f"loaded {listed(untied)} as copies: they were saved tied, and here are not.")
    then, now = plan.saved.architecture or {}, backend.recipe() or {}
    if now and then.get("name") == now["name"]:
        changed = [
            key for key, item in now["kwargs"].items() if then["kwargs"].get(key, item) != item
        ]
        if changed:
            notes.append(f"{now['name']!r} was saved with other values for {listed(changed)}.")
    return tuple(notes)
