"""A Thinc model as a differentiable TensorFlow operation."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import tensorflow as tf

from thinc_shims.arrays import Array
from thinc_shims.errors import ShimError
from thinc_shims.framework import is_out_of_memory
from thinc_shims.hosting.calls import NOT_EXPORTABLE, SECOND_DERIVATIVE, HostCall
from thinc_shims.hosting.guest import Guest, GuestPass
from thinc_shims.hosting.replay import PassId
from thinc_shims.hosting.residuals import ResidualStore
from thinc_shims.hosting.shapes import ArraySpec
from thinc_shims.interrupts import guarded

from . import _compat
from .recompute import call_number
from .runner import OnTensorFlow
from .tensors import to_array, to_tensor

_residuals = ResidualStore()
_threads: WeakKeyDictionary[Guest, ThreadPoolExecutor] = WeakKeyDictionary()


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, tf.Tensor | tf.Variable | tf.SparseTensor | tf.RaggedTensor)


def view(variable: tf.Variable) -> Array:
    """Return a variable's value without a copy, even while a graph is being traced."""
    with tf.init_scope():
        return to_array(tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype))


def rebind(variable: tf.Variable, array: Array) -> None:
    """Give a variable the array as its value, sharing the memory where possible."""
    with tf.init_scope():
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=to_tensor(array))


def after_assignment(callback: Callable[[], None], variables: Sequence[tf.Variable]) -> None:
    """Have the graph that is being traced call back once these variables have their values."""
    with tf.control_dependencies([variable.read_value() for variable in variables]):
        tf.py_function(callback, [], [])


def run(
    guest: Guest,
    args: tuple,
    kwargs: dict[str, Any],
    weights: Sequence[Any],
    training: bool,
    trainable: Sequence[bool],
) -> tuple[Any, dict[int, tf.Tensor]]:
    """Call the guest on the host's weights, as `HostedCall` describes."""
    call, inputs = HostCall.of(args, kwargs, is_tensor, training)
    for tensor in inputs:
        if not isinstance(tensor, tf.Tensor | tf.Variable) or tensor.dtype == tf.string:
            raise ShimError(
                f"A hosted model takes dense tensors of numbers, not a {type(tensor).__name__} of "
                f"{tensor.dtype.name}. Convert it before the call."
            )
    tensors = [tf.convert_to_tensor(x) for x in (*inputs, *weights)]
    wanted = [*(x.dtype.is_floating for x in inputs), *trainable]
    number = call_number(guest) if training else None
    function = _run_eagerly if tf.executing_eagerly() else _trace
    return function(guest, call, tensors, wanted, number)


def _forward(
    guest: Guest, call: HostCall, tensors: Sequence[Any], wanted: list[bool] | None, number: Any
) -> GuestPass:
    pass_id = None if number is None else PassId(int(number))
    arrays = [to_array(x) for x in tensors]
    return _call_apart(guest, guest.forward, call, arrays, wanted, False, pass_id)


def _call_apart(guest: Guest, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, in the guest's own thread if the guest runs on TensorFlow too.

    Tapes belong to a thread. The host's would record such a guest, or stop the guest's tape.
    """
    if not any(isinstance(shim.backend, OnTensorFlow) for shim in guest.shims):
        return function(*args)
    if guest not in _threads:
        _threads[guest] = ThreadPoolExecutor(1, "thinc_shims")
    with guarded():  # The other thread would go on changing the model after a Ctrl-C.
        return _threads[guest].submit(function, *args).result()


def _run_eagerly(
    guest: Guest, call: HostCall, tensors: list[tf.Tensor], wanted: list[bool], number: Any
) -> tuple[Any, dict[int, tf.Tensor]]:
    record_operation = _compat.RECORD_OPERATION.require()
    records = _compat.SHOULD_RECORD.require()(tensors)
    done = _forward(guest, call, tensors, wanted if records else None, number)
    outputs = [to_tensor(x) for x in done.take_outputs()]

    def backward(*gradients: Any) -> list[Any]:
        if not tf.executing_eagerly():
            raise ShimError(
                "The backward pass of a hosted model can't be vectorized. "
                "Pass experimental_use_pfor=False."
            )
        given = [x if x is None else to_array(x) for x in gradients]
        # A persistent tape may come again. Any other drops this function, and so the pass.
        arrays = _call_apart(guest, done.backward, given, True)
        found = [x if x is None else to_tensor(x) for x in arrays]
        sources = [*tensors, *(tf.convert_to_tensor(x) for x in gradients if x is not None)]
        record_operation("ThincGradient", [x for x in found if x is not None], sources, _refuse)
        return found

    record_operation("Thinc", outputs, tensors, backward)
    return done.treedef.unflatten(outputs), {
        index: to_tensor(x) for index, x in done.statistics.items()
    }


def _refuse(*_gradients: Any) -> Any:
    raise ShimError(SECOND_DERIVATIVE)


def _trace(
    guest: Guest, call: HostCall, tensors: list[tf.Tensor], wanted: list[bool], number: Any
) -> tuple[Any, dict[int, tf.Tensor]]:
    if _compat.is_tracing_for_xla():
        raise ShimError(
            "A hosted model is a Python callback, which XLA can't compile. Use jit_compile=False."
        )
    _compat.forbid_saving(NOT_EXPORTABLE)
    if any(x.shape.rank is None for x in tensors):
        raise ShimError("A hosted model needs the rank of each input. Use tf.ensure_shape on it.")
    specs = [ArraySpec(tuple(x.shape), numpy.dtype(x.dtype.as_numpy_dtype)) for x in tensors]
    promised = guest.output_specs(call, specs[: call.size])
    buffers = [index for index, weight in enumerate(guest.weights) if weight.kind == "buffer"]
    results = [*promised.specs, *(specs[call.size + index] for index in buffers)]
    sources = [index for index, is_wanted in enumerate(wanted) if is_wanted]
    # TensorFlow traces a gradient before it runs the forward pass that the gradient belongs to.
    is_differentiated = False

    numbers, size = [] if number is None else [number], len(tensors)

    def forward(*given: tf.Tensor) -> list[tf.Tensor]:
        number = given[size] if len(given) > size else None
        done = _forward(guest, call, given[:size], wanted if is_differentiated else None, number)
        state = [done.statistics[i].astype(specs[call.size + i].dtype) for i in buffers]
        outputs = [to_tensor(x) for x in (*done.take_promised(promised), *state)]
        if not is_differentiated:
            return [*outputs, tf.zeros([1], tf.int64)]
        # The tensor shares the key's memory, so the pass is freed when the graph drops it.
        return [
            *outputs,
            tf.experimental.dlpack.from_dlpack(_residuals.put_tied(done).__dlpack__()),
        ]

    def backward(key: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
        done = _residuals.get(int(to_array(key)[0]), keep=True)
        arrays = iter(map(to_array, given))
        gradients = [next(arrays) if is_float else None for is_float in floats]
        found = _call_apart(guest, done.backward, gradients, True)
        return [to_tensor(done.zeros(i) if found[i] is None else found[i]) for i in sources]

    floats = [tf.as_dtype(spec.dtype).is_floating for spec in promised.specs]

    @tf.custom_gradient
    def hosted(*given: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        key_spec = ArraySpec((1,), numpy.dtype("int64"))
        *outputs, key = _callback(forward, [*given, *numbers], [*results, key_spec])

        def gradient(*d_outputs: Any) -> list[Any]:
            nonlocal is_differentiated
            is_differentiated = True
            seeds = [
                tf.zeros_like(output) if seed is None else tf.convert_to_tensor(seed)
                for output, seed, is_float in zip(outputs, d_outputs, floats, strict=False)
                if is_float
            ]
            found = _final(
                lambda *x: _callback(backward, [key, *x], [specs[i] for i in sources]),
                seeds,
                [given[i] for i in sources],
            )
            by_index = dict(zip(sources, found, strict=True))
            return [by_index.get(index) for index in range(len(given))]

        return outputs, gradient

    outputs = hosted(*tensors)
    count = len(promised.specs)
    return promised.treedef.unflatten(outputs[:count]), dict(
        zip(buffers, outputs[count:], strict=True)
    )


def _callback(
    function: Callable[..., Any], given: Sequence[Any], specs: list[ArraySpec]
) -> list[Any]:
    def call(*tensors: tf.Tensor) -> Any:
        try:
            return function(*tensors)
        except Exception as error:
            if is_out_of_memory(error):  # Only this type becomes a ResourceExhaustedError.
                raise MemoryError(str(error)) from error
            raise

    # On the CPU, Thinc gets the arrays without a copy, and a key keeps its memory.
    with tf.device("CPU:0"):
        results = tf.py_function(call, given, [tf.as_dtype(spec.dtype) for spec in specs])
    for tensor, spec in zip(results, specs, strict=True):
        tensor.set_shape(spec.shape)
    return results


def _final(function: Callable[..., Any], seeds: list[Any], sources: list[Any]) -> list[Any]:
    """Return `function(*seeds)`, with a gradient that fails when it is run.

    Tracing it must not fail, because TensorFlow traces higher derivatives that nobody asked for.
    """

    def check(*gradients: tf.Tensor) -> tf.Tensor:
        if any(to_array(x).any() for x in gradients):
            _refuse()
        return tf.zeros(())

    @tf.custom_gradient
    def final(*given: tf.Tensor) -> tuple[list[Any], Callable[..., Any]]:
        def gradient(*second: Any) -> list[Any]:
            present = [tf.convert_to_tensor(x) for x in second if x is not None]
            (zero,) = _callback(check, present, [ArraySpec((), numpy.dtype("float32"))])
            return [tf.zeros_like(x) + tf.cast(zero, x.dtype) for x in given]

        return function(*given[: len(seeds)]), gradient

    return final(*seeds, *sources)
