"""`paddle.nn.Layer`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy
import paddle
from paddle import nn
from thinc.types import ArgsKwargs

from ... import devices, structures
from ...arrays import Array, Span, is_float
from ...errors import ShimError
from .. import eager
from ..backend import MASKED, Backend, Gradients, Pullback
from ..modes import EVALUATING
from ..packing import Packed
from . import tensors
from .autograd import backward
from .calling import Turn, in_mode, widened
from .contents import Contents
from .copying import PaddleRules
from .guards import guarded
from .masks import call_with_mask
from .static import Programs
from .variables import Member, replace

_AS_IT_IS = contextlib.nullcontext()


class PaddleBackend(Backend):
    name = "paddle"
    in_place = True
    passes_masks = True
    _copies = True

    _contents: Contents | None = None
    _home: devices.Device = None  # For a layer that has no tensors.

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._programs = Programs()

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, nn.Layer)

    @property
    def contents(self) -> Contents:
        with Turn.lock:  # A pass in another thread may have thawed or widened some tensors.
            if self._contents is None or not self._contents.is_current():
                self._contents = Contents(self.module)
            return self._contents

    # Tensors and variables

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, paddle.Tensor)

    def to_tensor(self, array: Array) -> paddle.Tensor:
        return tensors.to_tensor(devices.moved(array, self.gpu_id))

    def to_array(self, tensor: paddle.Tensor) -> Array:
        return tensors.to_array(tensor)

    def watch(self, tensor: paddle.Tensor) -> paddle.Tensor:
        tensor.stop_gradient = not tensors.is_differentiable(tensor)
        return tensor

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        first = self.contents.first_float if is_float(dtype) else None
        if first is not None and first.dtype == paddle.float64:
            return numpy.dtype("float64")
        return super().input_dtype(dtype)

    def variables(self) -> tuple[Member, ...]:
        return self.contents.members

    def _span(self, handle: paddle.Tensor) -> Span | None:
        with Turn.lock:
            return tensors.span(handle)

    def read(self, handle: paddle.Tensor) -> Array:
        with Turn.lock:
            return tensors.value_of(handle)

    def write(self, handle: paddle.Tensor, array: Array) -> None:
        with Turn.lock:
            tensors.assign(handle, array)

    def tie(self, path: str, handle: paddle.Tensor) -> bool:
        replace(self.module, path, handle)
        return True

    def freeze(self, handle: paddle.Tensor) -> None:
        handle.stop_gradient = True

    def is_lazy(self) -> bool:
        # Each pass and each load lists the variables, and so finds a lazy layer that was added.
        return (self._contents is None or self._contents.is_lazy) and self.contents.is_lazy

    # Running

    def predict(self, inputs: ArgsKwargs) -> Any:
        with paddle.no_grad():
            return self._call(inputs, False)

    def forward(self, inputs: ArgsKwargs) -> tuple[Any, Pullback]:
        watched = structures.leaves(inputs, self.is_tensor)
        for tensor in watched:
            if not tensor.is_leaf:
                tensor.retain_grads()
        with _AS_IT_IS if paddle.is_grad_enabled() else paddle.enable_grad():
            outputs = self._call(inputs, not EVALUATING.get())
        contents, is_used = self.contents, False

        def pullback(roots: Sequence[Any], gradients: Sequence[Any]) -> Gradients:
            nonlocal is_used
            if is_used and contents.is_static:
                raise ShimError(
                    "A static program frees its graph in the first backprop, even with "
                    "retain_graph=True. Sum the gradients and call it once, or use an eager layer."
                )
            is_used = True
            with Turn.lock, widened(contents.members):
                d_inputs, d_weights = backward(
                    roots, gradients, watched, contents.weights, self.retain_graph
                )
            found = zip(contents.weights, d_weights, contents.trains, strict=True)
            return d_inputs, [(x, dx) for x, dx, trains in found if dx is not None and trains]

        return outputs, pullback

    def _call(self, inputs: ArgsKwargs, training: bool) -> Any:
        if not paddle.in_dynamic_mode():
            raise ShimError("Paddle is in static graph mode. Call paddle.disable_static() first.")
        inputs = eager.private(self, inputs)
        with Turn.lock, contextlib.ExitStack() as stack:
            self._prepare(stack, training)
            if MASKED in inputs.kwargs:
                return call_with_mask(self.module, *inputs.args)
            return self.module(*inputs.args, **inputs.kwargs)

    def _prepare(self, stack: contextlib.ExitStack, training: bool) -> None:
        # The shim has just listed the variables for a training pass.
        contents = (self._contents if training else None) or self.contents
        layers, members, functions = contents.layers, contents.members, contents.functions
        if contents.is_static:
            Programs.check_fork()
        if tensors.HAS_CUDA:  # Tensors that the model makes go to the current device.
            stack.enter_context(paddle.device.device_guard(tensors.place(self.gpu_id)))
        if not (training and self.module.training):
            stack.enter_context(in_mode(layers, training))
        stack.enter_context(widened(members))
        if contents.needs_guards:
            stack.enter_context(guarded(layers, bool(functions)))
        if functions:
            stack.enter_context(self._programs.current(functions, layers, members))

    def backward_arguments(self, request: ArgsKwargs) -> tuple[list[Any], list[Any]]:
        return eager.backward_arguments(self, request)

    # Training

    def set_dropout(self, rate: float) -> None:
        for layer, name in self.contents.dropouts:
            vars(layer)[name] = rate

    @classmethod
    def seed(cls, seed: int) -> None:
        paddle.seed(seed)

    # Devices and processes

    @property
    def gpu_id(self) -> devices.Device:  # type: ignore[override]
        members = self.variables() if tensors.HAS_CUDA else ()
        return tensors.gpu_id_of(members[0].tensor) if members else self._home

    def to_device(self, gpu_id: int | None) -> None:
        count = tensors.gpu_count()
        if gpu_id is not None and gpu_id >= count:
            raise ShimError(
                f"There is no GPU {gpu_id}: Paddle finds {count}. The model stays where it is."
            )
        with Turn.lock:
            for _, tensor, _ in self.variables():
                if tensors.gpu_id_of(tensor) != gpu_id:
                    tensors.point(tensor, devices.moved(tensors.value_of(tensor), gpu_id))
            self._home = gpu_id

    def survive_fork(self) -> bool:
        # The child has none of OpenMP's threads, and would wait for them.
        paddle.base.core.set_num_threads(1)
        return self.gpu_id is None

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "module": Packed(self.module, PaddleRules()),
            "_programs": Programs(),
            "_contents": None,
        }
