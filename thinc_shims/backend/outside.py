"""Backends from outside the package: their adapter, and their default descriptor."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy
from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.arrays import on
from thinc_shims.errors import ShimError
from thinc_shims.framework import Framework

from .builtin import Internals, VjpFunction
from .contract import Backend, Gradients, Pullback
from .effects import is_state, undone
from .runtime import GlobalRng, Runtime
from .tensors import copied_tensors


class Adapter(Internals):
    """The private half of the contract for an outside backend, using only the public half."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def framework(self) -> Framework:
        return default_framework(type(self._backend))

    def has_option(self, name: str) -> bool:
        return isinstance(getattr(self._backend, name, ...), bool | None)

    def backward_request(
        self, request: ArgsKwargs, retain_graph: bool
    ) -> tuple[list[Any], list[Any], bool]:
        self._backend.retain_graph = retain_graph
        return *self._backend.backward_arguments(request), self._backend.retain_graph

    def vjp(self, inputs: ArgsKwargs, training: bool) -> tuple[Any, VjpFunction]:
        backend = self._backend
        outputs, pullback = backend.forward(inputs) if training else self._evaluate(inputs)

        def backward(
            roots: Sequence[Any], gradients: Sequence[Any], _loss_scale: float, retain_graph: bool
        ) -> Gradients:
            backend.retain_graph = retain_graph
            return pullback(roots, gradients)

        return outputs, backward

    def _evaluate(self, inputs: ArgsKwargs) -> tuple[Any, Pullback]:
        """Run in inference mode, with a pullback.

        A `forward` that takes no mode is used only if it computes what `predict` does.
        """
        backend = self._backend
        forward: Any = backend.forward
        if "training" in inspect.signature(forward).parameters:
            return forward(inputs, training=False)
        expected = backend.predict(copied_tensors(backend, inputs))
        with undone(backend, is_state):
            outputs, pullback = forward(inputs)
        return (outputs, pullback) if self._agree(outputs, expected) else (expected, self._refuse)

    def _agree(self, first: Any, second: Any) -> bool:
        backend = self._backend
        ours, theirs = (
            [on(numpy, backend.to_array(x)) for x in pytree.leaves(outputs, backend.is_tensor)]
            for outputs in (first, second)
        )
        return [x.shape for x in ours] == [x.shape for x in theirs] and all(
            numpy.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
            for a, b in zip(ours, theirs, strict=True)
        )

    def _refuse(self, _roots: Sequence[Any], _gradients: Sequence[Any]) -> Gradients:
        raise ShimError(
            f"The host needs gradients in inference mode, but the {self._backend.name} backend's "
            "forward computes other outputs than its predict. Run the host in training mode, or "
            "give that forward a parameter `training`."
        )


class _OutsideRuntime(Runtime):
    def __init__(self, backend: type[Backend]) -> None:
        self.name, self._backend = backend.name, backend

    def backends(self) -> Sequence[type[Backend]]:
        return (self._backend,)

    def survive_fork(self, backend: Backend) -> bool:
        return backend.survive_fork()


class _OutsideRng(GlobalRng):
    def __init__(self, backend: type[Backend]) -> None:
        self._backend = backend

    def seed(self, seed: int) -> None:
        self._backend.seed(seed)


@functools.cache
def default_framework(backend: type[Backend]) -> Framework:
    """Make the descriptor of an outside backend, which forwards to `seed` and `survive_fork`."""
    parts = {"runtime": _OutsideRuntime(backend), "rng": _OutsideRng(backend)}

    class OutsideFramework(Framework):
        def _part(self, file: str, name: str) -> Any:
            return parts.get(file)

    return OutsideFramework(backend.name)
