"""What wrapped models do inside a pass, which their results don't show."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
from thinc.model import Model

from ... import structures
from ...arrays import Array, is_float
from ...shims.backend import Backend, Gradients
from ...shims.tensors import full
from .attributes import attributes
from .sandbox import shims
from .streams import support


@dataclasses.dataclass
class Seen:
    """What one wrapped model did."""

    adds_loss: bool = False
    written: set[int] = dataclasses.field(default_factory=set)
    """The ids of the handles of variables that it wrote to, even if their values stayed."""

    written_inputs: list[tuple[int, Array]] = dataclasses.field(default_factory=list)
    """The position of each input that it wrote to, and its value before."""

    constants: dict[str, Array] = dataclasses.field(default_factory=dict)
    written_constants: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Watch:
    seen: dict[str, Seen] = dataclasses.field(default_factory=dict)
    """By the beginning of the model's paths."""

    is_cut: bool = False
    """Whether a model gave no gradient to an input of floats. The wrapper passes on zeros."""


@contextlib.contextmanager
def watching(model: Model) -> Iterator[Watch]:
    watch, done = Watch(), set()
    with contextlib.ExitStack() as stack:
        for where, shim in shims(model):
            backend = shim.backend
            if id(backend) in done:
                continue
            done.add(id(backend))
            seen = watch.seen[where] = Seen()
            stack.enter_context(intercepted(backend, "forward", _tracing(backend, watch)))
            if hasattr(backend, "call"):
                stack.enter_context(intercepted(backend, "call", _noting_loss(seen)))
            if backend.name != "torch":  # There, those that are used can be told.
                seen.constants = {x: _array(backend, y) for x, y in attributes(backend).items()}
            for framework in {"torch", "paddle"} & {backend.name, *backend.packages()}:
                stack.enter_context(support(framework).watching(backend, seen))
        yield watch


@contextlib.contextmanager
def intercepted(backend: Backend, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Call `around(method, *args)` in place of a method of this one backend."""
    method, was_own = getattr(backend, name), name in vars(backend)
    setattr(backend, name, lambda *args: around(method, *args))
    try:
        yield
    finally:
        setattr(backend, name, method) if was_own else delattr(backend, name)


def _noting_loss(seen: Seen) -> Callable[..., Any]:
    def call(method: Callable[..., Any], *args: Any) -> Any:
        outputs, loss = method(*args)
        seen.adds_loss = seen.adds_loss or loss is not None
        return outputs, loss

    return call


def _tracing(backend: Backend, watch: Watch) -> Callable[..., Any]:
    """Mark each gradient that flows with NaN, which zero weights further on don't erase."""

    def forward(method: Callable[..., Any], inputs: Any) -> Any:
        outputs, pullback = method(inputs)
        tensors = structures.leaves(inputs, backend.is_tensor)

        def marking(roots: Sequence[Any], gradients: Sequence[Any]) -> Gradients:
            if watch.is_cut:
                gradients = [x if _flows(backend, x) else None for x in gradients]
            d_inputs, d_weights = pullback(roots, gradients)
            marked = []
            for tensor, gradient in zip(tensors, d_inputs, strict=True):
                dtype = backend.to_array(tensor).dtype
                watch.is_cut = watch.is_cut or (gradient is None and is_float(dtype))
                is_marked = gradient is not None and is_float(dtype)
                nan: Any = numpy.nan
                marked.append(full(backend, tensor.shape, nan, dtype) if is_marked else gradient)
            return marked, d_weights

        return outputs, marking

    return forward


def _flows(backend: Backend, gradient: Any) -> bool:
    return gradient is not None and bool(backend.to_array(gradient).any())


def _array(backend: Backend, value: Any) -> Array:
    return backend.to_array(value) if backend.is_tensor(value) else value
