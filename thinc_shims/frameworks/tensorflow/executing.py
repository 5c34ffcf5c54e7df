"""Running traced functions without the Python around them, which costs more than a small model."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from . import _compat
from ._compat import Run


def caller(function: Any, in_this_thread: bool = False) -> Run:
    """Make a caller of a concrete function, for flat tensors that are known to fit its signature.

    `in_this_thread` runs the operations one after another, without waking a thread for them.
    Each may still spread over the cores.
    """

    def run(arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return function(*arguments) or []

    return _compat.direct_caller(function, in_this_thread) or run


# Longer graphs gain more from running operations side by side than it costs to wake threads.
_MAX_LIGHT_OPERATIONS = 100


@functools.cache
def has_one_device() -> bool:
    """Tell whether TensorFlow has only one device.

    With more, a model's variables may be spread over them, and no one kernel reaches all.
    """
    return len(tf.config.list_logical_devices()) == 1


def is_light(function: Any) -> bool:
    """Tell whether a concrete function should run in the calling thread.

    The executor that does so has no control flow, and one device.
    """
    operations = function.graph.get_operations()
    return (
        len(operations) <= _MAX_LIGHT_OPERATIONS
        and has_one_device()
        and all(map(_is_plain, operations))
    )


def _is_plain(operation: tf.Operation) -> bool:
    if any(each.type in ("func", "list(func)") for each in operation.op_def.attr):
        return _compat.is_xla_call(operation)
    return not operation.op_def.is_stateful or "Variable" in operation.type


@functools.lru_cache(64)
def assigner(count: int) -> Run:
    """Make a function that assigns float32 variables. It takes their handles, then the values."""

    def assign(*arguments: tf.Tensor) -> None:
        for handle, value in zip(arguments[:count], arguments[count:], strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    specs = [tf.TensorSpec((), tf.resource)] * count + [tf.TensorSpec(None, tf.float32)] * count
    return caller(tf.function(assign, autograph=False).get_concrete_function(*specs), True)
