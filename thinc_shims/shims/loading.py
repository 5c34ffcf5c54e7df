"""Putting a saved shim into a model or an empty slot, all or nothing.

Everything is checked, and then applied. Where the model's own code takes part, nothing can be
checked beforehand, so that code runs first and is undone if it fails.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy

from thinc_shims.arrays import aligned_copy, is_float, module_of, on
from thinc_shims.backend.contract import SAVED, Backend
from thinc_shims.backend.hooks import SavedState
from thinc_shims.backend.lookup import backend_named, internals_of
from thinc_shims.backend.tensors import example_inputs, input_tensors
from thinc_shims.devices import device_of, moved
from thinc_shims.errors import UNCHANGED, LoadError, listed
from thinc_shims.framework import FRAMEWORK_NAMES, get_framework, passes_through
from thinc_shims.registry import recipes

from .base_weights import check_base, digest_of
from .building import try_copy
from .rollback import Rollback
from .serialization import SavedShim
from .slots import Slot
from .weights import Weights

UNBUILT = "The model isn't built, and the data doesn't say how: call initialize(X) first. "


class LoadResult(NamedTuple):
    weights: Weights | None
    skipped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    plan: "LoadPlan | None" = None


class LoadPlan(NamedTuple):
    saved: SavedShim
    sources: dict[Slot, str]
    extra: dict[str, Any]
    missing: list[str]
    unused: list[str]
    rounded: list[str]
    untied: tuple[str, ...] = ()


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

    rebuilt, trial = weights is None, None
    if weights is None:
        weights = adopt(_rebuild(saved))
    elif weights.backend.is_lazy() and (other := try_copy(weights.backend)) is not None:
        trial = built(saved, Weights(other, weights.key_id))
    if trial is None:
        built(saved, weights, rebuilt)
    if saved.is_outline:
        saved = _with_first_values(saved, weights)
    elif rebuilt:
        saved = on_base(saved, weights, needs_all=True)
    if needs_hooks(saved, trial or weights):
        with contextlib.nullcontext() if rebuilt else undone_on_failure(weights):
            plan = run_hooks(saved, built(saved, weights) if trial else weights, strict, rebuilt)
    else:
        if trial is not None:
            make_plan(saved, trial, strict, rebuilt)
            built(saved, weights)
        plan = apply(make_plan(saved, weights, strict, rebuilt), weights, rebuilt)
    drop_gradients(weights, plan.missing)
    return LoadResult(weights, (*plan.missing, *plan.unused), _notes(plan, weights.backend), plan)


def _rebuild(saved: SavedShim) -> Any:
    if saved.architecture is None and saved.obstacle:
        raise LoadError(
            f"The data holds the weights of a {saved.class_name}, but not how to make one, "
            f"because of {saved.obstacle} Or load it into a wrapped instance."
        )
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


def _with_first_values(saved: SavedShim, weights: Weights) -> SavedShim:
    """Have an outline read each variable from the model that was just made of it."""

    def read(path: str) -> numpy.ndarray:
        info, slot = saved.tensors[path], weights.paths.get(path)
        if slot is None or (value := weights.read(slot)).shape != info.shape:
            return numpy.zeros(info.shape, info.dtype)  # The model's own loading code makes it.
        return on(numpy, value).astype(info.dtype)

    return dataclasses.replace(saved, read=read)


def on_base(saved: SavedShim, weights: Weights, needs_all: bool) -> SavedShim:
    """Check the weights that the data leaves out, and have it read them from the model.

    Unless it `needs_all`, one that the model lacks is passed over, and so turns out unused.
    """
    if not saved.left_out:
        return saved
    slots: dict[str, Slot] = {}
    stored = _stored(saved)
    present = {source for path, source in stored.items() if path in weights.paths}
    for path, source in stored.items():
        if source in saved.left_out and path in weights.paths:
            if slots.get(source) is not (slot := weights.paths[path]):
                check_base(path, weights.read(slot), saved.left_out[source])
            slots[source] = slot
        elif source in saved.left_out and source not in present and needs_all:
            check_base(path, None, saved.left_out[source])

    def read(name: str) -> numpy.ndarray:
        slot = slots.get(stored.get(name, name))
        return saved.read(name) if slot is None else on(numpy, weights.read(slot))

    return dataclasses.replace(saved, read=read)


def make_plan(saved: SavedShim, weights: Weights, strict: bool, rebuilt: bool) -> LoadPlan:
    """Match the saved tensors with the model's variables, or raise `LoadError`."""
    backend = weights.backend
    if saved.unnamed is not None:
        saved = saved.holding(saved.unnamed(backend))
    paths = weights.saved_paths()
    stored = _stored(saved)
    sources: dict[Slot, str] = {}
    rounded = []
    for path, slot in paths.items():
        if path not in stored:
            continue
        info, current = saved.tensors[stored[path]], weights.read(slot)
        check_shape(path, tuple(info.shape), current.shape)
        if not rebuilt and not _fits(path, saved, stored[path], current.dtype):
            rounded.append(path)
        _check_tie(path, saved, sources.setdefault(slot, stored[path]), weights)
    missing = [path for path, slot in paths.items() if slot not in sources]
    unused = [path for path in stored if path not in paths]
    extra = saved.extra(backend) or {}
    own_extra = (backend.extra_state() or {}) if saved.has_extra else {}
    optional = weights.internals.optional_state()
    missing += [key for key in own_extra if key not in extra and key not in optional]
    unused += [key for key in extra if key not in own_extra]
    extra = {key: item for key, item in extra.items() if key not in unused}
    return _checked(LoadPlan(saved, sources, extra, missing, unused, rounded), backend, strict)


def _stored(saved: SavedShim) -> dict[str, str]:
    """Map each saved path to the one under which its tensor lies."""
    return {**{path: path for path in saved.tensors}, **saved.aliases}


def _checked(plan: LoadPlan, backend: Backend, strict: bool) -> LoadPlan:
    missing, unused = plan.missing, plan.unused
    if unused and not plan.sources and backend.is_lazy():
        raise LoadError(UNBUILT + UNCHANGED)
    if strict and (missing or unused):
        raise LoadError(
            f"The data doesn't fit the model. {differences(missing, unused)} "
            f"{UNBUILT if unused and backend.is_lazy() else ''}To load the rest, pass "
            f"strict=False to wrap or to the shim's from_bytes. {UNCHANGED}"
        )
    return plan


def check_shape(path: str, saved: tuple[int, ...], own: tuple[int, ...]) -> None:
    if saved != own:
        raise LoadError(
            f"Can't load {path!r}: saved as {saved}, but the model has "
            f"{own}. Build the model with the sizes it was trained with. {UNCHANGED}"
        )


def _check_tie(path: str, saved: SavedShim, first: str, weights: Weights) -> None:
    """Refuse a value for `path` that differs from `first`, which goes to the same variable."""
    source = saved.aliases.get(path, path)
    if first != source and saved.read(first).tobytes() != saved.read(source).tobytes():
        raise LoadError(
            f"Can't load {path!r}: the model ties it to {weights.slots[weights.paths[path]]!r}, "
            f"but the two were saved with different values. Untie them. {UNCHANGED}"
        )


def _fits(path: str, saved: SavedShim, source: str, dtype: numpy.dtype) -> bool:
    return saved.tensors[source].dtype == dtype or is_exact_in(path, saved.read(source), dtype)


def is_exact_in(path: str, array: numpy.ndarray, dtype: numpy.dtype) -> bool:
    """Tell whether a tensor keeps its values in the model's type. Only floats may be rounded."""
    found = array.dtype
    if found == dtype:
        return True
    with numpy.errstate(all="ignore"):
        converted = (array if dtype.kind == "c" else array.real).astype(dtype)
    if is_float(found) == is_float(dtype) and has_same_values(converted.astype(found), array):
        return True
    if is_float(found) and is_float(dtype) and (numpy.isinf(converted) == numpy.isinf(array)).all():
        return False
    raise LoadError(
        f"Can't load {path!r}: saved as {found}, with values that the model's {dtype} can't "
        f"hold. Build the model with the types it was trained with. {UNCHANGED}"
    )


def has_same_values(first: numpy.ndarray, second: numpy.ndarray) -> bool:
    """Compare arrays of any types and layouts. A NaN equals a NaN."""
    if first.shape != second.shape:
        return False
    is_equal = first == second
    return bool(is_equal.all() or (is_equal | (numpy.isnan(first) & numpy.isnan(second))).all())


def apply(plan: LoadPlan, weights: Weights, rebuilt: bool) -> LoadPlan:
    """Carry out a plan, and add the paths that were saved tied and can't be tied here."""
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
        if source in saved.left_out:
            pass
        elif rebuilt:  # It gets the saved type, which may not be the one that the recipe makes.
            array = aligned_copy(saved.read(source))
            weights.replace({slot: on(module_of(weights.read(slot)), array)})
        else:
            weights.assign(slot, saved.read(source))
        if rebuilt and source in saved.frozen:
            backend.freeze(slot.handle)
    untied = []
    for path, first in saved.aliases.items():
        own, other = weights.paths.get(path), weights.paths.get(first)
        if own and other and own is not other and not backend.tie(path, other.handle):
            untied.append(path)
    backend.loaded()
    weights.refresh()
    return plan._replace(untied=tuple(untied))


def drop_gradients(weights: Weights, missing: Iterable[str] = ()) -> None:
    """Drop the gradients and float32 masters of the weights that a load has replaced."""
    skipped = set(map(weights.paths.get, missing))
    for slot in weights.of_kind(*SAVED):
        if slot not in skipped:
            slot.master = None
            if weights.kinds[slot] == "trainable":
                weights.set_gradient(slot, None)


# Through the model's own code


def needs_hooks(saved: SavedShim, weights: Weights) -> bool:
    """Tell whether the model's own code takes part in loading this data."""
    hooks = weights.internals.state_hooks()
    is_left_to_callback = saved.callback is not None and not saved.has_extra
    return not is_left_to_callback and hooks.are_needed(saved.record(weights.backend))


@contextlib.contextmanager
def undone_on_failure(weights: Weights) -> Iterator[None]:
    rollback = Rollback(weights)
    try:
        with apart_from_host(weights):
            yield
    except BaseException:
        rollback.undo()
        raise


@contextlib.contextmanager
def apart_from_host(weights: Weights) -> Iterator[None]:
    """Give a hosted model memory of its own inside the block, and then its host the new values.

    The model's code writes in place. The host's memory is what a rollback and a pending backprop
    go back to, and some frameworks don't allow writing to it.
    """
    if (follow_host := weights.follow_host) is None:
        yield
        return
    weights.follow_host = None
    try:
        weights.replace({x: aligned_copy(weights.read(x)) for x in weights.of_kind(*SAVED)})
        yield
    finally:
        weights.follow_host = follow_host
    weights.flush()


def run_hooks(saved: SavedShim, weights: Weights, strict: bool, rebuilt: bool) -> LoadPlan:
    """Load through the model's own code, and then check the outcome as `make_plan` would have.

    The caller undoes it if it fails, and drops the gradients if it doesn't.
    """
    backend = weights.backend
    if saved.unnamed is not None:
        saved = saved.holding(saved.unnamed(backend))
    stored = _stored(saved)
    if rebuilt:
        _take_types(saved, weights)
    state = SavedState(
        {path: tuple(saved.tensors[source].shape) for path, source in stored.items()},
        lambda path: saved.read(stored[path]),
        functools.partial(_assign, saved, backend),
        saved.extra(backend) or {},
        saved.record(backend),
        is_plain=not saved.has_extra,
    )
    try:
        with apart_from_host(weights):
            missing, unused = weights.internals.state_hooks().load(state)
    except Exception as error:
        if passes_through(error):
            raise
        if isinstance(error, LoadError):
            raise LoadError(f"{str(error).removesuffix(UNCHANGED).strip()} {UNCHANGED}") from error
        raise LoadError(
            f"The model's own loading code failed. {type(error).__name__}: {error}\n"
            f"{UNBUILT if backend.is_lazy() else ''}{UNCHANGED}"
        ) from error
    backend.loaded()
    weights.refresh().forget_memory()
    if state.is_plain and stored.keys() - set(unused) <= weights.paths.keys():
        # Nothing was renamed, so what wasn't given has come from the model itself.
        own = list(weights.saved_paths())
        missing = [path for path in own if path not in stored or path in missing]
    sources, rounded = _outcome(saved, weights, set(missing), set(unused))
    missing = [x for x in missing if x in stored or weights.paths.get(x) not in sources]
    plan = _checked(LoadPlan(saved, sources, {}, missing, unused, rounded), backend, strict)
    for slot, source in sources.items():
        if rebuilt and source in saved.frozen:
            backend.freeze(slot.handle)
    untied = _tie_equal(saved.aliases, weights)
    weights.refresh()
    return plan._replace(untied=untied)


def _take_types(saved: SavedShim, weights: Weights) -> None:
    """Give a rebuilt model's variables the saved types."""
    for path, source in _stored(saved).items():
        if (slot := weights.paths.get(path)) is not None:
            value, dtype = weights.read(slot), saved.tensors[source].dtype
            if value.dtype != dtype:
                weights.replace({slot: aligned_copy(value, dtype)})


def _assign(saved: SavedShim, backend: Backend, path: str, handle: Any) -> None:
    # The model's code may have made the variable just now, so it has no slot yet.
    array, current = saved.read(saved.aliases.get(path, path)), backend.read(handle)
    check_shape(path, array.shape, current.shape)
    array = moved(array, device_of(current))
    if backend.in_place:
        current[...] = array
    backend.write(handle, current if backend.in_place else aligned_copy(array, current.dtype))


def _outcome(
    saved: SavedShim, weights: Weights, missing: set[str], unused: set[str]
) -> tuple[dict[Slot, str], list[str]]:
    """Find the saved tensor from which each variable came, and the paths that were rounded.

    A variable that the model's code has renamed is known by its value.
    """
    stored, rounded = _stored(saved), []
    paths = weights.saved_paths()
    sources: dict[Slot, str] = {}
    for path, slot in paths.items():
        if path not in stored or path in missing:
            continue
        info, value = saved.tensors[stored[path]], weights.read(slot)
        if tuple(info.shape) != value.shape:
            continue
        if info.dtype != value.dtype:
            with numpy.errstate(all="ignore"):
                cast = saved.read(stored[path]).real.astype(value.dtype)
            # Any other value is the work of the model's code, which may quantize, for one.
            if _is_same(cast, value) and not _fits(path, saved, stored[path], value.dtype):
                rounded.append(path)
        _check_tie(path, saved, sources.setdefault(slot, stored[path]), weights)
    taken = {stored[path] for path in stored if path in paths or path in unused}
    spare: dict[str, list[str]] = {}
    for source in saved.tensors:
        if source not in taken:
            spare.setdefault(digest_of(saved.read(source)), []).append(source)
    for path, slot in paths.items() if spare else ():
        is_new = slot not in sources and path not in missing
        if is_new and (equal := spare.get(digest_of(weights.read(slot)))):
            sources[slot] = equal.pop(0)
    return sources, rounded


def _is_same(first: Any, second: Any) -> bool:
    return digest_of(first) == digest_of(second)


def _tie_equal(aliases: Mapping[str, str], weights: Weights) -> tuple[str, ...]:
    """Tie what was saved tied, unless the model's code set it apart. List what can't be tied."""
    untied = []
    for path, first in aliases.items():
        own, other = weights.paths.get(path), weights.paths.get(first)
        if own and other and own is not other:
            is_equal = _is_same(weights.read(own), weights.read(other))
            if is_equal and not weights.backend.tie(path, other.handle):
                untied.append(path)
    return tuple(untied)


def unchanged(saved: SavedShim, weights: Weights) -> LoadPlan:
    """Make the outcome of loading data that the model holds already."""
    sources = {weights.paths[path]: source for path, source in _stored(saved).items()}
    untied = _tie_equal(saved.aliases, weights)
    weights.refresh()
    return LoadPlan(saved, sources, {}, [], [], [], untied)


def overwrite(saved: SavedShim, weights: Weights) -> LoadPlan:
    """Load the variables that fit, without the model's own code."""
    return apply(make_plan(saved, weights, strict=False, rebuilt=False), weights, rebuilt=False)


def run_callback(
    weights: Weights | None, call: Callable[[], Any], adopt: Callable[[Any], Weights]
) -> LoadResult:
    """Load through the user's function, which returns the same model or another."""
    if weights is None:
        return LoadResult(adopt(call()))
    with undone_on_failure(weights):
        if (module := call()) is not weights.backend.module:
            return LoadResult(adopt(module))
    weights.refresh().forget_memory()
    drop_gradients(weights)
    return LoadResult(weights)


# Messages


def differences(missing: list[str], unused: list[str]) -> str:
    parts = [("Not in the data", missing), ("Not in the model", unused)]
    return " ".join(f"{where}: {listed(paths)}." for where, paths in parts if paths)


def kept_state_notes(saved: SavedShim, backend: Backend) -> list[str]:
    """Point out the extra state that the model has, and that the data is too old to hold."""
    kept = [key for key in internals_of(backend).optional_state() if key not in saved.extra_keys]
    if not kept or not saved.has_extra or saved.unnamed is not None:
        return []
    return [
        f"kept its own {listed(kept)}, which the data doesn't hold. Make sure that the model was "
        "adapted as the saved one was, and save it again."
    ]


def _notes(plan: LoadPlan, backend: Backend) -> tuple[str, ...]:
    notes, untied = [], plan.untied
    if plan.missing or plan.unused:
        notes.append(f"skipped some state. {differences(plan.missing, plan.unused)}")
    if plan.rounded:
        notes.append(f"rounded {listed(plan.rounded)} to the model's narrower float type.")
    if untied:
        notes.append(f"loaded {listed(untied)} as copies: they were saved tied, and here are not.")
    notes += kept_state_notes(plan.saved, backend)
    then, now = plan.saved.architecture or {}, backend.recipe() or {}
    if now and then.get("name") == now["name"]:
        changed = [
            key for key, item in now["kwargs"].items() if then["kwargs"].get(key, item) != item
        ]
        if changed:
            notes.append(f"{now['name']!r} was saved with other values for {listed(changed)}.")
    return tuple(notes)
