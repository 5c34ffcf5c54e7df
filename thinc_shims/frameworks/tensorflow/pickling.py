"""Copying a `tf.Module` attribute by attribute, and a loaded SavedModel by saving it again."""

import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from thinc_shims.backend.pickling import PickleRules
from thinc_shims.framework import get_framework

from . import _compat
from .members import attributes, is_keras, is_variable
from .saved_function import captured, is_function, is_loaded

_GRAPH = "saved_model.pb"


class ModuleRules(PickleRules):
    def __init__(self) -> None:
        has_keras = "keras" in sys.modules
        self.keras = (
            get_framework("keras").module("pickling").KerasRules() if has_keras else PickleRules()
        )

    def is_variable(self, obj: Any) -> bool:
        return is_variable(obj)

    def split(self, obj: Any) -> tuple[Callable[..., Any], tuple, dict[str, Any]] | None:
        if _is_module(obj):
            return object.__new__, (type(obj),), attributes(obj)
        return self.keras.split(obj)

    def reduce(self, obj: Any) -> Any:
        if is_loaded(obj) or is_function(obj):
            return _load, _save(obj)
        return reduce_object(obj) or self.keras.reduce(obj)

    def repair(self, obj: Any) -> None:
        if not _is_module(obj):
            self.keras.repair(obj)
            return
        # Otherwise checkpoints and tf.saved_model.save wouldn't find the copy's variables.
        for name, value in attributes(obj).items():
            _compat.track(obj, name, value)


def _is_module(obj: Any) -> bool:
    return _compat.is_node(obj) and not is_loaded(obj) and not is_keras(obj, "Layer")


def _save(program: Any) -> tuple[dict[str, bytes], list[tf.Variable], dict[str, str]]:
    """Save a loaded program, and return the files, the variables and our own attributes of it.

    In the files, each variable is named by its place in the list.
    """
    holder = tf.Module()
    holder.program = program
    holder.captured = captured(program) if is_function(program) else []
    with tempfile.TemporaryDirectory() as folder:
        nodes = _compat.save_with_nodes(holder, folder)
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    files.pop("fingerprint.pb", None)
    saved = _compat.parse_saved_model(files[_GRAPH])
    variables: list[tf.Variable] = []
    for node, proto in zip(nodes, saved.meta_graphs[0].object_graph_def.nodes, strict=True):
        if proto.HasField("variable"):
            proto.variable.name = str(len(variables))
            variables.append(node)
    files[_GRAPH] = saved.SerializeToString()
    notes = {key: x for key, x in vars(program).items() if key.startswith("_thinc_shims")}
    return files, variables, notes


def _load(files: dict[str, bytes], variables: list[tf.Variable], notes: dict[str, str]) -> Any:
    """Load the program onto the given variables, which other programs may share."""
    folder = tempfile.TemporaryDirectory()
    for name, data in files.items():
        path = Path(folder.name, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    with tf.variable_creator_scope(lambda _, name, **__: variables[int(name)]):
        holder = tf.saved_model.load(folder.name)
    # With this prefix, neither TensorFlow nor `attributes` takes them for members of the program.
    fields, prefix = vars(holder.program), _compat.BOOKKEEPING
    fields.update(notes)
    fields[f"{prefix}kept"] = variables
    if any(name.startswith("assets/") for name in files):
        fields[f"{prefix}folder"] = folder  # The graph may read them at any time.
    else:
        folder.cleanup()
    return holder.program


def reduce_object(obj: Any) -> Any:
    """Return a value for `__reduce__`, or None for an object that needs no help."""
    if isinstance(obj, tf.distribute.Strategy):  # Keras's optimizers hold the current one.
        return tf.distribute.get_strategy, ()
    if isinstance(obj, tf.lookup.StaticHashTable | tf.lookup.experimental.MutableHashTable):
        return _new_table, (type(obj), *obj.export(), _compat.table_default(obj))
    if not isinstance(obj, tf.types.experimental.PolymorphicFunction):
        return None
    # Its graphs, and any closure, are tied to the variables of the original.
    function = obj.python_function
    cells = function.__closure__ if isinstance(function, types.FunctionType) else None
    options = _compat.function_options(obj)
    return _compile, (function, [cell.cell_contents for cell in cells or ()], options)


def _new_table(kind: type, keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    if issubclass(kind, tf.lookup.StaticHashTable):
        return kind(tf.lookup.KeyValueTensorInitializer(keys, values), default)
    table = kind(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def _compile(function: Any, closure: list[Any], options: dict[str, Any]) -> Any:
    if closure:
        old, cells = function, tuple(map(types.CellType, closure))
        function = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, cells)
        function.__kwdefaults__ = old.__kwdefaults__
    return tf.function(function, **options)
