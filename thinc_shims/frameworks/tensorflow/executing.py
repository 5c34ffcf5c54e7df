"""Running traced functions without the Python around them, which costs more than a small model."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute

Run = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]


def caller(function: Any, in_this_thread: bool = False) -> Run:
    """Call a concrete function on flat tensors that are known to fit its signature.

    `in_this_thread` runs the operations one after another, without waking a thread for them.
    Each may still spread over the cores.
    """
    captured, count = function.captured_inputs, len(function.outputs)
    options = context.context().function_call_options.as_attrs()
    if in_this_thread:
        options["executor_type"] = "SINGLE_THREADED_EXECUTOR"
    attributes = tuple(itertools.chain(*options.items()))

    def run(arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        inputs = [*arguments, *captured]
        results = execute.quick_execute(function.name, count, inputs, attributes, context.context())
        return results or []

    return run


# Longer graphs gain more from running operations side by side than it costs to wake threads.
_MAX_LIGHT_OPERATIONS = 100


@functools.cache
def has_one_device() -> bool:
    """With more, a model's variables may be spread over them, and no one kernel reaches all."""
    return len(tf.config.list_logical_devices()) == 1


def is_light(function: Any) -> bool:
    """Whether to run it in this thread, whose executor has no control flow and one device."""
    operations = function.graph.get_operations()
    return (
        len(operations) <= _MAX_LIGHT_OPERATIONS
        and has_one_device()
        and all(map(_is_plain, operations))
    )


def _is_plain(operation: tf.Operation) -> bool:
    attributes = operation.node_def.attr
    if any(each.type in ("func", "list(func)") for each in operation.op_def.attr):
        return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b
    return not operation.op_def.is_stateful or "Variable" in operation.type


def read(handles: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The values of float32 variables, in one operation."""
    count = len(handles)
    attributes = ("N", count, "dtypes", [tf.float32.as_datatype_enum] * count)
    return execute.quick_execute("_ReadVariablesOp", count, handles, attributes, context.context())


@functools.lru_cache(64)
def assigner(count: int) -> Run:
    """Takes the handles of float32 variables, and then their new values."""

    def assign(*arguments: tf.Tensor) -> None:
        for handle, value in zip(arguments[:count], arguments[count:], strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    specs = [tf.TensorSpec((), tf.resource)] * count + [tf.TensorSpec(None, tf.float32)] * count
    return caller(tf.function(assign, autograph=False).get_concrete_function(*specs), True)
