"""A traced function as a graph of constants, in the form that tf2onnx can convert."""

from collections.abc import Iterator
from typing import Any

import numpy
import tensorflow as tf

from thinc_shims.framework import require

from . import _compat

Table = tuple[numpy.ndarray, numpy.ndarray]  # Its keys and its values.


def frozen(function: Any, inputs: list[str], outputs: list[str]) -> tuple[Any, dict[str, Table]]:
    """Return a concrete function's `GraphDef`, and its lookup tables by the names of their nodes.

    The tensors that the function has captured become constants, as its variables do.
    """
    graph = require("tf2onnx.tf_loader").from_function(function, inputs, outputs)
    for holder in (*_nodes(graph), *graph.library.function):
        # Keras has XLA compile a grouped convolution, and such a call is not inlined.
        for name in _compat.KEEP_CALL:
            holder.attr.pop(name, None)
    _widen(graph)
    handles = {inner.op.name: outer for outer, inner in function.graph.captures}
    tables = {}
    for node in graph.node:
        if node.op == "Placeholder" and node.name in handles:
            for table in _compat.resource_owners([handles[node.name]]):
                tables[node.name] = _as_table_node(node, table)
    return graph, tables


def _nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def _widen(graph: Any) -> None:
    """Turn bfloat16 into float32. tf2onnx would make float16 of it, whose range is far smaller."""
    narrow, wide = tf.bfloat16.as_datatype_enum, tf.float32.as_datatype_enum
    for attribute in (each for node in _nodes(graph) for each in node.attr.values()):
        if attribute.type == narrow:
            attribute.type = wide
        elif attribute.tensor.dtype == narrow:
            array = tf.make_ndarray(attribute.tensor).astype("float32")
            attribute.tensor.CopyFrom(tf.make_tensor_proto(array))
        elif narrow in attribute.list.type:
            attribute.list.type[:] = [wide if x == narrow else x for x in attribute.list.type]
    for function in graph.library.function:
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            if argument.type == narrow:
                argument.type = wide


def _as_table_node(node: Any, table: Any) -> Table:
    """Turn the placeholder of a table's handle into the node that makes one."""
    node.op = "HashTableV2"
    node.ClearField("attr")
    node.attr["key_dtype"].type = table.key_dtype.as_datatype_enum
    node.attr["value_dtype"].type = table.value_dtype.as_datatype_enum
    node.attr["shared_name"].s = node.name.encode()
    keys, values = (tf.convert_to_tensor(each).numpy() for each in table.export())
    order = numpy.argsort(keys)  # A hash table's own order differs between processes.
    return keys[order], values[order]
