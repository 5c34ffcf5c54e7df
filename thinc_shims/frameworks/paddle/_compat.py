"""Every use of Paddle's private names."""

import contextlib
import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import paddle
from paddle import nn

from thinc_shims.backend.changes import ChangeDetector
from thinc_shims.hosting.host import Host
from thinc_shims.private_api import PrivateAttribute, PrivateName

_SLOWER = "each step takes longer"


class _Replaceable(PrivateName):
    """A name whose `value` is a public substitute, after one warning, if the name is gone.

    Code that runs for each tensor or layer reads that `value`, which costs no call.
    """

    def __init__(self, owner: str, name: str, cost: str, substitute: Any) -> None:
        super().__init__(owner, name, cost)
        self._substitute = substitute

    @functools.cached_property
    def value(self) -> Any:
        return PrivateName(self.owner, self.name, self.cost).get() or self._substitute


@contextlib.contextmanager
def swapped(obj: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute inside the block, without the object's own `__setattr__`."""
    before, vars(obj)[name] = vars(obj)[name], value
    try:
        yield
    finally:
        vars(obj)[name] = before


# Tensors

CPU = paddle.CPUPlace()
_NOTHING = numpy.zeros(1, "float32")


def _has_memory(tensor: paddle.Tensor) -> bool:
    return 0 not in tensor.shape and "undefined" not in str(tensor.place)


def _set_data(source: paddle.Tensor, target: paddle.Tensor) -> None:
    target.data = source


IS_INITIALIZED = _Replaceable("paddle", "Tensor._is_initialized", _SLOWER, _has_memory)
GIVE_MEMORY = _Replaceable("paddle", "Tensor._share_underline_tensor_to", _SLOWER, _set_data)
_CONSTRUCT = PrivateName("paddle", "original_init", _SLOWER)
_SHARE = PrivateName("paddle.base.core", "DenseTensor._share_data_with", _SLOWER)
_TO_DLPACK = PrivateName("paddle.base.core", "DenseTensor._to_dlpack_versioned", _SLOWER)
_FROM_TENSOR = PrivateName(
    "paddle.nn", "Parameter.from_tensor", "layers can't be copied, and as_paddle is not available"
)


def adopt(array: numpy.ndarray, copy: bool = False) -> paddle.Tensor:
    """Make a tensor of a C-contiguous array, on the array's own memory unless `copy` is set."""
    if (construct := _CONSTRUCT.value or _CONSTRUCT.get()) is None:
        return paddle.to_tensor(array, place=CPU)
    # The public constructor passes keywords on, which leaks a list in each call.
    tensor = paddle.Tensor.__new__(paddle.Tensor)
    construct(tensor, array, CPU, False, not copy)  # These are persistable and zero_copy.
    return tensor


class PinnedMemory:
    """A hold on the memory that a tensor has now, even if it is cleared or given new memory.

    The result of `detach` would follow the tensor. `tensor` is a new one on that memory, or None
    if none can be made.
    """

    def __init__(self, source: paddle.Tensor) -> None:
        if (share := _SHARE.value or _SHARE.get()) is None:
            self.tensor, self._capsule = None, paddle.utils.dlpack.to_dlpack(source)
        else:
            self.tensor = adopt(_NOTHING)
            share(self.tensor.get_tensor(), source.get_tensor())


class Capsule:
    """A tensor for `from_dlpack`. Paddle's own `__dlpack__` refuses one that needs a gradient."""

    def __init__(self, tensor: paddle.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        if (export := _TO_DLPACK.value or _TO_DLPACK.get()) is None:
            return self.tensor.detach().__dlpack__(**options)
        return export(self.tensor.get_tensor())


def as_parameter(tensor: paddle.Tensor, trainable: bool = True) -> paddle.Tensor:
    """Make a parameter on the tensor's memory."""
    return _FROM_TENSOR.require()(tensor, trainable=trainable)


# Layers

_LAYER = "paddle.nn.Layer"
_NO_TABLES = f"{_SLOWER}, and as_paddle is not available"
_ONLY_PUBLIC = "only Paddle's public classes and their subclasses count as {}"

_SUBLAYERS = PrivateAttribute(_LAYER, "_sub_layers", _SLOWER)
_PARAMETERS = PrivateAttribute(_LAYER, "_parameters", _NO_TABLES)
_BUFFERS = PrivateAttribute(_LAYER, "_buffers", _NO_TABLES)
_UNSAVED = PrivateAttribute(_LAYER, "_non_persistable_buffer_names_set", _SLOWER)
_STATE_HOOKS = PrivateAttribute(
    _LAYER, "_state_dict_hooks", "each load takes the memory of two more copies of the weights"
)
RECURRENT = _Replaceable(
    "paddle.nn.layer.rnn",
    "RNNBase",
    _ONLY_PUBLIC.format("recurrent layers"),
    (nn.LSTM, nn.GRU, nn.SimpleRNN),
)
BATCH_NORM = _Replaceable(
    "paddle.nn.layer.norm",
    "_BatchNormBase",
    _ONLY_PUBLIC.format("batch normalisation"),
    (nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm),
)

# These are only used, skipped or cleared where they are present.
SUBLAYER_TABLE = "_sub_layers"
BATCH_STATISTICS = ("_mean", "_variance")
FUSED_WEIGHTS = "_all_weights"  # An RNN's fused kernel reads this list.
FLAT_WEIGHTS = "_flat_weight"  # This is a second copy of an RNN's weights, for cuDNN alone.
BOOKKEEPING = ("_parameters", "_buffers", FLAT_WEIGHTS, FUSED_WEIGHTS)
INITIALIZERS = ("_init_func", "_init_op_creator")


def tensor_tables(layers: Sequence[nn.Layer]) -> list[tuple[Any, Any]]:
    """Return each layer's own parameters and buffers, by name. A value may be None."""
    try:
        return list(map(operator.attrgetter(_PARAMETERS.name, _BUFFERS.name), layers))
    except AttributeError:
        (_BUFFERS if hasattr(layers[0], _PARAMETERS.name) else _PARAMETERS).warn()
    own = {"include_sublayers": False, "remove_duplicate": False}
    return [(dict(x.named_parameters(**own)), dict(x.named_buffers(**own))) for x in layers]


def set_tensor(layer: nn.Layer, name: str, tensor: paddle.Tensor) -> None:
    """Replace a parameter or a buffer, which stays in its table whatever the new one's type."""
    for private in (_PARAMETERS, _BUFFERS):
        if name in (table := private.get(layer, ())):
            table[name] = tensor
            return
    setattr(layer, name, tensor)


def is_transient(layer: nn.Layer, buffer: str) -> bool:
    """Tell whether a buffer is left out of the layer's state dict."""
    unsaved = _UNSAVED.get(layer)
    return buffer not in layer.state_dict() if unsaved is None else buffer in unsaved


def has_state_hooks(layers: Sequence[nn.Layer]) -> bool:
    """Tell whether a layer may have a hook on its state dict."""
    return any(_STATE_HOOKS.get(layer, True) for layer in layers)


def change_detector(layers: Sequence[nn.Layer]) -> ChangeDetector | None:
    """Watch the layers' tables and attributes, if that can be done."""
    tables = (_SUBLAYERS, _PARAMETERS, _BUFFERS)
    if any(table.get(layers[0]) is None for table in tables):
        return None
    return ChangeDetector(layers, *[table.name for table in tables], "__dict__")


def has_unbuilt_layer(layers: Sequence[nn.Layer]) -> bool:
    """Tell whether a layer will make its parameters in its first call."""
    stock = getattr(nn.Layer, "_build_once", None)
    return any(
        getattr(type(x), "_build_once", None) is not stock and not getattr(x, "_built", True)
        for x in layers
    )


def awaits_initializer(tensor: paddle.Tensor) -> bool:
    """Tell whether a parameter was made under `LazyGuard`, and has not been initialized."""
    return getattr(tensor, INITIALIZERS[0], None) is not None


class HostLayer(Host, nn.Layer):
    """A host whose Thinc model follows when Paddle saves or loads the weights."""

    def _tables(self) -> tuple[Any, Any]:
        return _PARAMETERS.require(self), _BUFFERS.require(self)

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        self._joined().follow()
        return super()._state_dict_impl(*args, **kwargs)


# Passes

_MODE_LEAKS = "a layer's own train or eval may change Paddle's global mode"
_RECOMPILES = "a static layer may be compiled more often"

_TRACER = PrivateName("paddle.base.framework", "_dygraph_tracer", _MODE_LEAKS)
_GLOBAL_MODE = PrivateAttribute("paddle.base.dygraph.Tracer", "_train_mode", _MODE_LEAKS)
_SPARSE = PrivateAttribute(
    "paddle.nn.Embedding", "_sparse", "an Embedding with sparse=True trains its padding row"
)
_HOOKS = PrivateAttribute(_LAYER, "_forward_pre_hooks", _RECOMPILES)
_HOOK_FLAGS = PrivateAttribute(_LAYER, "_forward_pre_hooks_with_kwargs_flag", _RECOMPILES)
_SET_THREADS = PrivateName(
    "paddle.base.core", "set_num_threads", "Paddle can't run in a process forked after it ran"
)


def global_mode(training: bool) -> contextlib.AbstractContextManager[None]:
    """Set, and then restore, the flag that `Layer.train` and `eval` set for the whole process."""
    find = _TRACER.get()
    if find is None or _GLOBAL_MODE.get(find()) is None:
        return contextlib.nullcontext()
    return swapped(find(), _GLOBAL_MODE.name, training)


def make_dense(stack: contextlib.ExitStack, layer: nn.Embedding) -> None:
    """Give an embedding a dense gradient, until `stack` closes."""
    if _SPARSE.get(layer):
        stack.enter_context(swapped(layer, _SPARSE.name, False))


def add_pre_hook(stack: contextlib.ExitStack, layer: nn.Layer, hook: Callable[..., Any]) -> None:
    """Call `hook(layer, args, kwargs)` before the layer's `forward`, until `stack` closes.

    The public way gives it a new id each time, and writes to the layer's own tables.
    """
    hooks, flags = _HOOKS.get(layer), _HOOK_FLAGS.get(layer)
    if hooks is None or flags is None:
        stack.callback(layer.register_forward_pre_hook(hook, with_kwargs=True).remove)
        return
    for private, table, value in ((_HOOKS, hooks, hook), (_HOOK_FLAGS, flags, True)):
        extended = OrderedDict([*table.items(), (-1, value)])
        stack.enter_context(swapped(layer, private.name, extended))


def use_one_thread() -> bool:
    """Keep Paddle's kernels on the calling thread, and tell whether that could be done."""
    if set_threads := _SET_THREADS.get():
        set_threads(1)
    return set_threads is not None


# Static and loaded programs

_TRANSLATOR = "paddle.jit.dy2static.program_translator"
_STATIC = f"{_TRANSLATOR}.StaticFunction"
_LOADER = "paddle.jit.pir_translated_layer"
_NO_STATIC = "layers that use to_static can't run"
_NO_COPIES = "layers that use to_static can't be copied or pickled"

_STATIC_CLASS = PrivateName(_TRANSLATOR, "StaticFunction", "wrapping takes longer")
_PROGRAMS = PrivateAttribute(_STATIC, "_program_cache", _NO_STATIC)
_FRAMES = PrivateName(
    "paddle.jit.sot.opcode_translator.executor.executor_cache", "OpcodeExecutorCache", _NO_STATIC
)
_GRAPHS = PrivateName("paddle.jit.sot.symbolic.compile_cache", "CompileSIRCache", _NO_STATIC)
_FRAME_CACHE = PrivateAttribute(str(_FRAMES), "cache", _NO_STATIC)
_GRAPH_CACHE = PrivateAttribute(str(_GRAPHS), "cache", _NO_STATIC)
_FUNCTION = PrivateAttribute(_STATIC, "_dygraph_function", _NO_COPIES)
_SPECS = PrivateAttribute(_STATIC, "_input_spec", _NO_COPIES)
_OPTIONS = PrivateAttribute(_STATIC, "_kwargs", _NO_COPIES)
_METHOD_NAME = PrivateAttribute(_STATIC, "_patched_name", _NO_COPIES)
_INSTANCE = PrivateAttribute(_STATIC, "_class_instance", _NO_COPIES)
_LOADED_CLASS = PrivateName(
    _LOADER, "PirTranslatedLayer", "a layer from paddle.jit.load is known only by its class's name"
)
_LOADED_SPECS = PrivateAttribute(
    f"{_LOADER}.PirTranslatedLayer", "_input_spec", "wrap_sequences can't run a loaded layer"
)


def static_class() -> Any:
    """Return the base class of the functions that `to_static` makes."""
    return _STATIC_CLASS.get() or _class_of_static_example()


@functools.cache
def _class_of_static_example() -> Any:
    return type(paddle.jit.to_static(lambda: None, full_graph=True)).__base__


def program_caches(functions: Sequence[Any]) -> list[tuple[Any, str, type]]:
    """List the caches that these static functions use, each as its owner, name and type."""
    owners = [(function, _PROGRAMS) for function in functions]
    owners += [(_FRAMES.require()(), _FRAME_CACHE), (_GRAPHS.require()(), _GRAPH_CACHE)]
    return [(owner, cache.name, type(cache.require(owner))) for owner, cache in owners]


def static_parts(function: Any) -> list[Any]:
    """Return a static function's Python function, input specs, options and method name."""
    return [each.require(function) for each in (_FUNCTION, _SPECS, _OPTIONS, _METHOD_NAME)]


def bind_static(function: Any, layer: nn.Layer | None, name: str | None) -> None:
    """Make a static function the method `name` of a layer, or of none."""
    _INSTANCE.set(function, None if layer is None else weakref.ref(layer))
    _METHOD_NAME.set(function, name)


def has_loaded_program(layers: Sequence[Any]) -> bool:
    """Tell whether any of the layers came from `paddle.jit.load`."""
    if loaded := _LOADED_CLASS.get():
        return any(isinstance(x, loaded) for x in layers)
    return any(type(x).__name__.endswith("TranslatedLayer") for x in layers)


def input_specs(loaded: nn.Layer) -> list[Any]:
    return _LOADED_SPECS.require(loaded)()


# PyLayers

_NO_BYTECODE = "a PyLayer may fail inside to_static(full_graph=False)"
_NO_GRAPH = "a PyLayer can't be a part of a static graph"

_SKIP_FILES = PrivateName("paddle.framework", "core.eval_frame_skip_file_prefix", _NO_BYTECODE)
_SET_TRANSLATOR = PrivateName("paddle.framework", "core.set_eval_frame", _NO_BYTECODE)
_LOAD = PrivateName("paddle.jit.dy2static", "Ld", _NO_GRAPH)
_CONVERT = PrivateName(_TRANSLATOR, "convert_to_static", _NO_GRAPH)
_CONTEXT = PrivateName("paddle.jit.dy2static.py_layer", "StaticPyLayerContext", _NO_GRAPH)


def never_translate(prefix: str) -> None:
    """Keep the bytecode translator out of the files whose paths begin with `prefix`."""
    if skip := _SKIP_FILES.get():
        skip((prefix,))


def set_translator(translator: Any) -> Any:
    """Set the bytecode translator, or None to turn it off, and return the previous one."""
    replace = _SET_TRANSLATOR.get()
    return replace(translator) if replace else None


def graph_value(argument: Any) -> Any:
    """Turn a tensor into a value of the graph, as `to_static` does where code names one."""
    return _LOAD.require()(argument)


def convert_to_static(function: Callable[..., Any]) -> Callable[..., Any]:
    return _CONVERT.require()(function)


def static_context() -> Any:
    """Make the `ctx` that carries tensors to the backward block of a `pylayer` operator."""
    return _CONTEXT.require()()


# Exports

_NO_EXPORT = "Paddle's layers can't be exported"
_NO_PATHS = "the errors of an export don't name the layer"

_VALUE_DICT = PrivateName("paddle.autograd.backward_utils", "ValueDict", _NO_EXPORT)
_VALUE_SET = PrivateName("paddle.autograd.backward_utils", "ValueSet", _NO_EXPORT)
_LABEL = PrivateName("paddle.base.framework", "name_struct", _NO_PATHS)
_CALL = PrivateAttribute(_LAYER, "_dygraph_call_func", _NO_PATHS)


def value_dict() -> Any:
    """Make a dict whose keys are a program's values, which `==` doesn't compare."""
    return _VALUE_DICT.require()()


def value_set(values: Sequence[Any]) -> Any:
    return _VALUE_SET.require()(values)


def label_operators(layer: nn.Layer, label: str) -> None:
    """Add a label to the operators that a layer traces, by an attribute of the instance."""
    labelled, call = _LABEL.get(), _CALL.get(type(layer))
    if labelled is None or call is None:
        return

    def call_labelled(*args: Any, **kwargs: Any) -> Any:
        with labelled(label):
            return call(layer, *args, **kwargs)

    vars(layer)[_CALL.name] = call_labelled


# Optimizers

_OPTIMIZER, _NO_CHECKPOINT = "paddle.optimizer.Optimizer", "a Checkpoint can't hold its optimizers"

ACCUMULATORS = PrivateAttribute(_OPTIMIZER, "_accumulators", _NO_CHECKPOINT)
MASTERS = PrivateAttribute(_OPTIMIZER, "_master_weights", _NO_CHECKPOINT)
UNAPPLIED_STATE = PrivateAttribute(_OPTIMIZER, "_accumulators_holder", _NO_CHECKPOINT)
_GROUPS = PrivateAttribute(_OPTIMIZER, "_param_groups", _NO_CHECKPOINT)
_HAVE_STATE = PrivateAttribute(_OPTIMIZER, "_already_create_accumulator", _NO_CHECKPOINT)

# These are only read or emptied where they are present.
_SWITCHES = ("_amsgrad", "_centered", "_multi_precision")
_MULTI_TENSOR_KINDS = {"FP32_DenseTensor", "FP16_DenseTensor"}


def parameter_groups(optimizer: Any) -> list[list[paddle.Tensor]]:
    groups = _GROUPS.require(optimizer)
    return [x["params"] for x in groups] if groups and isinstance(groups[0], dict) else [groups]


def optimizer_switches(optimizer: Any) -> dict[str, bool]:
    """Return the settings that decide which accumulators an optimizer makes."""
    return {name[1:]: bool(getattr(optimizer, name, False)) for name in _SWITCHES}


def state_setter(optimizer: Any) -> Callable[[dict[str, Any], dict[str, Any]], None]:
    """Return the function that replaces an optimizer's float32 masters and its accumulators."""
    names = (MASTERS, ACCUMULATORS, UNAPPLIED_STATE, _HAVE_STATE)
    tables = [name.require(optimizer) for name in names]

    def set_state(masters: dict[str, Any], accumulators: dict[str, Any]) -> None:
        for table in tables:
            table.clear()
        tables[0].update(masters)
        tables[1].update(accumulators)
        # With use_multi_tensor it has lists of the old tensors, which it fills again if empty.
        for lists in vars(optimizer).values():
            if isinstance(lists, dict) and lists.keys() == _MULTI_TENSOR_KINDS:
                for groups in lists.values():
                    for group in groups or ():
                        group.clear()

    return set_state
