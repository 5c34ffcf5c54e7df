"""Every use of TensorFlow's private names, and what is done without each."""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from thinc_shims.private_api import Private, PrivateAttribute, PrivateName

_EAGER = "tensorflow.python.eager"
_CONTEXT_CLASS = f"{_EAGER}.context.Context"

Run = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]


# Running without the Python around a kernel

_SLOWER = "each step takes longer"

_CONTEXT = PrivateName(
    f"{_EAGER}.context", "context", f"{_SLOWER}, and checkpoints leave out the global seed"
)
_EXECUTE = PrivateName(f"{_EAGER}.execute", "quick_execute", _SLOWER)
_CALL_OPTIONS = PrivateAttribute(_CONTEXT_CLASS, "function_call_options", _SLOWER)
_AS_ATTRIBUTES = PrivateName(f"{_EAGER}.context", "FunctionCallOptions.as_attrs", _SLOWER)
_READ_VARIABLES = Private("tensorflow.raw_ops", "_ReadVariablesOp", _SLOWER)
NUMPY_VIEW = PrivateName("tensorflow.python.framework.ops", "EagerTensor._numpy", _SLOWER)


def direct_caller(function: Any, in_this_thread: bool) -> Run | None:
    """Make a function that hands flat tensors straight to a concrete function's kernel.

    Returns None if TensorFlow has no such way.
    """
    context, execute, as_attributes = _CONTEXT.get(), _EXECUTE.get(), _AS_ATTRIBUTES.get()
    if not (context and execute and as_attributes and (current := _CALL_OPTIONS.get(context()))):
        return None
    captured, count = function.captured_inputs, len(function.outputs)
    options = as_attributes(current)
    if in_this_thread:
        options["executor_type"] = "SINGLE_THREADED_EXECUTOR"
    attributes = tuple(itertools.chain(*options.items()))

    def run(arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return execute(function.name, count, [*arguments, *captured], attributes, context()) or []

    return run


def read_variables(handles: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Read float32 variables by their handles, in one operation if TensorFlow has it."""
    context, execute = _CONTEXT.value or _CONTEXT.get(), _EXECUTE.value or _EXECUTE.get()
    if context and execute:
        count = len(handles)
        attributes = ("N", count, "dtypes", [tf.float32.as_datatype_enum] * count)
        try:
            return execute(_READ_VARIABLES.name, count, handles, attributes, context())
        except tf.errors.NotFoundError:
            _READ_VARIABLES.warn()
    return [tf.raw_ops.ReadVariableOp(resource=each, dtype=tf.float32) for each in handles]


def numpy_copy(tensor: tf.Tensor) -> Any:
    """Copy a tensor to NumPy, in place of a `NUMPY_VIEW` that is gone."""
    NUMPY_VIEW.warn()
    return tensor.numpy()


# Graphs

COLOCATION = "_class"  # The attribute that names the nodes whose device a node must share.
KEEP_CALL = ("_XlaMustCompile", "_noinline")  # These keep a function from being inlined.


def is_xla_call(operation: tf.Operation) -> bool:
    attributes = operation.node_def.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


# Modules and loaded SavedModels

BOOKKEEPING = "_self_"  # The prefix of the attributes in which TensorFlow tracks the others.
GENERATOR_STATE = "_state_var"  # The attribute of a `tf.random.Generator` that holds its state.
ALL_VARIABLES = "_all_variables"  # One of the lists of variables in a SavedModel that Keras wrote.
LOADED_CLASS = "_UserObject"  # The name of the class of the objects in a loaded SavedModel.

_SAVED_MODEL = "tensorflow.python.saved_model"

_TRACKABLE = PrivateName(
    "tensorflow", "__internal__.tracking.AutoTrackable", "the base of tf.Module stands in for it"
)
_RESTORED = PrivateName(
    f"{_SAVED_MODEL}.function_deserialization",
    "RestoredFunction",
    "loaded functions are recognized by their attributes",
)
_TRACES = PrivateAttribute(
    f"{_SAVED_MODEL}.function_deserialization.RestoredFunction",
    "concrete_functions",
    "of a loaded SavedModel only the signatures can be wrapped",
)
_KEYWORDS = PrivateAttribute(
    "tensorflow.types.experimental.ConcreteFunction",
    "_arg_keywords",
    "a function that was pruned from a graph of TensorFlow 1 can't be wrapped",
)


def is_node(obj: Any) -> bool:
    """Tell whether TensorFlow tracks the attributes of `obj`."""
    return isinstance(obj, _TRACKABLE.value or _module_bases())


def _module_bases() -> tuple[type, ...]:
    _TRACKABLE.warn()
    return tf.Module, *(base for base in tf.Module.__bases__ if base is not object)


def is_restored_function(obj: Any) -> bool:
    """Tell whether `obj` is a `tf.function` that `tf.saved_model.load` made."""
    if not isinstance(obj, tf.types.experimental.PolymorphicFunction):
        return False
    restored = _RESTORED.get()
    return isinstance(obj, restored) if restored else hasattr(obj, _TRACES.name)


def restored_traces(function: Any) -> list[Any]:
    return _TRACES.require(function)


def argument_names(trace: Any) -> list[str]:
    """Return the names of the inputs of a concrete function that TensorFlow 1 saved."""
    return _KEYWORDS.require(trace)


def resource_owners(handles: Sequence[tf.Tensor]) -> list[Any]:
    """Return the lookup tables and other resources, except variables, behind these handles."""
    return [each._parent_trackable() for each in handles if hasattr(each, "_parent_trackable")]


# Copying and pickling

_FUNCTION = "tensorflow.types.experimental.PolymorphicFunction"
_NO_FUNCTION_COPIES = "a model that holds a tf.function can't be copied or pickled"
_NO_LOADED_COPIES = "a loaded SavedModel can't be copied or pickled"

_TRACK = PrivateName(
    "tensorflow",
    "__internal__.tracking.sticky_attribute_assignment",
    "a tf.Module can't be copied or unpickled",
)
_SAVE = PrivateName(f"{_SAVED_MODEL}.save", "save_and_return_nodes", _NO_LOADED_COPIES)
_PROTO = PrivateName("tensorflow.core.protobuf.saved_model_pb2", "SavedModel", _NO_LOADED_COPIES)
_AUTOGRAPH = PrivateAttribute(_FUNCTION, "_autograph", _NO_FUNCTION_COPIES)
_JIT_COMPILE = PrivateAttribute(_FUNCTION, "_jit_compile", _NO_FUNCTION_COPIES)
_REDUCE_RETRACING = PrivateAttribute(_FUNCTION, "_reduce_retracing", _NO_FUNCTION_COPIES)
_DEFAULT_VALUE = PrivateAttribute(
    "tensorflow.lookup.StaticHashTable",
    "_default_value",
    "a model that holds a lookup table can't be copied or pickled",
)


def track(node: Any, name: str, value: Any) -> None:
    """Set and track an attribute of a module, without running the module's own code."""
    vars(node)[name] = _TRACK.require()(node, name, value)


def save_with_nodes(root: tf.Module, folder: str) -> list[Any]:
    """Write a SavedModel without signatures, and return its objects in the order of its graph."""
    return _SAVE.require()(root, folder, signatures={})[0]


def parse_saved_model(data: bytes) -> Any:
    return _PROTO.require().FromString(data)


def function_options(function: Any) -> dict[str, Any]:
    """Return the arguments with which `tf.function` made `function`."""
    return {
        "input_signature": function.input_signature,
        "autograph": _AUTOGRAPH.require(function),
        "jit_compile": _JIT_COMPILE.require(function),
        "reduce_retracing": _REDUCE_RETRACING.require(function),
    }


def table_default(table: Any) -> tf.Tensor:
    return _DEFAULT_VALUE.require(table)


# Random state

_CALLBACKS = "tensorflow.python.framework.op_callbacks"
_INEXACT = "the random operations of a tf.Module keep their state where it can't be saved"
_NO_SEED = "checkpoints and signatures don't restore the global seed"

_ADD_CALLBACK = PrivateName(_CALLBACKS, "add_op_callback", _INEXACT)
_REMOVE_CALLBACK = PrivateName(_CALLBACKS, "remove_op_callback", _INEXACT)
_UPDATE_INPUT = PrivateAttribute(
    "tensorflow.Operation", "_update_input", "a tf.Module draws its random numbers twice"
)
_SEED = PrivateAttribute(_CONTEXT_CLASS, "_seed", _NO_SEED)
_OPERATION_SEEDS = PrivateAttribute(_CONTEXT_CLASS, "_rng", _NO_SEED)
_GENERATOR = PrivateAttribute(
    "tensorflow.python.ops.stateful_random_ops",
    "global_generator",
    "checkpoints and signatures don't restore the global generator",
)


def why_no_op_callbacks() -> str | None:
    """Explain why `op_callback` does nothing, or return None if it works."""
    gone = (each for each in (_ADD_CALLBACK, _REMOVE_CALLBACK) if each.value is None)
    return next((str(each.error()) for each in gone), None)


@contextlib.contextmanager
def op_callback(callback: Callable[..., Any]) -> Iterator[None]:
    """Let `callback` see each operation that the block makes, and replace its outputs."""
    with contextlib.ExitStack() as stack:
        if not why_no_op_callbacks():
            _ADD_CALLBACK.value(callback)
            stack.callback(_REMOVE_CALLBACK.value, callback)
        yield


def empty_random_op(operation: tf.Operation, shape: tf.Tensor) -> None:
    """Have a random operation draw nothing. It runs even when its result is unused."""
    if update := _UPDATE_INPUT.get(operation):
        update(0, tf.zeros_like(shape))


def global_seed() -> int | None:
    context = _CONTEXT.get()
    seed = context and _SEED.get(context())
    return None if seed is None else int(seed)


def operation_seeds() -> random.Random | None:
    """Return the RNG from which, under a global seed, each eager operation takes its own seed."""
    return None if global_seed() is None else _OPERATION_SEEDS.get(_CONTEXT.value())


def set_operation_seeds(source: random.Random) -> None:
    _OPERATION_SEEDS.set(_CONTEXT.require()(), source)


def global_generator() -> tf.random.Generator | None:
    """Return the global generator if there is one. The public getter would make one."""
    return _GENERATOR.get(sys.modules.get(_GENERATOR.owner))


# Hosts and PyLayers

_NO_EAGER_HOST = "a hosted model runs only inside a tf.function"
_UNCONVERTED = "a PyLayer inside a tf.function can't branch or loop on a tensor"

SHOULD_RECORD = PrivateName(f"{_EAGER}.record", "should_record_backprop", _NO_EAGER_HOST)
RECORD_OPERATION = PrivateName(f"{_EAGER}.record", "record_operation", _NO_EAGER_HOST)
_IN_XLA = PrivateName(
    "tensorflow.python.ops.control_flow_util",
    "GraphOrParentsInXlaContext",
    "a hosted model under jit_compile fails with XLA's own error",
)
_MARK_UNSAVEABLE = PrivateAttribute(
    "tensorflow.python.framework.func_graph.FuncGraph",
    "mark_as_unsaveable",
    "nothing refuses a SavedModel that holds a hosted model, which no other process can run",
)
_COMPOSITE = PrivateName(
    "tensorflow",
    "__internal__.CompositeTensor",
    "a PyLayer takes some composite tensors, such as datasets, for plain values",
)
_CONVERT = PrivateName("tensorflow", "__internal__.autograph.tf_convert", _UNCONVERTED)
_STATUS = PrivateName("tensorflow", "__internal__.autograph.control_status_ctx", _UNCONVERTED)
_RECOMPUTE_GRAD = PrivateName(
    "tensorflow.python.ops.custom_gradient",
    "recompute_grad.__code__",
    "a hosted model draws new random numbers when tf.recompute_grad repeats it",
)


def _inner_code(code: Any, *names: str) -> Any:
    """Find the code of a function that is defined inside another, or None."""
    for name in names:
        inside = getattr(code, "co_consts", ())
        code = next((x for x in inside if getattr(x, "co_name", None) == name), None)
    return code


def recomputed_segments() -> list[tuple[Any, bool]]:
    """List the running calls of `tf.recompute_grad`, from the innermost to the first repeat.

    Each has an object that only it and its repeats share, and tells whether it is a repeat. The
    list ends where the graph that is being traced began, since no tensor can leave that.
    """
    first = _inner_code(_RECOMPUTE_GRAD.get(), "inner")
    repeat = _inner_code(first, "grad_wrapper", "inner_recompute_grad")
    if repeat is None or "kwargs" not in repeat.co_freevars:
        _RECOMPUTE_GRAD.warn()
        return []
    found = []
    frame: Any = sys._getframe()
    while frame is not None and (code := frame.f_code).co_name != "func_graph_from_py_func":
        if code is first or code is repeat:
            found.append((frame.f_locals["kwargs"], code is repeat))
        frame = None if code is repeat else frame.f_back
    return found


def is_tracing_for_xla() -> bool:
    is_in_xla = _IN_XLA.get()
    return bool(is_in_xla and is_in_xla(tf.compat.v1.get_default_graph()))


def forbid_saving(reason: str) -> None:
    """Make `tf.saved_model.save` refuse the function that is being traced."""
    if tf.inside_function() and (mark := _MARK_UNSAVEABLE.get(tf.compat.v1.get_default_graph())):
        mark(reason)


def is_composite(obj: Any) -> bool:
    public = (tf.IndexedSlices, tf.RaggedTensor, tf.SparseTensor, tf.experimental.ExtensionType)
    return isinstance(obj, _COMPOSITE.get() or public)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Convert `function` with AutoGraph, if the function that is being traced uses that."""
    convert, status = _CONVERT.get(), _STATUS.get()
    return convert(function, status()) if convert and status else function
