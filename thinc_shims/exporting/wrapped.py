"""The rules for wrapped models."""

from typing import Any

import numpy
from onnx import TensorProto, helper
from thinc.model import Model
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.arrays import FLOAT32, is_float
from thinc_shims.backend.contract import MASKED
from thinc_shims.errors import ShimError
from thinc_shims.layers import converters
from thinc_shims.layers.wrapper import shim_of
from thinc_shims.pytree import TreeDef
from thinc_shims.shims.weights import PARAMETERS

from .exporter import exporter_of
from .plan import Graph
from .precision import least_tolerance
from .sequence_rules import as_sequences, zeroed
from .steps import MaskedTensor, ModelCall, Tensor, is_tensor, widened


def wrapped(graph: Graph, layer: Model, X: Any) -> Any:
    """Export a `wrap` layer, which must have the default converters."""
    for name in ("convert_inputs", "convert_outputs"):
        if layer.attrs[name] is not getattr(converters, name):
            raise ShimError(
                f"Its {name} is Python code, which no graph can hold. Move that work into the "
                "model, or use wrap_sequences. Or set the layer's name to one of its own, and "
                "register a rule under that which does the work around graph.module."
            )
    return module(graph, layer, X)


def module(graph: Graph, layer: Model, X: Any, is_padded: bool = False) -> Any:
    """Add a call of a layer's wrapped model to the graph, and return its outputs."""
    shim = shim_of(layer)
    backend = shim.backend
    if pytree.leaves(X, lambda x: isinstance(x, MaskedTensor)):
        raise ShimError("It takes arrays, but gets sequences. Use wrap_sequences or with_array.")
    tensors, treedef = pytree.flatten(X, is_tensor)
    inputs = [cast(graph, x, widened(backend.input_dtype(x.dtype))) for x in tensors]
    arguments = TreeDef(converters.convert_inputs(layer, treedef.skeleton, False)[0])
    call = ModelCall(graph.where, inputs, [], shim, graph.prefix(layer), arguments, [], is_padded)
    outputs, trials = zip(*map(call.predict, graph.trials(inputs)), strict=True)
    call.outputs = graph.tensors(trials)
    call.returned = list(range(len(call.outputs)))
    call.least_tolerance = least_tolerance(_float_types(call, outputs[0]))
    graph.steps.append(call)
    results = [cast(graph, x, FLOAT32) if is_float(x.dtype) else x for x in call.outputs]
    return pytree.replace(outputs[0], backend.is_tensor, results)


def _float_types(call: ModelCall, outputs: Any) -> set[numpy.dtype]:
    """Find the types that a model computes in, from its outputs and its weights."""
    backend, weights = call.shim.backend, call.shim.weights
    found = {backend.to_array(each).dtype for each in pytree.leaves(outputs, backend.is_tensor)}
    if backend.gpu_id is not None and not weights.internals.is_exact_on_trial:
        found.add(numpy.dtype("float16"))  # TF32 has as many digits.
    if not exporter_of(call).widens_weights:
        found.update(weights.read(slot).dtype for slot in weights.of_kind(*PARAMETERS))
    return found


def cast(graph: Graph, X: Tensor, dtype: numpy.dtype) -> Tensor:
    if X.dtype == dtype:
        return X
    return graph.op("Cast", X, to=helper.np_dtype_to_tensor_dtype(dtype))


def sequences(graph: Graph, layer: Model, X: Any) -> Any:
    """Export a `wrap_sequences` layer."""
    X = as_sequences(X)
    # As in the live layer, an empty item runs with one step, and its output is zeros.
    steps = graph.op("Gather", graph.op("Shape", X.mask), 1)
    mask = graph.op("Or", X.mask, graph.op("Equal", graph.op("Range", 0, steps, 1), 0))
    marker = {MASKED: True} if shim_of(layer).backend.passes_masks else {}
    inputs = ArgsKwargs((zeroed(graph, X.data, X.mask), mask), marker)
    Y = pytree.leaves(module(graph, layer, inputs, True), is_tensor)[0]
    if len(Y.shape) == 2:
        return zeroed(graph, Y, graph.op("Gather", X.mask, 0, axis=1))
    return MaskedTensor(zeroed(graph, Y, X.mask), X.mask)


def windows(graph: Graph, layer: Model, X: Any) -> MaskedTensor:
    """Export a layer that reads long items in overlapping windows, as `cut_windows` cuts them."""
    X, (size, context, _) = as_sequences(X), layer.attrs["settings"].obj
    stride, real = size - 2 * context, graph.op("Cast", X.mask, to=TensorProto.INT64)
    steps = graph.op("Gather", graph.op("Shape", X.mask), 1)

    def last_window(length: Tensor) -> Tensor:
        beyond = graph.op("Max", graph.op("Sub", length, size), 0)
        return graph.op("Div", graph.op("Add", beyond, stride - 1), stride)

    count, width = graph.op("Add", last_window(steps), 1), graph.op("Min", steps, size)
    first_step = len(graph.steps)
    starts = graph.op("Mul", graph.op("Range", 0, count, 1), stride)
    places = graph.op("Add", graph.op("Unsqueeze", starts, [1]), graph.op("Range", 0, width, 1))
    is_inside, places = graph.op("Less", places, steps), graph.op("Mod", places, steps)
    mask = graph.op("And", graph.op("Gather", X.mask, places, axis=1), is_inside)
    data = graph.op("Gather", X.data, places, axis=1)
    for tensor in (x for step in graph.steps[first_step:] for x in step.outputs):
        # The trials may all be one window long, which doesn't make that number fixed.
        tensor.shape = tuple(f"{tensor.name}/{axis}" for axis in range(len(tensor.shape)))
    shape = graph.op("Concat", [-1], graph.op("Shape", data, start=2), axis=0)
    mask = graph.op("Reshape", mask, graph.op("Slice", shape, [0], [2]))
    Y = graph.call(layer.layers[0], MaskedTensor(graph.op("Reshape", data, shape), mask))

    # Each step takes its output from one window, counted here through the whole batch.
    step = graph.op("Range", 0, steps, 1)
    own = graph.op("Div", graph.op("Max", graph.op("Sub", step, context), 0), stride)
    own = graph.op("Min", own, last_window(graph.op("ReduceSum", real, [1])))
    items = graph.op("Range", 0, graph.op("Gather", graph.op("Shape", real), 0), 1)
    index = graph.op("Add", graph.op("Mul", graph.op("Unsqueeze", items, [1]), count), own)
    if isinstance(Y, MaskedTensor):
        offset = graph.op("Sub", step, graph.op("Mul", own, stride))
        index = graph.op("Add", graph.op("Mul", index, width), graph.op("Mul", offset, real))
        Y = graph.op("Reshape", Y.data, [-1, Y.data.shape[2]])
    return MaskedTensor(zeroed(graph, graph.op("Gather", Y, index), X.mask), X.mask)
