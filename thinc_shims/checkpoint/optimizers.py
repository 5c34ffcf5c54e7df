"""A Thinc `Optimizer`: its settings, and each weight's state under that weight's path."""

import functools
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy
from thinc.backends import get_current_ops
from thinc.optimizers import Optimizer
from thinc.util import is_xp_array

from thinc_shims.arrays import on
from thinc_shims.errors import ShimError
from thinc_shims.optimizers.groups import STATE_TABLES
from thinc_shims.optimizers.sparse import RowAverages

from . import sparse
from .plain import is_plain_data
from .plan import Child, Part, RestorePlan, refusal
from .records import Reader, Record, Writer
from .savers import with_saver
from .schedules import ScheduleRecorder


class Attributes(NamedTuple):
    """What an optimizer holds. A subclass may add to each part."""

    tables: dict[str, dict]
    """Its state by optimizer key."""

    settings: dict[str, Any]
    unsaved: list[str]
    """The names of the attributes that are no plain data."""


class OptimizerState(Part):
    type = "optimizer"
    is_late = True
    obj: Optimizer

    def children(self) -> Iterator[Child]:
        schedules: dict[str, Any] = self.obj.schedules
        for name, schedule in schedules.items():
            if (
                not isinstance(schedule, ScheduleRecorder)
                and with_saver(schedule, self.path) is None
            ):
                schedules[name] = ScheduleRecorder(
                    schedule, getattr(self.obj, name), self.obj.nr_update
                )
            yield Child(f"schedules/{name}", schedules[name])

    def _attributes(self) -> Attributes:
        optimizer = self.obj
        slots = [x for cls in type(optimizer).__mro__ for x in vars(cls).get("__slots__", ())]
        tables, settings, others = {}, {}, []
        for name in dict.fromkeys([*slots, *getattr(optimizer, "__dict__", ())]):
            if name == "schedules" or name.startswith("__"):
                continue
            value = getattr(optimizer, name, None)
            if isinstance(value, dict) and (name in STATE_TABLES or all(map(_is_key, value))):
                tables[name] = value
            elif name not in STATE_TABLES and is_plain_data(value):
                settings[name] = value
            elif name not in Optimizer.__slots__ and not callable(value):
                others.append(name)
        return Attributes(tables, settings, others)

    def _rule(self) -> str:
        optimizer = self.obj
        rule = "RAdam" if optimizer.use_radam else "Adam" if optimizer.b2 > 0 else "SGD"
        return f"{rule} {'without' if optimizer.averages is None else 'with'} averages"

    def save(self, writer: Writer) -> Record:
        tables, settings, unsaved = self._attributes()
        for name in unsaved:
            warnings.warn(
                f"{self.path}.{name} is a {type(getattr(self.obj, name)).__name__}, which isn't "
                "saved with the optimizer. If it has state, pass it to the Checkpoint too.",
                stacklevel=5,
            )
        weights: dict[str, Record] = {}
        others, strays = [], set()
        for table, entries in tables.items():
            for key, item in entries.items():
                for name in writer.weights.get(key, ()):
                    where = f"{self.path}/{table}/{name}"
                    weights.setdefault(name, {})[table] = _save_entry(writer, where, item)
                if key in writer.weights:
                    continue
                if not _is_key(key):  # A key of the user's own is the same in any process.
                    others.append([table, None, key, item])
                elif type(key[0]) is int and key[0] in writer.owners:
                    others.append([table, writer.owners[key[0]], key[1], item])
                else:
                    strays.add(key)
        # Inside use_params, a native layer holds the very arrays of the averages.
        first = writer.aliases.get
        if writer.has_other_weights or any(
            first(f"{self.path}/averages/{name}") == first(name, name) for name in weights
        ):
            raise ShimError(
                f"Can't save {self.path!r} inside use_params, where the weights are not the ones "
                "that it trains. Save before or after that block."
            )
        if strays:
            warnings.warn(
                f"{self.path!r} has state for {len(strays)} weights that are in no model of the "
                f"checkpoint, such as {min(key[1] for key in strays)!r}. That state isn't saved. "
                "Pass every model that the optimizer trains.",
                stacklevel=5,
            )
        return {
            "rule": self._rule(),
            "settings": writer.value(f"{self.path}#settings", settings),
            "weights": weights,
            "others": writer.value(f"{self.path}#others", others),
        }

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        optimizer, saved = self.obj, plan.saved
        if record["rule"] != self._rule():
            raise refusal(
                self.path,
                f"it was saved from {record['rule']}, but this is {self._rule()}. "
                "Make the same kind of optimizer, or leave it out and pass strict=False",
            )
        tables = self._attributes().tables
        for name, value in saved.value(record["settings"]).items():
            # A schedule that is only here goes on from the value that it has given.
            is_new = (
                name in optimizer.schedules and f"{source}/schedules/{name}" not in saved.objects
            )
            if hasattr(optimizer, name) and not is_new:
                plan.change(setattr, optimizer, name, value)
        plan.matched.append(self.path)
        for name, entries in record["weights"].items():
            for table in entries:
                is_used = name in plan.targets and table in tables
                (plan.matched if is_used else plan.unused).append(f"{self.path}/{table}/{name}")
        # This comes first, because a layer may have the same id as a shim.
        plan.change(_forget, tables, set(plan.owners.values()))
        for name, targets in plan.targets.items():
            for target in targets:
                entries = _read_entries(saved, record["weights"].get(name, {}))
                plan.change(target.then, functools.partial(_put, tables, entries))
        xp = get_current_ops().xp
        for table, owner, key, item in saved.value(record["others"]):
            if table in tables and (owner is None or owner in plan.owners):
                key = key if owner is None else (plan.owners[owner], key)
                plan.change(_put, {table: tables[table]}, {table: item}, key, xp)
            else:
                plan.unused.append(f"{self.path}/{table}/{owner}/{key}")


class OptimizerTables(OptimizerState):
    """An optimizer that takes the weights' saved state, and keeps its settings and schedules."""

    def __init__(self, obj: Optimizer, path: str, settings: Collection[str]) -> None:
        """`settings` names those of a subclass's attributes that it keeps too."""
        super().__init__(obj, path)
        self._kept = {*Optimizer.__slots__, *settings}

    def children(self) -> Iterator[Child]:
        return iter(())

    def check(self, record: Record, source: str, plan: RestorePlan) -> None:
        for path in [x for x in plan.saved.objects if x.startswith(f"{source}/schedules/")]:
            del plan.saved.objects[path]  # Otherwise they would be reported as unused.
        super().check(record, source, plan)
        for name, value in self._attributes().settings.items():
            if name in self._kept:
                plan.change(setattr, self.obj, name, value)


def _is_key(key: Any) -> bool:
    """Tell whether a key is built on the id of a layer or shim, which no other process knows."""
    return isinstance(key, tuple) and len(key) == 2 and isinstance(key[0], int)


def _save_entry(writer: Writer, name: str, item: Any) -> Any:
    if isinstance(item, RowAverages):
        return sparse.save_averages(writer, name, item)
    if is_xp_array(item):
        return {"$": "array", "name": writer.tensor(name, item)}
    return writer.value(name, item)


def _read_entries(saved: Reader, entries: Record) -> dict[str, Any]:
    rows = {
        table: sparse.read_averages(saved, item)
        for table, item in entries.items()
        if isinstance(item, dict) and item.get("$") == sparse.ROW_AVERAGES
    }
    return saved.value({table: x for table, x in entries.items() if table not in rows}) | rows


def _put(tables: dict[str, dict], entries: dict[str, Any], key: Any, xp: Any) -> None:
    for name, table in tables.items():
        if name not in entries:
            table.pop(key, None)
        elif isinstance(item := entries[name], RowAverages):
            table[key] = RowAverages(on(xp, item.gaps), on(xp, item.stamps), item.clock)
        else:
            table[key] = on(xp, item) if isinstance(item, numpy.ndarray) else item


def _forget(tables: dict[str, dict], owners: set[int]) -> None:
    """Drop the state that is under the user's own keys, or those of shims that aren't ours."""
    for table in tables.values():
        for key in list(table):
            if not _is_key(key) or (type(key[0]) is int and key[0] in owners):
                del table[key]
