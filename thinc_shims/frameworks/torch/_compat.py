"""Every use of torch's private names."""

import contextlib
import ctypes
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from thinc_shims.backend.changes import ChangeDetector
from thinc_shims.hosting.host import Host
from thinc_shims.private_api import PrivateAttribute, PrivateName

# Modules

_MODULE = "torch.nn.Module"
_SLOWER = "each step takes longer"
_NO_TABLES = f"{_SLOWER}, and as_torch is not available"

_MODULES = PrivateAttribute(_MODULE, "_modules", _SLOWER)
_PARAMETERS = PrivateAttribute(_MODULE, "_parameters", _NO_TABLES)
_BUFFERS = PrivateAttribute(_MODULE, "_buffers", _NO_TABLES)
_UNSAVED = PrivateAttribute(_MODULE, "_non_persistent_buffers_set", "wrapping takes longer")
_DROPOUT_BASE = PrivateName(
    "torch.nn.modules.dropout",
    "_DropoutNd",
    "`dropout` sets only the rates of torch's public classes and their subclasses",
)

# These are only skipped or carried along where they are present.
SUBLAYER_TABLE = "_modules"
BOOKKEEPING = ("_parameters", "_buffers", "_flat_weight", "_all_weights")
CONTAINERS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_ORIGINAL = "_orig_mod"


def tensor_tables(layers: Sequence[nn.Module]) -> list[tuple[Any, Any]]:
    """Return each layer's own parameters and buffers, by name. A value may be None."""
    try:
        return list(map(operator.attrgetter(_PARAMETERS.name, _BUFFERS.name), layers))
    except AttributeError:
        (_BUFFERS if hasattr(layers[0], _PARAMETERS.name) else _PARAMETERS).warn()
    own = {"recurse": False, "remove_duplicate": False}
    return [(dict(x.named_parameters(**own)), dict(x.named_buffers(**own))) for x in layers]


def is_transient(layer: nn.Module, buffer: str) -> bool:
    """Tell whether a buffer is left out of the layer's state dict."""
    unsaved = _UNSAVED.get(layer)
    return buffer not in layer.state_dict() if unsaved is None else buffer in unsaved


def change_detector(layers: Sequence[nn.Module]) -> ChangeDetector | None:
    """Watch the layers' tables, if that can be done. A script module keeps its own in C++."""
    tables = (_MODULES, _PARAMETERS, _BUFFERS)
    if not all(isinstance(table.get(layer), dict) for layer in layers for table in tables):
        return None
    return ChangeDetector(layers, *[table.name for table in tables])


def dropout_classes() -> Any:
    """Return, for `isinstance`, the classes whose `p` is a dropout rate."""
    plain = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
    return _DROPOUT_BASE.get() or (*plain, nn.AlphaDropout, nn.FeatureAlphaDropout)


def uncompiled(module: nn.Module) -> Any:
    """Return the module that `torch.compile` wrapped, or else the module itself."""
    return getattr(module, _ORIGINAL, module)


def is_compiled(module: nn.Module) -> bool:
    return hasattr(module, _ORIGINAL) or bool(getattr(module, "_compiled_call_impl", None))


def plain_path(path: str) -> str:
    """Drop the step that `torch.compile` adds, so that compiled and plain models share files."""
    return path.replace(f"{_ORIGINAL}.", "")


# Saving and loading

_ALWAYS_HOOKS = "each load takes the memory of two more copies of the weights"
_SAVE_PRE_HOOKS = PrivateAttribute(_MODULE, "_state_dict_pre_hooks", _ALWAYS_HOOKS)
_SAVE_HOOKS = PrivateAttribute(_MODULE, "_state_dict_hooks", _ALWAYS_HOOKS)
_LOAD_PRE_HOOKS = PrivateAttribute(_MODULE, "_load_state_dict_pre_hooks", _ALWAYS_HOOKS)
_LOAD_HOOKS = PrivateAttribute(_MODULE, "_load_state_dict_post_hooks", _ALWAYS_HOOKS)

_NO_QUANTIZED = "quantized modules can't be loaded"
_EMPTY_QUANTIZED = PrivateName("torch", "_empty_affine_quantized", _NO_QUANTIZED)
_EMPTY_PER_CHANNEL = PrivateName("torch", "_empty_per_channel_affine_quantized", _NO_QUANTIZED)

_PARAMETRIZE = "torch.nn.utils.parametrize"
_NO_PARAMETRIZED = "a module with a parametrization can't be unpickled"
_INJECT_CLASS = PrivateName(_PARAMETRIZE, "_inject_new_class", _NO_PARAMETRIZED)
_INJECT_PROPERTY = PrivateName(_PARAMETRIZE, "_inject_property", _NO_PARAMETRIZED)

# These are only used where they are present.
STATE_METHODS = ("_save_to_state_dict", "_load_from_state_dict")
_METADATA = "_metadata"


def has_state_hooks(layers: Sequence[nn.Module]) -> bool:
    """Tell whether a layer may have a hook on its state dict, besides that of a lazy layer."""
    for private in (_SAVE_PRE_HOOKS, _SAVE_HOOKS, _LOAD_PRE_HOOKS, _LOAD_HOOKS):
        for table in map(private.get, layers):
            if table is None or not all(map(_is_lazy_hook, table.values())):
                return True
    return False


def _is_lazy_hook(hook: Any) -> bool:
    return getattr(getattr(hook, "hook", hook), "__module__", None) == nn.modules.lazy.__name__


def metadata_of(state: Any) -> Any:
    """Return what a state dict says of each layer, such as its version, or None."""
    return getattr(state, _METADATA, None)


def set_metadata(state: Any, metadata: dict[str, Any]) -> None:
    setattr(state, _METADATA, metadata)


def hidden_changes(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager:
    """Hide writes from autograd if torch can. If not, it refuses a backprop that was pending."""
    if _KEEP_VERSIONS.value is None:
        return contextlib.nullcontext()
    return preserved_versions([x for x in tensors if not x.is_inference()])


def empty_quantized(
    shape: Sequence[int], dtype: torch.dtype, scale: Any, zero: Any, axis: int | None = None
) -> torch.Tensor:
    """Make a quantized tensor with one scale, or with one for each position along `axis`."""
    if axis is None:
        return _EMPTY_QUANTIZED.require()(shape, scale=scale, zero_point=zero, dtype=dtype)
    make = _EMPTY_PER_CHANNEL.require()
    return make(shape, scales=scale.cpu(), zero_points=zero.cpu(), axis=axis, dtype=dtype)


def make_parametrized(module: nn.Module, names: Sequence[str]) -> None:
    """Give a module the class in which these tensors are computed from its `parametrizations`."""
    _INJECT_CLASS.require()(module)
    for name in names:
        _INJECT_PROPERTY.require()(module, name)


# Steps

_MULTIPLY_ALL = PrivateName("torch", "_foreach_mul_", "a step with a loss scale takes longer")
_RAW_STREAM = PrivateName("torch", "_C._cuda_getCurrentRawStream", _SLOWER)
_LIBRARY = PrivateName("torch", "_C.__file__", _SLOWER)


def multiply_all(tensors: list[torch.Tensor], factor: float) -> None:
    """Multiply the tensors in place."""
    if multiply := _MULTIPLY_ALL.get():
        multiply(tensors, factor)
        return
    for tensor in tensors:
        tensor.mul_(factor)


_ROUNDS = "a sparse gradient that is saved or copied between two backprops may round differently"
_RAW_INDICES = PrivateName("torch", "Tensor._indices", _ROUNDS)
_RAW_VALUES = PrivateName("torch", "Tensor._values", _ROUNDS)


def sparse_terms(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and the values of a sparse tensor, without summing repeated indices."""
    if (indices := _RAW_INDICES.get()) and (values := _RAW_VALUES.get()):
        return indices(tensor), values(tensor)
    summed = tensor.coalesce()
    return summed.indices(), summed.values()


def stream_address(gpu_id: int) -> int:
    """Return the address of the CUDA stream that torch now uses on a GPU."""
    find = _RAW_STREAM.get()
    return find(gpu_id) if find else torch.cuda.current_stream(gpu_id).cuda_stream


def openmp_parallel() -> Any:
    """Return `GOMP_parallel` of the very OpenMP runtime that torch uses, or None."""
    library = _LIBRARY.get()
    return None if library is None else _parallel_in(library)


@functools.cache
def _parallel_in(library: str) -> Any:
    return getattr(ctypes.CDLL(library), "GOMP_parallel", None)


# Hosts and PyLayers

_IN_TRANSFORM = PrivateName(
    "torch",
    "_C._are_functorch_transforms_active",
    "a PyLayer can't be compiled, and a host fails less clearly inside torch.func",
)
_KEEPS_GRAPH = PrivateName(
    "torch",
    "_C._autograd._get_current_graph_task_keep_graph",
    "a host holds the memory of a pass until its outputs are gone",
)
_SAVING_HOOKS = PrivateName(
    "torch",
    "_C._autograd._top_saved_tensors_default_hooks",
    "a checkpoint around a hosted torch model may be recomputed more than once",
)
_VERSION = PrivateAttribute("torch.Tensor", "_version", "a PyLayer can't run on torch's tensors")

# The compiler traces `is_compiling_transform`, and can't trace a name's first look-up.
_ = _IN_TRANSFORM.value


def is_in_transform() -> bool:
    """Tell whether a `torch.func` transform is running. The answer is False if it is unknown."""
    ask = _IN_TRANSFORM.get()
    return ask is not None and ask()


def is_compiling_transform() -> bool:
    """Tell the compiler whether a `torch.func` transform is running, where it must be known."""
    return _IN_TRANSFORM.require()()


def keeps_graph() -> bool:
    """Tell whether the running backward pass may be followed by another."""
    ask = _KEEPS_GRAPH.get()
    return ask is None or ask()


def is_in_checkpoint() -> bool:
    """Tell whether `checkpoint(use_reentrant=False)` takes the tensors that are saved now."""
    ask = _SAVING_HOOKS.get()
    hooks = ask and ask(False)
    return bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def version_of(tensor: torch.Tensor) -> int:
    """Count the changes that have been made to a tensor in place."""
    return _VERSION.require(tensor)


class HostModule(Host, nn.Module):
    """A host whose Thinc model follows when torch saves, loads, moves or casts the weights."""

    def _tables(self) -> tuple[Any, Any]:
        return _PARAMETERS.require(self), _BUFFERS.require(self)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._joined().follow()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._joined().follow()
        super()._load_from_state_dict(*args)
        self._guest.follow()

    def _apply(self, *args: Any, **kwargs: Any) -> "HostModule":
        super()._apply(*args, **kwargs)
        self._guest.follow()
        return self


# Exported programs and signatures

_NO_PROGRAMS = "exported programs can't run"
_NO_OPERATORS = f"{_NO_PROGRAMS}, and torch models have no signatures or exports"
_NO_COPIES = "exported programs can't be copied or pickled"
_PROGRAM = "torch.export.ExportedProgram"

_LEAVES = PrivateName("torch.utils._pytree", "tree_leaves", _NO_OPERATORS)
_SCHEMA = PrivateAttribute("torch._ops.OpOverload", "_schema", _NO_OPERATORS)
_DISPATCH_MODE = PrivateName(
    "torch.utils._python_dispatch",
    "TorchDispatchMode",
    "torch models have no signatures or exports",
)
_FLATTEN = PrivateName("torch.fx._pytree", "tree_flatten_spec", _NO_PROGRAMS)
_INPUT_SPEC = PrivateAttribute("torch.fx.GraphModule", "_in_spec", _NO_PROGRAMS)
_KEEP_VERSIONS = PrivateName(
    "torch.autograd",
    "_unsafe_preserve_version_counter",
    "a program that was exported in training mode can't be trained",
)
_STATE = PrivateAttribute(_PROGRAM, "_state_dict", _NO_COPIES)
_CONSTANTS = PrivateAttribute(_PROGRAM, "_constants", _NO_COPIES)
_CODEGEN = PrivateAttribute("torch.fx.Graph", "_codegen", _NO_COPIES)
_OPERATOR = PrivateName("torch._ops", "OpOverload", _NO_COPIES)
_HIGHER_ORDER = PrivateName("torch._ops", "HigherOrderOperator", _NO_COPIES)


def tree_leaves(obj: Any) -> list[Any]:
    return _LEAVES.require()(obj)


def schema_of(target: Any) -> Any:
    """Return the schema of an ATen operator, or None for any other target of a graph's node."""
    schema = getattr(target, _SCHEMA.name, None)
    if schema is None:
        _SCHEMA.require(torch.ops.aten.relu.default)
    return schema


def is_program_module(module: Any) -> bool:
    """Recognize what `ExportedProgram.module` gives, by name, as the import takes seconds."""
    return any(each.__name__ == "_StatefulGraphModule" for each in type(module).__mro__)


def is_guards_module(obj: Any) -> bool:
    """Recognize the submodule that checks a program's inputs."""
    return type(obj).__name__ == "GuardsFn"


def program_inputs(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Flatten a call's arguments into the order of the graph's placeholders."""
    return _FLATTEN.require()((args, kwargs), _INPUT_SPEC.require(module))


def program_arguments(module: nn.Module, inputs: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
    """Undo `program_inputs`."""
    return _INPUT_SPEC.require(module).unflatten(inputs)


def preserved_versions(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager:
    """Hide from autograd the changes that the block makes to these tensors."""
    return _KEEP_VERSIONS.require()(tuple(tensors))


def program_tensors(program: Any) -> dict[str, Any]:
    """Return, by name, the attributes in which a program holds its state and its constants."""
    return {each.name: each.require(program) for each in (_STATE, _CONSTANTS)}


def codegen_of(graph: torch.fx.Graph) -> Any:
    return _CODEGEN.require(graph)


def operator_name(obj: Any) -> str | None:
    """Return an operator's path in `torch.ops`, or None for any other object."""
    if isinstance(obj, _OPERATOR.require()):
        return str(obj)
    return f"higher_order.{obj.name()}" if isinstance(obj, _HIGHER_ORDER.require()) else None


_ModeBase: Any = _DISPATCH_MODE.value or object


class PassiveMode(_ModeBase):
    """A mode that sees each operation, and lets `torch.cond` and `torch.compile` work as usual."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        _DISPATCH_MODE.require()
        super().__init__()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise the compiler would give up for good on each function it met here.


# Exports

_NO_PACKING = "a model that packs its sequences can't be exported"

_KERNELS = PrivateName("torch.nn.utils.rnn", "_VF", _NO_PACKING)
_PACK = PrivateAttribute("torch._VF", "_pack_padded_sequence", _NO_PACKING)
_UNPACK = PrivateAttribute("torch._VF", "_pad_packed_sequence", _NO_PACKING)
_SYMBOL = PrivateAttribute("torch.SymInt", "node", "only TorchScript can be exported from torch")


def packing_kernels() -> list[Callable[..., Any]]:
    """Return the functions under `pack_padded_sequence` and `pad_packed_sequence`."""
    return [each.require(_KERNELS.require()) for each in (_PACK, _UNPACK)]


@contextlib.contextmanager
def replaced_packing_kernels(replacements: Sequence[Callable[..., Any]]) -> Iterator[None]:
    """Replace the `packing_kernels`, for the whole process."""
    kernels = _KERNELS.require()
    with contextlib.ExitStack() as stack:
        for attribute, replacement in zip((_PACK, _UNPACK), replacements, strict=True):
            stack.callback(attribute.set, kernels, attribute.require(kernels))
            attribute.set(kernels, replacement)
        yield


def expression_of(size: torch.SymInt) -> Any:
    """Return a size as a SymPy expression in the sizes of the inputs."""
    try:
        return _SYMBOL.require(size).expr
    except AttributeError as error:
        raise _SYMBOL.error() from error


def bounds_of(size: torch.SymInt) -> tuple[Any, Any]:
    """Return the least and the greatest value for which a traced program holds."""
    symbol = _SYMBOL.require(size)
    try:
        limits = symbol.shape_env.bound_sympy(symbol.expr)
    except AttributeError as error:
        raise _SYMBOL.error() from error
    return limits.lower, limits.upper


def guards_of(size: torch.SymInt) -> tuple[Any, list[Any]]:
    """Return a size's SymPy symbol, and the conditions on it that a trace took to be true.

    Other sizes in them have the values that they were traced with.
    """
    symbol = _SYMBOL.require(size)
    try:
        own, env = symbol.expr, symbol.shape_env
        traced = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
        others = {key: value for key, value in traced.items() if key != own}
        guards = {env.replace(guard.expr).xreplace(others) for guard in env.guards}
    except AttributeError as error:
        raise _SYMBOL.error() from error
    return own, [guard for guard in guards if guard.free_symbols == {own}]


def nearest_exact_operators() -> list[Any]:
    """List the operators behind `interpolate(mode="nearest-exact")` that this torch has."""
    found = (getattr(torch.ops.aten, f"_upsample_nearest_exact{n}d", None) for n in (1, 2, 3))
    return [each.vec for each in found if each is not None]


def negated_view_operators() -> list[Any]:
    """List the operator behind the imaginary part of a conjugate, if this torch has it."""
    found = getattr(torch.ops.aten, "_neg_view", None)
    return [] if found is None else [found.default]
