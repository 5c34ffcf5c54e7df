"""Compiling a part of a graph with XLA, without what XLA would silently get wrong or copy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

Importer = Callable[[Sequence[tf.Tensor]], Callable[..., list[tf.Tensor]]]


def compiled(
    importer: Importer,
    ops: Collection[tf.Operation],
    fetches: Sequence[tf.Tensor],
    captured: Mapping[str, Any],
) -> Callable[..., list[tf.Tensor]]:
    """`importer(fetches)` gives a function that computes them with `ops`."""
    lookups = [(op, rows) for op in ops if (rows := _rows(op)) is not None]
    # XLA copies each weight that it returns, so those for the backward pass are read outside it.
    outside = {x.name: captured[x.op.inputs[0].name] for x in fetches if _is_weight(x, captured)}
    inside = [x for x in fetches if x.name not in outside] + [op.inputs[1] for op, _ in lookups]
    inner = tf.function(importer(inside), jit_compile=True, autograph=False)

    def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
        found = iter(inner(*arguments))
        results = [
            tf.raw_ops.ReadVariableOp(resource=outside[x.name], dtype=x.dtype)
            if x.name in outside
            else next(found)
            for x in fetches
        ]
        # XLA answers an id that is out of range with the nearest row.
        for (op, rows), ids in zip(lookups, found, strict=True):
            message = f"{op.name} got ids that are not in the range 0 to {rows - 1}."
            tf.debugging.Assert(tf.reduce_all((ids >= 0) & (ids < rows)), [message])
        return results

    return run


def _is_weight(tensor: tf.Tensor, captured: Mapping[str, Any]) -> bool:
    """The value of a variable that the graph only reads."""
    if tensor.op.type != "ReadVariableOp" or tensor.op.inputs[0].name not in captured:
        return False
    return all(op.type == "ReadVariableOp" for op in tensor.op.inputs[0].consumers())


def _rows(op: tf.Operation) -> int | None:
    """The size of the axis that a lookup indexes, where the graph tells it."""
    if op.type == "ResourceGather":
        shape = tf.TensorShape(op.inputs[0]._handle_data.shape_and_type[0].shape)
        return shape[op.get_attr("batch_dims")]
    if op.type == "GatherV2" and (axis := tf.get_static_value(op.inputs[2])) is not None:
        return op.inputs[0].shape[int(axis)]
    return None
