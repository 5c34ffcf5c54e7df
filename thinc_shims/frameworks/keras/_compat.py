"""Every use of Keras's private names. A function that returns None for a missing one has warned."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras

from thinc_shims.private_api import PrivateAttribute, PrivateName

_LAYER, _VARIABLE, _FUNCTION = "keras.Layer", "keras.Variable", "keras.Function"
_SLOWER = "each step takes longer"


# What a layer holds

_UNTRACKED = (
    f"{_SLOWER}, saved bytes load only into an instance, and unusual models and Keras's files "
    "can't be read"
)
_LAYERS = PrivateAttribute(_LAYER, "_layers", _UNTRACKED)
_TRAINABLE = PrivateAttribute(_LAYER, "_trainable_variables", _UNTRACKED)
_NON_TRAINABLE = PrivateAttribute(_LAYER, "_non_trainable_variables", _UNTRACKED)
_SEEDS = PrivateAttribute(_LAYER, "_seed_generators", _UNTRACKED)
_TRACKED = (_LAYERS, _TRAINABLE, _NON_TRAINABLE, _SEEDS)
_FLATTEN = PrivateAttribute(_LAYER, "_flatten_layers", _SLOWER)
_FLAG = PrivateAttribute(_LAYER, "_trainable", _SLOWER)

# These attributes are only skipped, or used where they are present.
_TORCH_LAYERS, _TENSORFLOW_PREFIX, _OWN_GRAPH = "_modules", "_self_", "_functional"
_BOOKKEEPING = {_TORCH_LAYERS, *[each.name for each in _TRACKED]}
SUBLAYER_TABLE = _LAYERS.name
UNTRACED = ("_losses", _OWN_GRAPH, "_operations")
SYMBOLIC_BUILD = "_symbolic_build"
ADAPTED_CONSTANTS = ("mean", "bin_boundaries", "lookup_table", "idf_weights_const")


def tracked_lists(layer: keras.Layer) -> list[str] | None:
    """Name the lists in which each layer keeps its sublayers, variables and seed generators."""
    is_whole = all(each.get(layer) is not None for each in _TRACKED)
    return [each.name for each in _TRACKED] if is_whole else None


def require_tracked_lists(layer: keras.Layer) -> None:
    for each in _TRACKED:
        each.require(layer)


def sublayers(layer: keras.Layer) -> list[keras.Layer] | None:
    """List a layer's sublayers, without the functional model that a Sequential builds of them."""
    listed, own_graph = _LAYERS.get(layer), vars(layer).get(_OWN_GRAPH)
    return None if listed is None else [each for each in listed if each is not own_graph]


def own_variables(layer: keras.Layer) -> tuple[list[keras.Variable], list[keras.Variable]] | None:
    """List the layer's own weights that were made trainable, and the others."""
    trainable, others = _TRAINABLE.get(layer), _NON_TRAINABLE.get(layer)
    return None if trainable is None or others is None else (trainable, others)


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator] | None:
    return _SEEDS.get(layer)


def flatten_layers(layer: keras.Layer, recursive: bool) -> list[keras.Layer] | None:
    flatten = _FLATTEN.get(layer)
    return None if flatten is None else flatten(recursive=recursive)


def attributes(layer: keras.Layer) -> dict[str, Any]:
    """Return a layer's attributes, without the bookkeeping of Keras and the framework under it."""
    found = vars(layer) | vars(layer).get(_TORCH_LAYERS, {})
    return {
        key: value
        for key, value in found.items()
        if key not in _BOOKKEEPING and not key.startswith(_TENSORFLOW_PREFIX)
    }


def trainable_attribute(objects: Iterable[keras.Layer | keras.Variable]) -> str:
    """Name the attribute that gives `trainable` fastest for all of these."""
    return _FLAG.name if all(_FLAG.get(each) is not None for each in objects) else "trainable"


# Variables

_VALUE = PrivateAttribute(_VARIABLE, "_value", f"{_SLOWER}, and as_keras is not available")
_ASSIGN = PrivateName("keras", "Variable._direct_assign", _VALUE.cost)
_INITIALIZE = PrivateAttribute(_VARIABLE, "_initialize", "a model can't move to another device")
_SCOPE_VALUES = PrivateAttribute("keras.StatelessScope", "state_mapping", "tracing takes longer")


def stored_value(handle: keras.Variable) -> Any:
    """Return the framework's tensor or variable inside a Keras variable."""
    try:
        return getattr(handle, _VALUE.name)
    except AttributeError:
        _VALUE.warn()
        return handle.value


def assign(handle: keras.Variable, value: Any) -> None:
    """Give a variable a tensor of its own type and shape, without Keras's checks."""
    if _ASSIGN.value is None:
        _ASSIGN.warn()
        handle.assign(value)
    else:
        handle._direct_assign(value)


def reallocate(variable: keras.Variable, value: Any) -> None:
    """Put a new variable of the framework, on the current device, inside a Keras variable."""
    _INITIALIZE.require(variable)(value)


def scope_values(scope: keras.StatelessScope) -> dict[int, Any] | None:
    """Return the scope's own table of values, by the ids of their variables."""
    return _SCOPE_VALUES.get(scope)


# Calls

_SIGNATURE = PrivateAttribute(_LAYER, "_call_signature", _SLOWER)
_CLEAR_LOSSES = PrivateAttribute(_LAYER, "_clear_losses", _SLOWER)
_CHECK_INPUT = PrivateAttribute(
    _LAYER, "_assert_input_compatibility", "a model is traced again for each length of input"
)
_MASKING = "keras.src.backend.common.masking"
_SET_MASK = PrivateName(_MASKING, "set_keras_mask", _SLOWER)


def call_parameters(layer: keras.Layer) -> Mapping[str, inspect.Parameter]:
    return (_SIGNATURE.get(layer) or inspect.signature(layer.call)).parameters


class _Parent(keras.Layer):
    """A layer that does nothing. Keras clears a layer's losses when its parent's call begins."""

    def __init__(self, child: keras.Layer) -> None:
        super().__init__(name="parent")
        self.child, self.built = child, True

    def call(self, inputs: None) -> None:
        return None


def clear_losses(layer: keras.Layer) -> None:
    """Drop the losses that the last call added to a layer and its sublayers."""
    if (clear := _CLEAR_LOSSES.get(layer)) is not None:
        clear()
    else:
        _Parent(layer)(None)


def input_checker(layer: keras.Layer) -> Callable[[Any], None] | None:
    """Return the function that refuses a first argument which doesn't fit `input_spec`."""
    return _CHECK_INPUT.get(layer)


def with_mask(tensor: Any, mask: Any) -> Any:
    """Attach a mask to a tensor, and return the tensor."""
    if (attach := _SET_MASK.get()) is None:
        masker = keras.layers.Lambda(lambda x: x, mask=lambda *_: mask, autocast=False, name="mask")
        return masker(tensor)
    attach(tensor, mask)
    return tensor


# Dropout

_CELL = PrivateName(
    "keras.src.layers.rnn.dropout_rnn_cell",
    "DropoutRNNCell",
    "of the recurrent layers only LSTM, GRU and SimpleRNN take a new dropout rate",
)
_ATTENTION_RATE = PrivateAttribute(
    "keras.layers.MultiHeadAttention", "_dropout", "that layer's dropout rate can't be changed"
)
_KERAS_TRACKER = "keras.src.utils.tracking.Tracker"
_NO_NEW_SEEDS = "a dropout layer that was made with a rate of zero can't be given another"
_TRACKER = PrivateAttribute(_LAYER, "_tracker", _NO_NEW_SEEDS)
_UNLOCK = PrivateAttribute(_KERAS_TRACKER, "unlock", _NO_NEW_SEEDS)
_LOCK = PrivateAttribute(_LAYER, "_lock_state", _NO_NEW_SEEDS)


def dropout_cells() -> type | tuple[type, ...]:
    """Return the classes of the recurrent cells that have a `dropout` rate."""
    return _CELL.get() or (keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell)


def attention_rate_attribute(layers: Iterable[keras.Layer]) -> str:
    """Name the attribute that gives the rate of each `MultiHeadAttention` among these fastest."""
    found = [each for each in layers if isinstance(each, keras.layers.MultiHeadAttention)]
    name = _ATTENTION_RATE.name
    return name if all(hasattr(each, name) for each in found) else "dropout"


def set_attention_rate(layer: keras.layers.MultiHeadAttention, rate: float) -> None:
    _ATTENTION_RATE.set(layer, rate)


def add_seed_generator(layer: keras.Layer) -> None:
    """Give a built dropout layer a seed generator, though Keras has closed it to new state."""
    unlock, lock = _UNLOCK.require(_TRACKER.require(layer)), _LOCK.require(layer)
    unlock()
    layer.seed_generator = keras.random.SeedGenerator(layer.seed)
    lock()


# The global random state

_NO_GLOBAL_RNG = "checkpoints and signatures leave out the random state of unseeded keras.random"
_GLOBAL_STATE, _GENERATOR_KEY = "keras.src.backend.common.global_state", "global_seed_generator"
_GET_GLOBAL = PrivateName(_GLOBAL_STATE, "get_global_attribute", _NO_GLOBAL_RNG)
_SET_GLOBAL = PrivateName(_GLOBAL_STATE, "set_global_attribute", _NO_GLOBAL_RNG)
_GENERATOR = PrivateName("keras.src.random.seed_generator", "global_seed_generator", _NO_GLOBAL_RNG)


def global_generator() -> keras.random.SeedGenerator | None:
    """Return Keras's global seed generator, and make it if this is its first use."""
    make = _GENERATOR.get()
    return make and make()


def existing_global_generator() -> keras.random.SeedGenerator | None:
    """Return Keras's global seed generator, or None before its first use."""
    get = _GET_GLOBAL.get()
    return get and get(_GENERATOR_KEY)


def forget_global_generator() -> None:
    # Without the getter, the caller can't have known that there was none before.
    if _GET_GLOBAL.get() and (put := _SET_GLOBAL.get()):
        put(_GENERATOR_KEY, None)


# Configs

_NODES = PrivateAttribute(
    _FUNCTION, "_nodes_by_depth", "a functional model's bytes load only into an instance"
)
_NAMES_MAY_CLASH = "a saved graph can't be rebuilt if one of its layers has an op's automatic name"
_HISTORY = PrivateAttribute("keras.KerasTensor", "_keras_history", _NAMES_MAY_CLASH)
_INBOUND = PrivateAttribute("keras.Operation", "_inbound_nodes", _NAMES_MAY_CLASH)
_NODE_INPUTS = PrivateAttribute("keras.src.ops.node.Node", "input_tensors", _NAMES_MAY_CLASH)
_SAFE_MODE = PrivateName(
    "keras.src.saving.serialization_lib",
    "SafeModeScope",
    "only the checks of thinc-shims, and not Keras's too, keep a saved config from running code",
)

# Saved configs hold these names too.
OP_MODULES = ("keras.src.ops.", "keras.src.activations.")
APPLICATIONS = "keras.src.applications."

GraphCall = tuple[keras.Operation, Sequence[Any], Mapping[str, Any], Sequence[keras.KerasTensor]]


def graph_calls(model: keras.Function) -> list[GraphCall] | None:
    """List a graph's calls in order, each as its operation, arguments, keywords and outputs."""
    try:
        by_depth = getattr(model, _NODES.name)
        nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
        return [(x.operation, x.arguments.args, x.arguments.kwargs, x.outputs) for x in nodes]
    except AttributeError:
        _NODES.warn()
        return None


def called_operations(outputs: Any) -> list[keras.Operation]:
    """List the operation of each call that leads to some symbolic tensors."""
    pending = keras.tree.flatten(outputs)
    found: dict[int, keras.Operation] = {}
    while pending and (history := _HISTORY.get(pending.pop())) is not None:
        operation, index, _ = history
        if (nodes := _INBOUND.get(operation)) and id(nodes[index]) not in found:
            found[id(nodes[index])] = operation
            pending.extend(_NODE_INPUTS.get(nodes[index], ()))
    return list(found.values())


def safe_mode() -> contextlib.AbstractContextManager[Any]:
    scope = _SAFE_MODE.get()
    return contextlib.nullcontext() if scope is None else scope(True)


# Files

_NO_ARCHIVES = "load_keras can't open .keras files"
_SAVING = "keras.src.saving.saving_lib"
_WEIGHTS_STORE = PrivateName(_SAVING, "H5IOStore", _NO_ARCHIVES)
_ASSETS_STORE = PrivateName(_SAVING, "DiskIOStore", f"{_NO_ARCHIVES} that hold vocabularies")
_LOAD_STATE = PrivateName(_SAVING, "_load_state", _NO_ARCHIVES)
_OPERATIONS = PrivateAttribute(_FUNCTION, "_operations", f"{_NO_ARCHIVES} of functional models")
_FINALIZE = PrivateAttribute(
    "keras.layers.Normalization", "finalize_state", "that layer's statistics can't be loaded"
)


def weights_store(file: Any) -> contextlib.closing:
    return contextlib.closing(_WEIGHTS_STORE.require()(file))


def assets_store(folder: str, archive: Any = None) -> contextlib.closing:
    return contextlib.closing(_ASSETS_STORE.require()(folder, archive, "r"))


def load_state(model: keras.Model, weights: Any, assets: Any) -> list[tuple[Any, Exception]]:
    """Fill a model from an archive's stores, and list the layers that failed, with their errors."""
    errors: dict[int, tuple[Any, Exception]] = {}
    load = _LOAD_STATE.require()
    load(model, weights, assets, "", False, set(), failed_saveables=set(), error_msgs=errors)
    return list(errors.values())


def reorder_layers(
    model: keras.Function, layers: list[keras.Layer], stack: contextlib.ExitStack
) -> None:
    """Make a functional model list its layers in this order, until `stack` closes."""
    stack.callback(vars(model).update, {_OPERATIONS.name: _OPERATIONS.require(model)})
    vars(model)[_OPERATIONS.name] = layers


def refresh_statistics(layer: keras.Layer) -> None:
    """Update the copies of its variables with which a layer such as `Normalization` computes."""
    if isinstance(layer, keras.layers.Normalization) or hasattr(layer, _FINALIZE.name):
        _FINALIZE.require(layer)()


# Vocabularies

_LOOKUP, _NO_VOCABULARY = "keras.layers.StringLookup", "a vocabulary can't be loaded"
_EMPTY_TABLE = PrivateAttribute(_LOOKUP, "_uninitialized_lookup_table", _NO_VOCABULARY)
_GIVEN_TOKENS = PrivateAttribute(_LOOKUP, "input_vocabulary", _NO_VOCABULARY)


def idf_weights(layer: keras.Layer) -> list[float]:
    """Return a lookup's idf weights, of which it has none before it is adapted."""
    weights = getattr(layer, "idf_weights_const", None)
    return [] if weights is None else weights.numpy().tolist()


def clear_vocabulary(layer: keras.Layer) -> None:
    layer.lookup_table = _EMPTY_TABLE.require(layer)()


def record_vocabulary(layer: keras.Layer, tokens: list[Any], idf: list[float] | None) -> None:
    """Replace any vocabulary that a lookup was made with, which is the one that Keras saves."""
    if _GIVEN_TOKENS.require(layer) is not None:
        layer.input_vocabulary, layer.input_idf_weights = tokens, idf


# Keras 2's models

KERAS2_CONSTANT = "_CONSTANT_VALUE"  # A saved call has this in place of a layer's name.

_NO_KERAS2_MASKS = "some Keras 2 models with masks can't be opened"
_GET_MASK = PrivateName(_MASKING, "get_keras_mask", _NO_KERAS2_MASKS)
_MERGE = PrivateName("keras.layers", "Add._merge_function", _NO_KERAS2_MASKS)
_ATTEND = PrivateName("keras.layers", "MultiHeadAttention._compute_attention", _NO_KERAS2_MASKS)
_SOFTMAX = PrivateName("keras.layers", "MultiHeadAttention._masked_softmax", _NO_KERAS2_MASKS)


def mask_of(tensor: Any) -> Any:
    return _GET_MASK.require()(tensor)


class MergeHook(keras.Layer):
    """A mixin that passes each input of a merging layer through the subclass's `before_merge`."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        _MERGE.require()  # Otherwise Keras would never call the override.
        return super().from_config(config)

    def _merge_function(self, inputs: list[Any]) -> Any:
        return super()._merge_function(list(map(self.before_merge, inputs)))


class AttentionHook(keras.Layer):
    """A mixin that leaves the masking of attention scores to the subclass's `mask_scores`."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        _ATTEND.require()  # Otherwise Keras would never call the overrides.
        _SOFTMAX.require()
        return super().from_config(config)

    def _compute_attention(self, *args: Any) -> Any:
        # Asking for the scores avoids the backends' fused kernels, which mask in their own ways.
        return super()._compute_attention(*args[:5], return_attention_scores=True)

    def _masked_softmax(self, scores: Any, mask: Any = None) -> Any:
        return super()._masked_softmax(self.mask_scores(scores, mask))


# Copying

_NO_COPIES = "Keras models can't be copied or pickled"
_NO_GRAPH_COPIES = "Sequential and functional models can't be copied or unpickled"
_NO_COMPILED_COPIES = "compiled Keras models can't be copied or unpickled"
_SAVEABLE = PrivateName("keras.src.saving.keras_saveable", "KerasSaveable", _NO_COPIES)
_TRACKER_CLASS = PrivateName("keras.src.utils.tracking", "Tracker", _NO_COPIES)
_TRACKER_STORES = PrivateAttribute(_KERAS_TRACKER, "config", _NO_COPIES)
_TRACKER_IDS = PrivateAttribute(_KERAS_TRACKER, "stored_ids", _NO_COPIES)
_MAP_GRAPH = PrivateName("keras.src.ops.function", "map_graph", _NO_GRAPH_COPIES)
_NODE_KEYS = PrivateAttribute(_FUNCTION, "_nodes", _NO_GRAPH_COPIES)
_MAKE_FUNCTIONAL = PrivateName(
    "keras.src.models.model",
    "inject_functional_model_class",
    "a functional subclass of Model can't be unpickled in a new process",
)
_OPTIMIZED = PrivateAttribute("keras.Optimizer", "_trainable_variables", _NO_COMPILED_COPIES)
_INDICES = PrivateAttribute("keras.Optimizer", "_trainable_variables_indices", _NO_COMPILED_COPIES)
_VARIABLE_KEY = PrivateAttribute("keras.Optimizer", "_var_key", _NO_COMPILED_COPIES)

LOSS_LISTS = ("_losses", "_losses_override")


def require_copying() -> None:
    _SAVEABLE.require()
    _TRACKER_CLASS.require()


def trackers(layers: Iterable[keras.Layer]) -> list[Any]:
    """List the objects that record what each layer holds, and whether it may take more."""
    return [vars(layer)["_tracker"] for layer in layers if "_tracker" in vars(layer)]


def is_saveable_or_tracker(obj: Any) -> bool:
    return isinstance(obj, (_SAVEABLE.value or (), _TRACKER_CLASS.value or ()))


def is_tracked_container(obj: Any) -> bool:
    """Tell whether it is one of the lists, dicts and sets that Keras puts in a layer."""
    return isinstance(obj, list | dict | set) and type(obj).__module__ == _TRACKER_CLASS.owner


def reduce_backend_switch(obj: Any) -> tuple | None:
    """Reduce the object through which a preprocessing layer chooses its backend, and no other.

    Its `__getattr__` recurses until it has its attributes, so it must be constructed.
    """
    kind = type(obj)
    is_switch = kind.__name__ == "DynamicBackend" and kind.__module__.startswith("keras.")
    return (kind, (obj.name,)) if is_switch else None


def make_functional(cls: type) -> None:
    """Give a subclass of `Model` the base that its constructor does when it is given a graph."""
    _MAKE_FUNCTIONAL.require()(cls)


def rebuild_id_tables(obj: Any) -> None:
    """Work out again, for a copy, what Keras keys by `id`."""
    if isinstance(obj, _TRACKER_CLASS.value or ()):
        stores = _TRACKER_STORES.require(obj)
        _TRACKER_IDS.set(obj, {name: set(map(id, store)) for name, (_, store) in stores.items()})
    elif isinstance(obj, keras.Function):
        _NODE_KEYS.require(obj)
        vars(obj)[_NODE_KEYS.name] = _MAP_GRAPH.require()(obj.inputs, obj.outputs)[0]
    elif isinstance(obj, keras.Optimizer):
        _INDICES.require(obj)
        keys = map(_VARIABLE_KEY.require(obj), _OPTIMIZED.require(obj))
        vars(obj)[_INDICES.name] = {key: index for index, key in enumerate(keys)}


# Hosts

_TRACK = PrivateAttribute(_LAYER, "_track_variable", "as_keras is not available")
_PLAIN_ARGUMENTS = PrivateAttribute(
    _LAYER,
    "_allow_non_tensor_positional_args",
    "the layer from as_keras takes values that aren't tensors only by keyword",
)

# A host has checked these two with `require_hosting`, and calls them for each tensor.
hosted_value = operator.attrgetter(_VALUE.name)
plain_assign = _ASSIGN.value


def require_hosting(variables: Iterable[keras.Variable]) -> None:
    _ASSIGN.require()
    for variable in variables:
        _VALUE.require(variable)


def override_assignment(cls: Any, method: Callable[[Any, Any], None]) -> None:
    """Make Keras call `method` in place of `plain_assign` for each new value of such a variable."""
    cls._direct_assign = method


def track_variable(layer: keras.Layer, variable: keras.Variable) -> None:
    _TRACK.require(layer)(variable)


def allow_plain_arguments(layer: keras.Layer) -> None:
    if _PLAIN_ARGUMENTS.get(layer) is not None:
        _PLAIN_ARGUMENTS.set(layer, True)
