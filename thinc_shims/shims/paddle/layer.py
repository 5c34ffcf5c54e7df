"""`paddle.nn.Layer`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import paddle
from paddle import nn
from thinc.types import ArgsKwargs

from ... import structures
from ...arrays import FLOAT32, Array, is_float
from ...errors import ShimError
from .. import eager
from ..backend import MASKED, Backend, Gradients, Pullback
from ..modes import EVALUATING
from ..packing import Packed
from . import tensors
from .autograd import backward
from .calling import Turn, in_mode, widened
from .copying import PaddleRules
from .dropout import rates
from .guards import guarded
from .masks import call_with_mask
from .static import Programs, has_loaded_program, static_functions
from .variables import Member, members_of, replace


class PaddleBackend(Backend):
    name = "paddle"
    in_place = True
    passes_masks = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._programs = Programs()

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, nn.Layer)

    def _layers(self) -> list[nn.Layer]:
        return self.module.sublayers(include_self=True)

    # Tensors and variables

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, paddle.Tensor)

    def to_tensor(self, array: Array) -> paddle.Tensor:
        return tensors.to_tensor(array)

    def to_array(self, tensor: paddle.Tensor) -> Array:
        return tensors.to_array(tensor)

    def watch(self, tensor: paddle.Tensor) -> paddle.Tensor:
        tensor.stop_gradient = not (tensor.is_floating_point() or tensor.is_complex())
        return tensor

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        if not is_float(dtype):
            return super().input_dtype(dtype)
        for _, layer in self.module.named_sublayers(include_self=True):
            for tensor in layer._parameters.values():
                if tensor is not None and tensor.is_floating_point():
                    return numpy.dtype("float64") if tensor.dtype == paddle.float64 else FLOAT32
        return FLOAT32

    def variables(self) -> list[Member]:
        with Turn.lock:  # A pass in another thread may have thawed or widened some.
            return list(members_of(self.module))

    def read(self, handle: paddle.Tensor) -> Array:
        with Turn.lock:
            return tensors.to_array(handle)

    def write(self, handle: paddle.Tensor, array: Array) -> None:
        with Turn.lock:
            tensors.assign(handle, array)

    def tie(self, path: str, handle: paddle.Tensor) -> bool:
        replace(self.module, path, handle)
        return True

    def freeze(self, handle: paddle.Tensor) -> None:
        handle.stop_gradient = True

    def is_lazy(self) -> bool:
        return any(
            type(layer)._build_once is not nn.Layer._build_once and not layer._built
            for layer in self._layers()
        )

    # Running

    def predict(self, inputs: ArgsKwargs) -> Any:
        with paddle.no_grad():
            return self._call(inputs, False)

    def forward(self, inputs: ArgsKwargs) -> tuple[Any, Pullback]:
        watched = structures.leaves(inputs, self.is_tensor)
        for tensor in watched:
            if not tensor.is_leaf:
                tensor.retain_grads()
        with paddle.enable_grad():
            outputs = self._call(inputs, not EVALUATING.get())
        members = self.variables()
        # The frozen ones too, so that no gradient is left on them.
        weights = {id(x): x for _, x, kind in members if kind in ("trainable", "frozen")}.values()
        trainable = {id(x) for _, x, kind in members if kind == "trainable"}
        is_used = False

        def pullback(roots: Sequence[Any], gradients: Sequence[Any]) -> Gradients:
            nonlocal is_used
            layers = self._layers() if is_used else []
            if static_functions(layers) or has_loaded_program(layers):
                raise ShimError(
                    "A static program frees its graph in the first backprop, even with "
                    "retain_graph=True. Sum the gradients and call it once, or use an eager layer."
                )
            is_used = True
            with Turn.lock, widened(members):
                found = backward(roots, gradients, [*watched, *weights], self.retain_graph)
            d_weights = zip(weights, found[len(watched) :], strict=True)
            return found[: len(watched)], [
                (x, dx) for x, dx in d_weights if dx is not None and id(x) in trainable
            ]

        return outputs, pullback

    def _call(self, inputs: ArgsKwargs, training: bool) -> Any:
        if not paddle.in_dynamic_mode():
            raise ShimError("Paddle is in static graph mode. Call paddle.disable_static() first.")
        inputs = eager.private(self, inputs)
        with self._ready(training):
            if MASKED in inputs.kwargs:
                return call_with_mask(self.module, *inputs.args)
            return self.module(*inputs.args, **inputs.kwargs)

    @contextlib.contextmanager
    def _ready(self, training: bool) -> Iterator[None]:
        with Turn.lock:
            layers, members = self._layers(), self.variables()
            functions = static_functions(layers)
            if functions or has_loaded_program(layers):
                Programs.check_fork()
            with in_mode(layers, training), widened(members), guarded(layers, bool(functions)):
                programs = functions and self._programs.current(functions, layers, members)
                with programs or contextlib.nullcontext():
                    yield

    def backward_arguments(self, request: ArgsKwargs) -> tuple[list[Any], list[Any]]:
        return eager.backward_arguments(self, request)

    # Training

    def set_dropout(self, rate: float) -> None:
        for layer, name in rates(self._layers()):
            vars(layer)[name] = rate

    @classmethod
    def seed(cls, seed: int) -> None:
        paddle.seed(seed)

    def survive_fork(self) -> bool:
        # The child has none of OpenMP's threads, and would wait for them.
        paddle.base.core.set_num_threads(1)
        return True

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "module": Packed(self.module, PaddleRules()), "_programs": Programs()}
