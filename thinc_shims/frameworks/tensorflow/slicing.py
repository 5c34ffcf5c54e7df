"""Cutting a traced graph into functions that run at different times, with or without XLA."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from thinc_shims.interrupts import interruptible

from . import _compat
from ._compat import Run
from .executing import caller, is_light
from .tensors import gpu_count


def ancestors(
    roots: Iterable[tf.Operation],
    stop: Callable[[tf.Operation], bool] = lambda _: False,
    controls: bool = True,
) -> set[tf.Operation]:
    """Find the roots and all that they need, up to but without the operations that `stop` picks."""
    found: set[tf.Operation] = set()
    pending = list(roots)
    while pending:
        op = pending.pop()
        if op not in found and not stop(op):
            found.add(op)
            pending.extend(tensor.op for tensor in op.inputs)
            pending.extend(op.control_inputs if controls else ())
    return found


def descendants(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """Find the operations that read these tensors' values, at any remove. Shapes don't count."""
    found: set[tf.Operation] = set()
    pending = list(tensors)
    while pending:
        fresh = set(pending.pop().consumers()) - found
        found |= fresh
        pending.extend(x for op in fresh for x in op.outputs if not x.dtype.is_integer)
    return found


def extract(
    graph: tf.Graph,
    ops: Collection[tf.Operation],
    feeds: Sequence[tf.Tensor],
    fetches: Sequence[tf.Tensor],
    captured: Mapping[str, Any],
    xla: bool = False,
    zeroed: Iterable[tf.Tensor] = (),
) -> Run:
    """Make a function from `feeds` to `fetches` that runs `ops`.

    `captured` gives, by tensor name, the variable handles and constants that the graph closed over.
    Zeros take the place of the tensors in `zeroed`.
    """
    whole = graph.as_graph_def()
    part = tf.compat.v1.GraphDef(library=whole.library, versions=whole.versions)
    used = {tensor.name: tensor for op in ops for tensor in op.inputs}
    used.update((tensor.name, tensor) for tensor in fetches)
    closed = [name for name in used if name in captured]
    sources = [*feeds, *(used[name] for name in closed)]
    renamed = {}
    for index, tensor in enumerate(sources):
        node = part.node.add(name=f"thinc_shims_feed_{index}", op="Placeholder")
        node.attr["dtype"].type = tensor.dtype.as_datatype_enum
        node.attr["shape"].shape.CopyFrom(tensor.shape.as_proto())
        renamed[tensor.name] = f"{node.name}:0"
    for index, tensor in enumerate(zeroed):
        node = part.node.add(name=f"thinc_shims_zeros_{index}", op="ZerosLike", input=[tensor.name])
        node.attr["T"].type = tensor.dtype.as_datatype_enum
        renamed[tensor.name] = f"{node.name}:0"
    kept = {op.name: op for op in ops}
    for node in whole.node:
        if node.name in kept:
            op, copy = kept[node.name], part.node.add()
            copy.CopyFrom(node)
            copy.input[:] = [renamed.get(tensor.name, tensor.name) for tensor in op.inputs]
            copy.input.extend(f"^{each.name}" for each in op.control_inputs if each.name in kept)
            copy.attr.pop(_compat.COLOCATION, None)  # It may name nodes in the other part.

    def importer(wanted: Sequence[tf.Tensor]) -> Callable[..., list[tf.Tensor]]:
        def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
            values = [*arguments, *(tf.convert_to_tensor(captured[name]) for name in closed)]
            results = tf.graph_util.import_graph_def(
                part,
                input_map={renamed[x.name]: y for x, y in zip(sources, values, strict=True)},
                return_elements=[renamed.get(tensor.name, tensor.name) for tensor in wanted],
                name="",
            )
            return results or []

        return run

    is_checked = xla or gpu_count()
    function = (
        _checking_ids(importer, ops, fetches, captured, xla) if is_checked else importer(fetches)
    )
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in feeds]
    with interruptible():
        traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    return caller(traced, is_light(traced))


Importer = Callable[[Sequence[tf.Tensor]], Callable[..., list[tf.Tensor]]]


def _checking_ids(
    importer: Importer,
    ops: Collection[tf.Operation],
    fetches: Sequence[tf.Tensor],
    captured: Mapping[str, Any],
    xla: bool,
) -> Callable[..., list[tf.Tensor]]:
    """Make a function that computes `fetches`, under XLA if asked, and checks its lookups' ids.

    `importer(tensors)` gives a function that computes those tensors with `ops`.
    """
    lookups = [(op, rows) for op in ops if (rows := _rows(op, captured, xla)) is not None]
    # XLA copies each weight that it returns, so those for the backward pass are read outside it.
    weights = [x for x in fetches if xla and _is_weight(x, captured)]
    outside = {x.name: captured[x.op.inputs[0].name] for x in weights}
    inside = [x for x in fetches if x.name not in outside] + [op.inputs[1] for op, _ in lookups]
    inner = importer(inside)
    inner = tf.function(inner, jit_compile=True, autograph=False) if xla else inner

    def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
        found = iter(inner(*arguments))
        results = [
            tf.raw_ops.ReadVariableOp(resource=outside[x.name], dtype=x.dtype)
            if x.name in outside
            else next(found)
            for x in fetches
        ]
        # XLA answers an id that is out of range with the nearest row, and a GPU with zeros.
        for (op, rows), ids in zip(lookups, found, strict=True):
            message = f"{op.name} got ids that are not in the range 0 to {rows - 1}."
            tf.debugging.Assert(tf.reduce_all((ids >= 0) & (ids < rows)), [message])
        return results

    return run


def _is_weight(tensor: tf.Tensor, captured: Mapping[str, Any]) -> bool:
    """Tell whether `tensor` is the value of a variable that the graph only reads."""
    if tensor.op.type != "ReadVariableOp" or tensor.op.inputs[0].name not in captured:
        return False
    return all(op.type == "ReadVariableOp" for op in tensor.op.inputs[0].consumers())


def _rows(op: tf.Operation, captured: Mapping[str, Any], xla: bool) -> int | None:
    """Return the size of the axis that a lookup indexes, where the graph tells it."""
    if op.type == "ResourceGather":
        if op.inputs[0].name not in captured:
            if not xla:
                return None
            raise NotImplementedError(f"the ids of {op.name} can't be checked under XLA.")
        with tf.init_scope():
            shape = tf.raw_ops.VariableShape(input=captured[op.inputs[0].name])
            return int(shape[op.get_attr("batch_dims")])
    if op.type == "GatherV2" and (axis := tf.get_static_value(op.inputs[2])) is not None:
        return op.inputs[0].shape[int(axis)]
    return None
