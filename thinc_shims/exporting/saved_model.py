"""Plans as the endpoints of one SavedModel."""

import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy
import tensorflow as tf

from thinc_shims.framework import get_framework
from thinc_shims.interrupts import interruptible

from .atomic import writing_folder
from .comparing import check_call
from .endpoint import Endpoint, arguments_of, positions_in
from .exporter import converted, exporter_of, fragment_of, quiet
from .onnx_to_tf import lower
from .plan import export_context
from .progress import stage
from .steps import GraphWeight, ModelCall, Step, Tensor

Function = Callable[..., Sequence[tf.Tensor]]


class Variables:
    """One `tf.Variable` for each weight, whichever steps and endpoints use it."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, tf.Variable] = {}

    def __call__(self, weight: GraphWeight) -> tf.Variable:
        if weight.key not in self.by_key:
            # TensorFlow allows few characters in a name, and fewer at its start.
            name = re.sub(r"[^A-Za-z0-9_./-]", "_", weight.path)
            name = name if name[:1].isalnum() else f"weight{name}"
            self.by_key[weight.key] = tf.Variable(
                weight.value, trainable=weight.trainable, name=name
            )
        return self.by_key[weight.key]


class _Root(tf.Module):
    """The object that is saved, whose attributes are the endpoints and the lists of variables."""

    # These hide the read-only properties of `tf.Module`, so that any name can be assigned.
    name = name_scope = submodules = None
    variables = trainable_variables = non_trainable_variables = _resources = None


def write(endpoints: Sequence[Endpoint], target: Path, tolerance: float) -> None:
    """Write the SavedModel, and check each of its endpoints against the live model."""
    with get_framework("tensorflow").module("tensors").without_tf32():
        _write(endpoints, target, tolerance)


def _write(endpoints: Sequence[Endpoint], target: Path, tolerance: float) -> None:
    root, variables, signatures = _Root(), Variables(), {}
    for endpoint in endpoints:
        function, signatures[endpoint.name] = _functions(endpoint, variables, tolerance)
        setattr(root, endpoint.name, function)
    _track(root, list(signatures.values()))
    signatures.setdefault("serving_default", signatures.get("serve", signatures[endpoints[0].name]))
    stage("writing the SavedModel and its gradients")
    with writing_folder(target) as folder, interruptible():
        with export_context("the model"), quiet():
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=True)
            tf.saved_model.save(root, str(folder), signatures, options)
            loaded = tf.saved_model.load(str(folder))
        (extra := folder / "assets.extra").mkdir()
        for endpoint in endpoints:
            text = endpoint.signature.to_json()
            (extra / f"{endpoint.name}.signature.json").write_text(text, "utf-8")
            with export_context(f"the endpoint {endpoint.name!r}"):
                _verify(loaded.signatures[endpoint.name], endpoint, tolerance)


def _verify(function: Callable[..., Any], endpoint: Endpoint, tolerance: float) -> None:
    def run(arrays: Sequence[numpy.ndarray]) -> list[numpy.ndarray]:
        pairs = zip(endpoint.plan.inputs, arrays, strict=True)
        outputs = function(**{tensor.name: tf.constant(array) for tensor, array in pairs})
        return [_array(outputs[name]) for name in endpoint.output_names]

    endpoint.check(run, tolerance)


def _array(tensor: tf.Tensor) -> numpy.ndarray:
    return numpy.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)


def _track(root: Any, functions: list[Any]) -> None:
    """List the variables as Keras's exports do."""
    found = list({id(x): x for function in functions for x in function.variables}.values())
    root.variables = found
    root.trainable_variables = [each for each in found if each.trainable]
    root.non_trainable_variables = [each for each in found if not each.trainable]
    # Lookup tables must be tracked too, and only their handles lead back to them.
    handles = [handle for function in functions for handle in function.captured_inputs]
    root._resources = get_framework("tensorflow").module("_compat").resource_owners(handles)


def _spec(tensor: Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.open_shape, tensor.dtype, tensor.name)


def _function_of(step: Step, variables: Variables, tolerance: float) -> Function:
    edges: tuple[tuple[str, int], ...] = ()
    with export_context(step.where):
        if isinstance(step, ModelCall) and (convert := exporter_of(step).to_tensorflow):
            traced = converted(step, lambda call: _traced(call, convert(call, variables)))
        else:
            model, weights, edges = fragment_of(step)
            function = lower(model, {name: variables(weight) for name, weight in weights.items()})
            if not isinstance(step, ModelCall):
                return function
            traced = converted(step, lambda call: _traced(call, function))
        check_call(step, lambda arrays: list(map(_array, traced(*arrays))), tolerance, edges)
        return traced


def _traced(call: ModelCall, function: Function) -> Function:
    def model(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return [tf.cast(x, tf.float32) if x.dtype == tf.bfloat16 else x for x in function(*inputs)]

    specs = [tf.TensorSpec(tensor.open_shape, tensor.dtype) for tensor in call.inputs]
    traced = tf.function(model, specs, autograph=False)
    traced.get_concrete_function()
    return traced


def _functions(endpoint: Endpoint, variables: Variables, tolerance: float) -> tuple[Any, Any]:
    """Return the endpoint with the model's own structures, and its flat form for serving."""
    plan = endpoint.plan
    steps = [(step, _function_of(step, variables, tolerance)) for step in plan.steps]
    specs = [_spec(tensor) for tensor in plan.inputs]

    @tf.function(autograph=False)
    def flat(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        values = dict(zip(plan.inputs, inputs, strict=True))
        for step, function in steps:
            with export_context(step.where):
                outputs = function(*[values[tensor] for tensor in step.inputs])
                for tensor, output in zip(step.outputs, outputs, strict=True):
                    values[tensor] = tf.ensure_shape(output, tensor.open_shape)
        return {
            name: values[x] for name, x in zip(endpoint.output_names, plan.outputs, strict=True)
        }

    positions = arguments_of(endpoint.signature.input_structure)

    def structured(*arguments: Any) -> Any:
        given = dict(zip(tf.nest.flatten(positions), tf.nest.flatten(arguments), strict=True))
        outputs = flat(*[given[index] for index in range(len(specs))])
        result = positions_in(endpoint.signature.output_structure)
        return tf.nest.map_structure(lambda index: outputs[endpoint.output_names[index]], result)

    arguments = tf.nest.map_structure(specs.__getitem__, positions)
    function = tf.function(structured, input_signature=arguments, autograph=False)
    return function, flat.get_concrete_function(*specs)
