"""Exporting JAX functions, Flax modules and Keras models on JAX, with `jax2tf` and `jax2onnx`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
from jax.extend.core import ClosedJaxpr
from onnx import NodeProto, numpy_helper

from thinc_shims.exporting.exporter import Exporter
from thinc_shims.exporting.onnx_builder import Constants, NodeBuilder, rewrite
from thinc_shims.exporting.steps import OPSET, Fragment, ModelCall
from thinc_shims.framework import require
from thinc_shims.shims.slots import Slot

from . import _compat
from .export_rewrites import FOR_ONNX, FOR_TENSORFLOW, evaluate


def _function(call: ModelCall) -> tuple[Callable[..., list[jax.Array]], list[Slot]]:
    """Return a pure function of the inputs and then the weights, and those weights."""
    backend: Any = call.shim.backend
    weights = call.shim.weights
    slots = [slot for slot, kind in weights.kinds.items() if kind != "rng"]
    keys = {id(slot.handle): backend.value_of(slot.handle) for slot in weights.of_kind("rng")}
    count = len(call.inputs)

    def model(*arrays: jax.Array) -> list[jax.Array]:
        values = {id(slot.handle): x for slot, x in zip(slots, arrays[count:], strict=True)}
        return call.run(lambda *given: backend.apply(keys | values, *given)[0], arrays[:count])

    return model, slots


def _shapes(call: ModelCall) -> list[str]:
    """Write each input's shape in JAX's shape language, with new names for the dimensions.

    The user's own names may be words of that language, such as `max`.
    """
    names: dict[str, str] = {}

    def text(size: int | str) -> str:
        return names.setdefault(size, f"d{len(names)}") if isinstance(size, str) else str(size)

    return [", ".join(map(text, tensor.shape)) for tensor in call.inputs]


def to_tensorflow(call: ModelCall, variables: Any) -> Callable[..., Sequence[Any]]:
    model, slots = _function(call)
    held = [variables(call.weight(slot)) for slot in slots]
    converted = require("jax.experimental.jax2tf").convert(
        lambda *arrays: evaluate(jax.make_jaxpr(model)(*arrays), FOR_TENSORFLOW, *arrays),
        polymorphic_shapes=[*_shapes(call), *[None] * len(held)],
        native_serialization_platforms=("cpu", "cuda"),
    )
    return lambda *inputs: converted(*inputs, *held)


def to_onnx(call: ModelCall) -> Fragment:
    function, slots = _function(call)
    weights = [call.weight(slot) for slot in slots]
    scope = jax.export.SymbolicScope()
    specs = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), tensor.dtype)
        for shape, tensor in zip(_shapes(call), call.inputs, strict=True)
    ]
    specs += [jax.ShapeDtypeStruct(x.value.shape, x.value.dtype) for x in weights]
    # Trace it here, because jax2onnx swaps Flax's layers for ones that take fewer options.
    traced = jax.make_jaxpr(function)(*specs)
    # Inference still draws keys that nothing reads, and ONNX has none.
    jaxpr = _compat.without_dead_code(traced.jaxpr)
    primitives = functools.partial(evaluate, ClosedJaxpr(jaxpr, traced.consts), FOR_ONNX)
    names = [f"argument{index}" for index in range(len(specs))]
    with _compat.symbolic_onnx_shapes():
        model = require("jax2onnx").to_onnx(primitives, specs, opset=OPSET, input_names=names)
    rewrite(model, {"Div": _floor_sizes})
    named = dict(zip(names[len(call.inputs) :], weights, strict=True))
    del model.graph.input[len(call.inputs) :]
    model.graph.initializer.extend(numpy_helper.from_array(x.value, n) for n, x in named.items())
    return Fragment(model, named)


def _floor_sizes(g: NodeBuilder, node: NodeProto, constants: Constants) -> None:
    """Round a quotient of sizes down, as Python does. ONNX rounds towards zero."""
    if _compat.divides_sizes(node):
        node.input[0] = g.Sub(node.input[0], g.Mod(*node.input))


EXPORTER = Exporter(to_onnx, to_tensorflow, loggers=("jax2onnx",))
