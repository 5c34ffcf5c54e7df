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


_HANDLE, _VALUE = tf.TensorSpec((), tf.resource), tf.TensorSpec(None, tf.float32)


@functools.lru_cache(64)
def reader(count: int) -> Run:
    """From the handles of float32 variables to their values, in one call."""

    def read(*handles: tf.Tensor) -> list[tf.Tensor]:
        return [tf.raw_ops.ReadVariableOp(resource=each, dtype=tf.float32) for each in handles]

    return _traced(read, [_HANDLE] * count)


@functools.lru_cache(64)
def assigner(count: int) -> Run:
    """Takes the handles of float32 variables, and then their new values."""

    def assign(*arguments: tf.Tensor) -> None:
        for handle, value in zip(arguments[:count], arguments[count:], strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    return _traced(assign, [_HANDLE] * count + [_VALUE] * count)


def _traced(function: Callable[..., Any], specs: list[tf.TensorSpec]) -> Run:
    return caller(tf.function(function, autograph=False).get_concrete_function(*specs), True)
