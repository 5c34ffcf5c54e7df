"""The export of torch modules, and of Keras models on torch, through `torch.onnx`."""

import contextlib
import io
import traceback
from collections.abc import Iterator
from typing import Any

import onnx
import sympy
import torch

from thinc_shims.backend.tensors import input_tensors
from thinc_shims.errors import ShimError
from thinc_shims.exporting.exporter import Exporter
from thinc_shims.exporting.plan import causes, reason
from thinc_shims.exporting.steps import OPSET, Fragment, ModelCall
from thinc_shims.framework import passes_through
from thinc_shims.signatures.adjustments import adjustments_undone

from . import _compat
from .backend import TorchBackend
from .export_operators import TRANSLATIONS, rewrite_resizing
from .export_rnn import as_operators
from .export_sizes import ShortSizes
from .exported import ExportedBackend

_FULL_EXPORTER = "2.13"  # The version of torch compares with this as a version.

# Each size below this is held against the conditions that a trace assumed.
_SEARCHED = 130

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


class _Flat(torch.nn.Module):
    """A wrapped model's call, as a module from flat tensors to flat tensors."""

    def __init__(self, call: ModelCall) -> None:
        super().__init__()
        backend: Any = call.shim.backend
        if isinstance(backend, ExportedBackend):
            self.inner = backend.unlifted().module
        elif (plain := _compat.uncompiled(backend.module)) is not backend.module:
            self.inner, backend = plain, TorchBackend(plain, device=backend.device)
        else:
            self.inner = backend.module
        self.run = lambda tensors: call.run(lambda *given: backend.call(*given)[0], tensors)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with ShortSizes(tensors):
            return tuple(self.run(tensors))

    def train(self, mode: bool = True) -> "_Flat":
        """Set only this module's mode, or exporters would overwrite those that the user set."""
        self.training = mode
        return self


def to_onnx(call: ModelCall) -> Fragment:
    """Trace one call of a wrapped model to an ONNX graph."""
    backend: Any = call.shim.backend
    if getattr(backend, "mixed_precision", False):
        raise ShimError("It runs in mixed precision. Wrap the module without it for the export.")
    flat = _Flat(call).eval()
    example = input_tensors(backend, tuple(call.example()))
    is_script = any(isinstance(x, torch.jit.ScriptModule) for x in flat.modules())
    # Older versions of torch leave symbolic sizes in the attributes that the trace has set.
    with adjustments_undone(backend, flat.modules()), _naming_an_old_version():
        model, edges = (_of_script if is_script else _of_module)(call, flat, example)
    slots = {id(backend.tensor_of(slot.handle)): slot for slot in call.shim.weights.slots}
    named = (
        *flat.named_parameters(remove_duplicate=False),
        *flat.named_buffers(remove_duplicate=False),
    )
    stored = {tensor.name for tensor in model.graph.initializer}
    weights = {
        name: call.weight(slots[id(tensor)])
        for name, tensor in named
        if name in stored and id(tensor) in slots
    }
    return Fragment(model, weights, edges)


def _of_module(
    call: ModelCall, flat: _Flat, example: tuple[torch.Tensor, ...]
) -> tuple[onnx.ModelProto, Any]:
    shapes = tuple(
        {
            axis: torch.export.Dim.DYNAMIC
            for axis, size in enumerate(x.shape)
            if isinstance(size, str)
        }
        for x in call.inputs
    )
    with as_operators(flat) as packing, _naming_the_layer(flat.inner):
        program = torch.export.export(flat, example, dynamic_shapes=(shapes,), strict=False)
    call.pads_further = packing.has_unpacked
    _zero_hidden_rows(program.graph_module)
    _settle_strides(program.graph_module)
    _promote_subtractions(program.graph_module)
    # With these, torch would trace a check of each assumption about sizes, which can take minutes.
    program.example_inputs = None
    # Optimizing would fold weights into one another, and they could no longer be trained.
    result = torch.onnx.export(
        program,
        opset_version=OPSET,
        optimize=False,
        verbose=False,
        custom_translation_table=TRANSLATIONS,
    )
    return result.model_proto, tuple(sorted(set(_edges(call, program))))


@contextlib.contextmanager
def _naming_an_old_version() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if torch.__version__ >= _FULL_EXPORTER or any(map(passes_through, causes(error))):
            raise
        raise ShimError(
            f"{reason(error)}\nThis is torch {torch.__version__}. Some operators, such as resizing "
            f"and division at dynamic sizes, need the exporter of {_FULL_EXPORTER}."
        ) from error


@contextlib.contextmanager
def _naming_the_layer(module: torch.nn.Module) -> Iterator[None]:
    """Add to an error of the block the innermost layer whose code it passed through."""
    try:
        yield
    except Exception as error:
        if any(map(passes_through, causes(error))):
            raise
        paths = {id(layer): path for path, layer in module.named_modules()}
        frames = [frame for x in causes(error) for frame, _ in traceback.walk_tb(x.__traceback__)]
        layers = [x for x in (frame.f_locals.get("self") for frame in frames) if paths.get(id(x))]
        if not layers:
            raise
        place = f"{paths[id(layers[-1])]!r} ({type(layers[-1]).__name__})"
        raise ShimError(f"In its layer {place}: {reason(error)}") from error


def _zero_hidden_rows(module: torch.fx.GraphModule) -> None:
    """Give zeros to a query that its mask lets attend to nothing, as torch's own attention does."""
    graph, aten = module.graph, torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        if mask is not None and mask.meta["val"].dtype == torch.bool:
            with graph.inserting_before(node.next):
                attends = graph.call_function(aten.any.dim, (mask, -1, True))
                hidden = graph.call_function(aten.logical_not.default, (attends,))
                zeroed = graph.call_function(aten.masked_fill.Scalar)
            node.replace_all_uses_with(zeroed, propagate_meta=True)
            zeroed.args = (node, hidden, 0.0)


def _settle_strides(module: torch.fx.GraphModule) -> None:
    """Make attention's output contiguous, and let each view copy if it must.

    That output has other strides at each stage of the export. So a `contiguous()` that did nothing
    in the trace, and was left out, would be missing later.
    """
    graph, aten = module.graph, torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        with graph.inserting_after(node):
            copied = graph.call_function(aten.clone.default)
        node.replace_all_uses_with(copied, propagate_meta=True)
        copied.args, copied.kwargs = (node,), {"memory_format": torch.contiguous_format}
    for node in graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default


def _promote_subtractions(module: torch.fx.GraphModule) -> None:
    """Convert `x` in `1.0 - x` to the result's type, where torch.onnx would fail to."""
    graph, aten = module.graph, torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.rsub.Scalar):
        x, result = node.args[0], node.meta["val"]
        if x.meta["val"].dtype != result.dtype:
            with graph.inserting_before(node):
                converted = graph.call_function(aten.to.dtype, (x, result.dtype))
            converted.meta.update(node.meta)
            node.update_arg(0, converted)
    module.recompile()


def _edges(call: ModelCall, program: Any) -> Iterator[tuple[str, int]]:
    """Yield sizes just outside each dynamic axis's range, and others that the trace ruled out.

    A branch on a size is traced one way, and ONNX would go that way at any size.
    """
    nodes = program.graph.find_nodes(op="placeholder")[-len(call.inputs) :]
    for tensor, node in zip(call.inputs, nodes, strict=True):
        for name, size in zip(tensor.shape, node.meta["val"].shape, strict=True):
            if isinstance(name, str) and isinstance(size, torch.SymInt):
                lower, upper = _compat.bounds_of(size)
                # Both ways agree at the bound of a slice, so go further beyond it too.
                if lower > 2:
                    yield from ((name, n) for n in (int(lower) - 1, int(lower) // 2))
                if upper < 2**31:
                    yield from ((name, n) for n in (int(upper) + 1, int(upper) * 9 // 8 + 2))
                symbol, guards = _compat.guards_of(size)
                yield from ((name, n) for guard in guards for n in _breaking(guard, symbol))


def _breaking(guard: Any, symbol: Any) -> Iterator[int]:
    """Yield a small and a large size for which a condition is false, if there are any."""
    named = {abs(int(n)) + step for n in guard.atoms(sympy.Integer) for step in (-1, 0, 1)}
    sizes = sorted({*range(2, _SEARCHED), *(n for n in named if n > 1)})

    def breaks(size: int) -> bool:
        try:
            return guard.xreplace({symbol: sympy.Integer(size)}) is sympy.false
        except (ArithmeticError, AssertionError):  # An earlier condition rules this size out.
            return False

    if (least := next(filter(breaks, sizes), None)) is not None:
        yield least
        # The live model may refuse the least, as too short for its windows.
        yield next(filter(breaks, (n for n in sizes if n > _SEARCHED // 2)), least)


def _of_script(
    call: ModelCall, flat: _Flat, example: tuple[torch.Tensor, ...]
) -> tuple[onnx.ModelProto, Any]:
    """Export through torch's legacy exporter, the only one that takes TorchScript."""
    stream = io.BytesIO()
    axes = {
        f"input{index}": {axis: size for axis, size in enumerate(x.shape) if isinstance(size, str)}
        for index, x in enumerate(call.inputs)
    }
    torch.onnx.export(
        torch.jit.trace(flat, example, check_trace=False),
        example,
        stream,
        dynamo=False,
        opset_version=OPSET,
        input_names=list(axes),
        dynamic_axes=axes,
        do_constant_folding=False,
        keep_initializers_as_inputs=True,  # Otherwise weights that happen to be equal get tied.
    )
    model = onnx.load_from_string(stream.getvalue())
    del model.graph.input[len(example) :]
    rewrite_resizing(model)
    return model, ()


EXPORTER = Exporter(to_onnx, loggers=("torch.onnx", "torch.export"))
