"""Making copies of the TensorFlow objects that a model may hold, and that pickle refuses."""

import types
from typing import Any

import tensorflow as tf


def reduce(obj: Any) -> Any:
    """A value for `__reduce__`, or None for an object of another kind."""
    if isinstance(obj, tf.distribute.Strategy):  # Keras's optimizers hold the current one.
        return tf.distribute.get_strategy, ()
    if isinstance(obj, tf.lookup.StaticHashTable | tf.lookup.experimental.MutableHashTable):
        return _new_table, (type(obj), *obj.export(), obj._default_value)
    if not isinstance(obj, tf.types.experimental.PolymorphicFunction):
        return None
    # Its graphs, and any closure, are tied to the variables of the original.
    function = obj.python_function
    cells = function.__closure__ if isinstance(function, types.FunctionType) else None
    options = {
        "input_signature": obj.input_signature,
        "autograph": obj._autograph,
        "jit_compile": obj._jit_compile,
        "reduce_retracing": obj._reduce_retracing,
    }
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
