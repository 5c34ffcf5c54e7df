"""Hooks that show what wrapped models do inside a pass, which their results don't."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
from thinc.model import Model

from thinc_shims import pytree
from thinc_shims.arrays import Array, is_float
from thinc_shims.backend.builtin import Internals
from thinc_shims.backend.contract import Backend, Gradients
from thinc_shims.backend.lookup import internals_of
from thinc_shims.backend.masks import POSITIONAL
from thinc_shims.backend.tensors import full
from thinc_shims.framework import frameworks_of_class
from thinc_shims.tree import wrapped_models


@dataclasses.dataclass
class ModelTrace:
    """The record of what one wrapped model did."""

    adds_loss: bool = False
    written: set[int] = dataclasses.field(default_factory=set)
    """The ids of the handles of variables that it wrote to, even if their values stayed."""

    written_inputs: list[tuple[int, Array]] = dataclasses.field(default_factory=list)
    """The position of each input that it wrote to, and its value before."""

    constants: dict[str, Array] = dataclasses.field(default_factory=dict)
    written_constants: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Trace:
    models: dict[str, ModelTrace] = dataclasses.field(default_factory=dict)
    """The trace of each wrapped model, by the beginning of its paths."""

    is_cut: bool = False
    """Whether a model gave no gradient to an input of floats. The wrapper passes on zeros."""


class Tracer:
    """The hooks that show what one framework's models do in a pass. The defaults suit any."""

    sublayer_tables: Mapping[str, str] = {}
    """The attributes in which a layer keeps its sublayers, each with the step that a path has."""

    bookkeeping: tuple[str, ...] = ()
    """The prefixes of the names of a layer's attributes that are the framework's own."""

    def prepare(self, backend: Any, stack: contextlib.ExitStack) -> None:
        """Make a model safe for trial runs, until `stack` closes."""
        stack.enter_context(internals_of(backend).on_trial())

    def hooks(self, backend: Any, trace: ModelTrace) -> contextlib.AbstractContextManager[Any]:
        """Record in `trace` what the model does inside the block."""
        return contextlib.nullcontext()

    def constants(self, backend: Backend) -> dict[str, Array]:
        """Return the model's constants by path, unless `hooks` finds those that it uses."""
        found = attributes(backend)
        return {
            path: backend.to_array(x) if backend.is_tensor(x) else x for path, x in found.items()
        }

    def argument_names(self, backend: Backend) -> list[str]:
        """List the names of the model's positional inputs, if it has names for them."""
        return []

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        """Yield what a layer holds, each with the text that it adds to a path."""
        fields, own = vars(layer), (*self.sublayer_tables, *self.bookkeeping)
        yield from ((f"{key}.", x) for key, x in list(fields.items()) if not key.startswith(own))
        for key, step in self.sublayer_tables.items():
            if key in fields:
                yield step, self.sublayers(fields[key])

    def sublayers(self, table: Any) -> Any:
        """Return those of a table's layers that paths count."""
        return table


def tracer_of(backend: Backend) -> Tracer:
    return internals_of(backend).framework.tracer or Tracer()


def positional_names(function: Any) -> list[str]:
    """List the names of a function's positional parameters, in lower case."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # A program, or a function with its weights.
        return []
    return [name.lower() for name, each in parameters.items() if each.kind in POSITIONAL]


@contextlib.contextmanager
def tracing(model: Model) -> Iterator[Trace]:
    """Record what each wrapped model of a tree does inside the block."""
    trace, done = Trace(), set()
    with contextlib.ExitStack() as stack:
        for where, _, shim in wrapped_models(model):
            backend, internals = shim.backend, shim.weights.internals
            if id(backend) in done:
                continue
            done.add(id(backend))
            tracer = tracer_of(backend)
            trace.models[where] = ModelTrace(constants=tracer.constants(backend))
            stack.enter_context(intercepted(internals, "vjp", _marking(backend, trace)))
            stack.enter_context(tracer.hooks(backend, trace.models[where]))
        yield trace


def noting_loss(backend: Any, trace: ModelTrace) -> contextlib.AbstractContextManager[None]:
    """Record whether the model adds a loss, for a backend whose `call` returns that loss."""

    def call(method: Callable[..., Any], *args: Any) -> Any:
        outputs, loss = method(*args)
        trace.adds_loss = trace.adds_loss or loss is not None
        return outputs, loss

    return intercepted(backend, "call", call)


@contextlib.contextmanager
def intercepted(backend: Internals, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Call `around(method, *args)` in place of a method of this one backend."""
    method, was_own = getattr(backend, name), name in vars(backend)
    setattr(backend, name, lambda *args: around(method, *args))
    try:
        yield
    finally:
        setattr(backend, name, method) if was_own else delattr(backend, name)


def _marking(backend: Backend, trace: Trace) -> Callable[..., Any]:
    """Mark each gradient that flows with NaN, which zero weights further on don't erase."""

    def forward(method: Callable[..., Any], inputs: Any, training: bool) -> Any:
        outputs, pullback = method(inputs, training)
        tensors = pytree.leaves(inputs, backend.is_tensor)

        def marking(roots: Sequence[Any], gradients: Sequence[Any], *options: Any) -> Gradients:
            if trace.is_cut:
                gradients = [x if _flows(backend, x) else None for x in gradients]
            d_inputs, d_weights = pullback(roots, gradients, *options)
            marked = []
            for tensor, gradient in zip(tensors, d_inputs, strict=True):
                dtype = backend.to_array(tensor).dtype
                trace.is_cut = trace.is_cut or (gradient is None and is_float(dtype))
                is_marked = gradient is not None and is_float(dtype)
                nan: Any = numpy.nan
                marked.append(full(backend, tensor.shape, nan, dtype) if is_marked else gradient)
            return marked, d_weights

        return outputs, marking

    return forward


def _flows(backend: Backend, gradient: Any) -> bool:
    return gradient is not None and bool(backend.to_array(gradient).any())


def attributes(backend: Backend, root: Any = None) -> dict[str, Any]:
    """Find, by path, the arrays that a model keeps as plain attributes and not as variables."""
    found: dict[str, Any] = {}
    visited = {id(handle): handle for _, handle, _ in backend.variables()}

    def visit(path: str, obj: Any) -> None:
        if id(obj) in visited:
            return
        visited[id(obj)] = obj
        if backend.is_tensor(obj) or isinstance(obj, numpy.ndarray):
            if _is_numeric(obj):
                found[path.removesuffix(".")] = obj
        elif isinstance(obj, Mapping | list | tuple):
            for key, item in obj.items() if isinstance(obj, Mapping) else enumerate(obj):
                visit(f"{path}{key}.", item)
        elif _is_layer(obj):
            tracers = (each.tracer for each in frameworks_of_class(type(obj)))
            for step, item in next(filter(None, tracers), Tracer()).children(obj):
                visit(path + step, item)

    visit("", backend.module if root is None else root)
    return found


def _is_layer(obj: Any) -> bool:
    """Recognize a layer by the name of its base class, so that no framework has to be imported."""
    return any(cls.__name__ in ("Module", "Layer") for cls in type(obj).__mro__)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, numpy.ndarray):
        return value.dtype.kind in "biuc" or is_float(value.dtype)
    return not any(word in str(value.dtype) for word in ("string", "resource", "variant"))
