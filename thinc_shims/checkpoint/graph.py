"""The walk over an object graph, to save it or to plan its restore."""

from collections.abc import Collection, Iterator
from typing import Any

from thinc.model import Model
from thinc.optimizers import Optimizer
from thinc.shims import Shim

from thinc_shims import rng, tree
from thinc_shims.errors import ShimError
from thinc_shims.framework import frameworks_of_class
from thinc_shims.shims.shim import FrameworkShim

from .foreign_shims import ShimPart, foreign_part
from .frozen import base_weights
from .layers import Layer
from .optimizers import OptimizerState
from .pipelines import Pipeline, is_language
from .plain import Branch, PlainValue, is_branch, is_plain_data
from .plan import Child, Part, RestorePlan, refusal
from .records import Reader, Record, Writer, join
from .savers import with_saver
from .schedules import BareSchedule, Schedule, ScheduleRecorder
from .shims import WrappedShim
from .tensors import TensorValue, framework_savers, is_data

# No key of the user's gives this path.
RANDOM = "#random"


def _part(child: Child, path: str) -> Part:
    obj = child.obj
    if isinstance(obj, Part):
        return obj
    if isinstance(obj, Model):
        return Layer(tree.inner(obj), path)
    if isinstance(obj, ScheduleRecorder):
        return Schedule(obj, path)
    if type(obj).__module__ != "builtins" and (custom := with_saver(obj, path)) is not None:
        return custom
    if is_plain_data(obj):
        return PlainValue(obj, path, child.assign)
    if isinstance(obj, Optimizer):
        return OptimizerState(obj, path)
    if isinstance(obj, FrameworkShim):
        return WrappedShim(obj, path, path, None)
    if isinstance(obj, Shim):
        return foreign_part(obj, path, path)
    if is_language(obj):
        return Pipeline(obj, path)
    if is_data(obj):
        return TensorValue(obj, path, child.assign)
    # A Keras layer may be a torch module too, so the framework of the nearest class comes first.
    nearest = [framework.savers for framework in frameworks_of_class(type(obj))]
    for savers in (*nearest, *framework_savers().values()):
        if savers is not None and (part := savers.part(child, path)) is not None:
            return part
    if is_branch(obj):
        return Branch(obj, path)
    if isinstance(obj, Iterator):
        return BareSchedule(obj, path)
    raise ShimError(
        f"A checkpoint can't hold {path!r}, a {type(obj).__module__}.{type(obj).__name__}. If it "
        "is code, such as an optax transformation or a Keras schedule, pass only the state or the "
        "optimizer. For another type, register a saver in thinc_shims.registry.savers."
    )


def _as_saved(part: Part, kind: str) -> Part:
    """Return the part that takes a record of this type, for an object whose contents may differ."""
    if kind == Branch.type and is_branch(part.obj):
        return Branch(part.obj, part.path)
    if isinstance(part, ShimPart):
        return foreign_part(part.obj, part.path, part.prefix, kind)
    if isinstance(part, PlainValue) and kind in (PlainValue.type, TensorValue.type):
        cls = TensorValue if kind == TensorValue.type else PlainValue
        return cls(part.obj, part.path, part.assign)
    return part


def _settle() -> None:
    for savers in framework_savers().values():
        savers.settle()


def parts(objects: dict[str, Any]) -> Iterator[tuple[Part, str | None]]:
    """Yield each object, depth first, with the path that it had if it was met before."""
    first: dict[int, Part] = {}
    pending = [("", child) for child in reversed([*Branch(objects, "").children()])]
    while pending:
        parent, child = pending.pop()
        part = _part(child, join(parent, child.name))
        earlier = first.setdefault(id(part.obj), part) if part.has_identity() else part
        yield part, None if earlier is part else earlier.path
        if earlier is part:
            pending += [(part.path, inner) for inner in reversed([*part.children()])]


def save(objects: dict[str, Any], copy: bool, frozen: bool, untrained: Collection[Model]) -> Writer:
    """Gather the state of all objects and of the process's RNGs."""
    _settle()
    found = sorted(parts(objects), key=lambda pair: pair[0].is_late)
    writer = Writer(copy, None if frozen else base_weights((x for x, _ in found), untrained))
    for part, first in found:
        if first is None:
            writer.objects[part.path] = {"type": part.type, **part.save(writer)}
        else:
            writer.links[part.path] = first
    state = writer.value(RANDOM, rng.get_process_state())
    writer.objects[RANDOM] = {"type": "random", "state": state}
    return writer


def plan_restore(objects: dict[str, Any], saved: Reader, strict: bool) -> RestorePlan:
    """Match the objects with their saved records, and plan the changes without making any."""
    _settle()
    plan = RestorePlan(saved, strict)
    seen: dict[int, Part] = {}
    users: dict[str, Part] = {}
    found: list[tuple[Part, str]] = []
    absent: dict[int, Part] = {}
    pending = [("", "", child) for child in reversed([*Branch(objects, "").children()])]
    while pending:
        parent, origin, child = pending.pop()
        part, source = _part(child, join(parent, child.name)), join(origin, child.name)
        source = saved.links.get(source, source)
        record = saved.objects.get(source)
        part = part if record is None else _as_saved(part, record["type"])
        if part.has_identity() and id(part.obj) in seen:
            continue
        if record is None:
            # It isn't `seen` yet, since the checkpoint may have it under another of its paths.
            if (
                absent.setdefault(id(part.obj) if part.has_identity() else id(part), part)
                is not part
            ):
                continue
        elif record["type"] == "custom" != part.type:
            raise refusal(
                part.path,
                f"it was saved as a custom, but here it is a {type(part.obj).__name__} that the "
                f"saver {record['saver']!r} doesn't take. Register that saver, or pass its object",
            )
        elif record["type"] != part.type:
            raise refusal(
                part.path,
                f"it was saved as a {record['type']}, but here it is a {type(part.obj).__name__}",
            )
        else:
            if part.has_identity():
                seen[id(part.obj)] = part
            if users.setdefault(source, part) is not part and isinstance(part, Layer):
                plan.notes.append(
                    f"{part.path!r} and {users[source].path!r} were saved as one layer, and here "
                    "are two. Each got a copy of its state."
                )
            found.append((part, source))
        pending += [(part.path, source, inner) for inner in reversed([*part.children()])]
    for part, source in sorted(found, key=lambda pair: pair[0].is_late):
        part.check(saved.objects[source], source, plan)
    plan.missing += [x for key, part in absent.items() if key not in seen for x in part.own_names()]
    for path, record in saved.objects.items():
        if path not in users and path != RANDOM:
            plan.unused += _saved_names(path, record)
    plan.change(rng.set_process_state, saved.value(saved.objects[RANDOM]["state"]))
    plan.change(rng.Seeds.note_restore)
    return plan


def _saved_names(path: str, record: Record) -> list[str]:
    match record:
        case {"type": "layer", "params": params}:
            return list(params.values())
        case {"type": "shim" | "model", "prefix": prefix, "tensors": [_, *_] as names}:
            return [f"{prefix}/{name}" for name in names]
        case {"type": "branch" | "pipeline" | "holder"}:
            return []
    return [path]
