"""The part of a backend that runs on torch, whether the model is torch's or Keras's."""

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from thinc.types import ArgsKwargs

from ... import devices, structures
from ...arrays import Array, Span
from ...errors import ShimError
from ...optimizers.threads import Pool
from .. import eager
from ..backend import Backend, Gradients, Pullback
from ..modes import EVALUATING
from . import tensors, threads

# A subclass, such as a sharded or quantized tensor, may keep its values elsewhere.
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class OnTorch(Backend):
    """Gradients are summed in each parameter's `grad`, where hooks and `zero_grad` expect them."""

    in_place = True
    keeps_gradients = True
    _copies = True
    device: torch.device
    _pool = Pool(torch.get_num_threads, threads.share)

    @abstractmethod
    def call(self, inputs: ArgsKwargs, training: bool) -> tuple[Any, torch.Tensor | None]:
        """The outputs, and any loss that the model adds itself."""

    def training_mode(self) -> contextlib.AbstractContextManager[None]:
        """Held in the backward pass too, where checkpointed layers run again."""
        return contextlib.nullcontext()

    def tensor_of(self, handle: Any) -> torch.Tensor:
        return handle

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, torch.Tensor)

    def to_tensor(self, array: Array) -> torch.Tensor:
        return tensors.to_tensor(array, self.device)

    def to_array(self, tensor: torch.Tensor) -> Array:
        return tensors.to_array(tensor)

    def watch(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())

    def read(self, handle: Any) -> Array:
        tensor = self.tensor_of(handle)
        return tensors.to_array(tensor if _is_weight(tensor) else tensor.clone())

    def write(self, handle: Any, array: Array) -> None:
        tensor = self.tensor_of(handle)
        value = tensors.source_of(array)
        if value is None or value.is_inference() or not tensor.is_cpu:
            value = tensors.to_tensor(array, tensor.device)
        if tensor.layout is not torch.strided:
            value = value.to_sparse(layout=tensor.layout)
        tensor.data = value if _is_weight(tensor) else value.clone()

    def held_gradient(self, handle: Any) -> Array | None:
        gradient = self.tensor_of(handle).grad
        return None if gradient is None else tensors.to_array(gradient)

    def hold_gradient(self, handle: Any, array: Array | None) -> None:
        tensor = self.tensor_of(handle)
        tensor.grad = None if array is None else tensors.to_tensor(array, tensor.device)

    def _held_tensor(self, handle: Any) -> torch.Tensor | None:
        return self.tensor_of(handle).grad

    def _scale_held_gradients(self, factor: float) -> None:
        held = (self._held_tensor(x) for _, x, kind in self.variables() if kind == "trainable")
        if gradients := list({id(x): x for x in held if x is not None}.values()):
            torch._foreach_mul_(gradients, factor)

    def _span(self, handle: Any) -> Span | None:
        return self._gradient_span(self.tensor_of(handle))

    def _gradient_span(self, gradient: torch.Tensor) -> Span | None:
        is_dense = gradient.dtype is torch.float32 and gradient.layout is torch.strided
        if type(gradient) not in _PLAIN or not is_dense or not gradient.is_contiguous():
            return None
        if gradient.is_cpu:
            return gradient.data_ptr(), gradient.shape, None
        return (
            (gradient.data_ptr(), gradient.shape, gradient.get_device())
            if gradient.is_cuda
            else None
        )

    @property
    def gpu_id(self) -> devices.Device:  # type: ignore[override]
        device = self.device
        return (device.index or 0) if device.type == "cuda" else None

    def fence(self) -> None:
        if not devices.HAS_CUPY or (gpu_id := self.gpu_id) is None:
            return
        # Unless the user says otherwise, both use the default stream.
        if torch._C._cuda_getCurrentRawStream(gpu_id) != devices.stream(gpu_id).ptr:
            devices.synchronize(gpu_id)

    def predict(self, inputs: ArgsKwargs) -> Any:
        with torch.no_grad():
            return self.call(eager.private(self, inputs), False)[0]

    def forward(self, inputs: ArgsKwargs) -> tuple[Any, Pullback]:
        watched = structures.leaves(inputs, self.is_tensor)
        for tensor in watched:
            if tensor.grad_fn is not None:
                tensor.retain_grad()
        with contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            if torch.is_inference_mode_enabled():
                raise ShimError("Can't train inside torch.inference_mode(). Use predict there.")
            outputs, loss = self.call(eager.private(self, inputs), not EVALUATING.get())

        def pullback(roots: Sequence[Any], gradients: Sequence[Any]) -> Gradients:
            pairs = [
                (root, gradient.detach().to(root.device, root.dtype, copy=True))
                for root, gradient in zip(roots, gradients, strict=True)
                if gradient is not None and root.requires_grad
            ]
            if loss is not None and loss.requires_grad:
                pairs.append((loss, torch.full_like(loss, self._loss_weight)))
            for tensor in watched:
                tensor.grad = None
            if pairs:
                roots, gradients = zip(*pairs, strict=True)
                with self.training_mode():
                    torch.autograd.backward(roots, gradients, retain_graph=self.retain_graph)
            return [tensor.grad for tensor in watched], ()

        return outputs, pullback

    def backward_arguments(self, request: ArgsKwargs) -> tuple[list[Any], list[Any]]:
        return eager.backward_arguments(self, request)

    def survive_fork(self) -> bool:
        torch.set_num_threads(1)  # The child has none of OpenMP's threads, and would wait for them.
        return self.device.type == "cpu"


def _is_weight(tensor: torch.Tensor) -> bool:
    """Only weights share memory with NumPy, which stops torch resizing it, as observers do."""
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def gpu(gpu_id: int | None) -> torch.device:
    if gpu_id is None:
        return torch.device("cpu")
    if gpu_id < torch.cuda.device_count():
        devices.cupy()
        return torch.device("cuda", gpu_id)
    raise ShimError(
        f"There is no GPU {gpu_id}: torch finds {torch.cuda.device_count()} CUDA devices. "
        "The model stays where it is."
    )
