"""Tracing a layer to a static program, and walking that."""

import contextlib
import keyword
import re
from collections.abc import Sequence
from typing import Any

import numpy
import onnx
import paddle
from onnx import helper, numpy_helper

from thinc_shims.errors import ShimError
from thinc_shims.exporting.exporter import Unsupported
from thinc_shims.exporting.onnx_builder import Operand
from thinc_shims.exporting.onnx_graphs import model_of
from thinc_shims.framework import passes_through
from thinc_shims.frameworks.paddle import tensors
from thinc_shims.frameworks.paddle._compat import (
    IS_INITIALIZED,
    label_operators,
    value_dict,
    value_set,
)
from thinc_shims.frameworks.paddle.calling import MODES, PassLock, in_float32
from thinc_shims.frameworks.paddle.variables import named_tensors
from thinc_shims.interrupts import guarded, interruptible

from .builder import RULES, Builder

Input = tuple[str, Any, Sequence[int | str]]

_BOOKKEEPING = {"op_callstack", "place", "stop_gradient", "struct_name", "persistable"}
_SOURCES = ("builtin.parameter", "pd_op.data")


def to_onnx(layer: paddle.nn.Layer, inputs: Sequence[Input]) -> onnx.ModelProto:
    """Translate the layer in inference mode, with its weights named by their paths.

    `inputs` has the name, dtype and shape of each argument, with a string for a dynamic size.
    """
    with guarded(), PassLock.lock, interruptible():
        named = list(named_tensors(layer))
        with MODES.for_pass(layer.sublayers(include_self=True), False), in_float32(named):
            traced = _trace(layer, inputs)
        paths = {id(each.tensor): each.path for each in reversed(named)}
        g, initializers = Builder(), []
        found = value_dict()
        for index, (tensor, value) in enumerate(zip(*traced.parameters, strict=True)):
            if not IS_INITIALIZED.value(tensor):  # An RNN's dropout state has no value.
                found[value] = None
                continue
            name, array = paths.get(id(tensor), f"constant@{index}"), tensors.to_array(tensor)
            initializers.append(numpy_helper.from_array(array, name))
            stored = Operand(name, array.dtype, array.shape)
            found[value] = _typed(g.cast(stored, _dtype(value.dtype)), value)
    for (name, _, _), value in zip(inputs, traced.inputs[0], strict=True):
        found[value] = _typed(name, value)
    ops, needed = _live(traced)
    for op in ops:
        if op.name() == "pd_op.while":
            raise ShimError(
                f"Can't export Paddle's loop{_place(op)}. For a recurrent layer, use "
                "paddle.nn.LSTM, paddle.nn.GRU or paddle.nn.SimpleRNN, not a cell."
            )
    for op in ops:
        if op.name() not in _SOURCES:
            _translate(g, op, found, needed)
    outputs = [_typed(g.Identity(found[x]), x) for x in paddle.utils.flatten(traced.outputs)]
    described = [(x.name, x.dtype, [n if n >= 0 else None for n in x.shape]) for x in outputs]
    graph = helper.make_graph(
        g.nodes, "paddle", _infos(inputs), _infos(described), initializer=initializers
    )
    return model_of(graph)


def _trace(layer: paddle.nn.Layer, inputs: Sequence[Input]) -> Any:
    specs = [
        paddle.static.InputSpec(
            [-1 if isinstance(n, str) else n for n in shape], numpy.dtype(dtype).name, f"input{i}"
        )
        for i, (_, dtype, shape) in enumerate(inputs)
    ]

    def call(arguments: list[Any]) -> Any:
        return layer(*arguments)

    with contextlib.ExitStack() as stack:
        for path, inner in layer.named_sublayers(include_self=True):
            # Tracing leaves converted methods and hooks on the layers.
            stack.callback(_restore, inner, dict(vars(inner)))
            # Paddle labels each operator only with the classes of the layers around it.
            label_operators(inner, f"<{path}>")
        try:
            function = paddle.jit.to_static(call, [specs], backend=None, full_graph=True)
            return function.concrete_program
        except Exception as error:
            if isinstance(error, ShimError) or passes_through(error):
                raise
            raise ShimError(
                f"Paddle can't make a static program of {type(layer).__name__}, which an export "
                f"needs. Change it so that paddle.jit.to_static(full_graph=True) takes it.\n{error}"
            ) from error


def _restore(layer: paddle.nn.Layer, attributes: dict[str, Any]) -> None:
    vars(layer).clear()
    vars(layer).update(attributes)


def _live(traced: Any) -> tuple[list[Any], Any]:
    """Find the operators that the outputs need or that write in place, and what they read."""
    ops, needed = [], value_set(paddle.utils.flatten(traced.outputs))
    for op in reversed(traced.main_program.global_block().ops):
        if op.name().endswith("_") or op.num_regions() or any(x in needed for x in op.results()):
            ops.append(op)
            needed.update(op.operands_source())
    return ops[::-1], needed


def _translate(g: Builder, op: Any, found: Any, needed: Any) -> None:
    name = op.name().removeprefix("pd_op.")
    inputs = [found[x] if x.initialized() else None for x in op.operands_source()]
    try:
        if name not in RULES:
            raise Unsupported
        function, honoured, inert = RULES[name]
        attributes = {}
        for key, value in op.attrs().items():
            key += "_" * keyword.iskeyword(key)
            if key in honoured:
                attributes[key] = value
            elif key not in inert and key not in _BOOKKEEPING:
                raise Unsupported(f"the attribute {key!r}")
        first = _parts(op.result(0))[0]
        g.dtype, g.shape = _dtype(first.dtype), tuple(first.shape)
        results = function(g, *inputs, **attributes)
        results = results if isinstance(results, tuple) else (results,)
        for index, value in enumerate(op.results()):
            if index < len(results):
                found[value] = _typed(results[index], value)
            elif value in needed:
                raise Unsupported(f"more than {len(results)} of its outputs in use")
    except Unsupported as error:
        raise ShimError(
            f"Can't export Paddle's operator {name!r}{f' with {error}' if error.args else ''}"
            f"{_place(op)}. Write that step with other operations."
        ) from None


def _place(op: Any) -> str:
    path = ["", *re.findall("<(.*?)>", op.attrs().get("struct_name", ""))][-1]
    return f" in the layer {path!r}" if path else ""


def _parts(value: Any) -> list[Any]:
    """List, for each tensor in the value, an object that has its dtype and shape."""
    return value.type().as_vec_type().as_list() if value.is_combine() else [value]


def _typed(result: Any, value: Any) -> Any:
    if isinstance(result, list):
        return [_typed(*pair) for pair in zip(result, _parts(value), strict=True)]
    if isinstance(result, str):
        return Operand(result, _dtype(value.dtype), tuple(value.shape))
    return result


def _dtype(dtype: Any) -> numpy.dtype:
    return numpy.dtype(dtype.name.lower())


def _infos(described: Sequence[tuple[str, Any, Sequence[Any]]]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(numpy.dtype(d)), shape)
        for name, d, shape in described
    ]
