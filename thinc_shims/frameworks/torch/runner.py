"""The part of a backend that runs on torch, whether the model is torch's or Keras's."""

import contextlib
import math
import operator
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import numpy
import torch
from thinc.types import ArgsKwargs
from torch.overrides import TorchFunctionMode

from thinc_shims import devices, pytree
from thinc_shims.arrays import Array, Location
from thinc_shims.backend.builtin import EagerBackend, Mode, VjpFunction
from thinc_shims.backend.contract import Gradients
from thinc_shims.backend.modes import UNCHANGED_MODES
from thinc_shims.errors import ShimError, no_such_gpu
from thinc_shims.packing import read_together
from thinc_shims.pytree import FlatInputs
from thinc_shims.row_gradient import RowGradient

from . import _compat, tensors, trials

# A subclass, such as a sharded or quantized tensor, may keep its values elsewhere.
_PLAIN = {torch.Tensor, torch.nn.Parameter}

_grad_of, _shape_of = operator.attrgetter("grad"), operator.attrgetter("shape")
_form_of = operator.attrgetter("dtype", "layout", "device")

_NOT_A_LEAF = "you can only change requires_grad flags of leaf variables"


class _KeepRequiringGrad(TorchFunctionMode):
    """Lets a model set `requires_grad = True` on its input, as wav2vec 2.0 does.

    torch refuses that for ours, which requires a gradient already and is no leaf.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_setter = function == torch.Tensor.requires_grad.__set__
        return (
            None
            if is_setter and args[0].requires_grad and args[1]
            else function(*args, **(kwargs or {}))
        )


class OnTorch(EagerBackend):
    """The base of the backends whose tensors are torch's.

    Gradients are summed in each parameter's `grad`, where hooks and `zero_grad` expect them.
    """

    keeps_gradients = True
    is_exact_on_trial = True
    device: torch.device
    _sets_requires_grad = False

    @abstractmethod
    def call(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, torch.Tensor | None]:
        """Return the outputs, and any loss that the model adds itself."""

    def in_mode(self, training: bool) -> contextlib.AbstractContextManager[None]:
        """Switch the model's mode. The backward pass needs it too, for checkpointed layers."""
        return UNCHANGED_MODES

    def tensor_of(self, handle: Any) -> torch.Tensor:
        """Return the tensor that holds a variable's value."""
        return handle

    def tensors_of(self, handles: Sequence[Any]) -> Sequence[torch.Tensor]:
        return list(map(self.tensor_of, handles))

    is_tensor = staticmethod(torch.Tensor.__instancecheck__)

    def copy_in(self, array: numpy.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.device)

    def copy_out(self, tensor: torch.Tensor) -> numpy.ndarray:
        if tensor.dtype is torch.float32 and tensor.layout is torch.strided and tensor.is_cpu:
            return tensor.numpy(force=True).copy()
        return super().copy_out(tensor)

    def to_tensor(self, array: Array) -> torch.Tensor:
        return tensors.to_tensor(array, self.device)

    def to_array(self, tensor: torch.Tensor) -> Array:
        return tensors.to_array(tensor)

    def watch(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())

    def read(self, handle: Any) -> Array:
        tensor = self.tensor_of(handle)
        return tensors.to_array(tensor if _is_weight(tensor) else tensor.clone())

    def copy_all(self, handles: Sequence[Any]) -> list[Array]:
        found = self.tensors_of(handles)
        if not _PLAIN.issuperset(map(type, found)) or any(
            x.layout is not torch.strided or x.is_quantized for x in found
        ):
            return super().copy_all(handles)
        with torch.no_grad():
            return read_together(found, _form_of, _joined)

    def write(self, handle: Any, array: Array) -> None:
        tensor = self.tensor_of(handle)
        value = tensors.source_of(array)
        if value is None or value.is_inference() or value.device != tensor.device:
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

    def held_tensors(self, handles: Sequence[Any]) -> list[torch.Tensor | None]:
        return list(map(_grad_of, self.tensors_of(handles)))

    def drop_held_gradients(self, handles: Sequence[Any]) -> None:
        for tensor in self.tensors_of(handles):
            tensor.grad = None

    def held_rows(self, handle: Any) -> RowGradient | None:
        gradient = self.tensor_of(handle).grad
        if gradient is None or not gradient.is_sparse or gradient.sparse_dim() != 1:
            return None
        summed = gradient.detach().coalesce()
        rows, values = summed.indices()[0], summed.values().float().contiguous()
        return RowGradient(self.to_array(rows), self.to_array(values), tuple(summed.shape), True)

    def held_terms(self, handle: Any) -> RowGradient | None:
        gradient = self.tensor_of(handle).grad
        if gradient is None or not gradient.is_sparse or gradient.sparse_dim() != 1:
            return None
        indices, values = _compat.sparse_terms(gradient.detach())
        rows = tensors.to_array(indices[0])
        return RowGradient(rows, tensors.to_array(values), tuple(gradient.shape))

    def hold_rows(self, handle: Any, gradient: RowGradient) -> None:
        tensor = self.tensor_of(handle)
        rows = tensors.to_tensor(gradient.rows, tensor.device).long()
        values = tensors.to_tensor(gradient.values, tensor.device).to(tensor.dtype)
        tensor.grad = torch.sparse_coo_tensor(
            rows[None], values, gradient.shape, check_invariants=True
        )

    def set_frozen(self, handles: Collection[Any], frozen: bool) -> None:
        for handle in handles:
            self.tensor_of(handle).requires_grad_(not frozen)

    def scale_held_gradient(self, handle: Any, factor: float) -> None:
        if (gradient := self.tensor_of(handle).grad) is not None:
            with torch.no_grad():
                gradient.mul_(factor)

    def scale_held_gradients(self, factor: float) -> None:
        held = self.held_tensors([x for _, x, kind in self.variables() if kind == "trainable"])
        if gradients := list({id(x): x for x in held if x is not None}.values()):
            _compat.multiply_all(gradients, factor)

    def locate(self, handles: Sequence[Any]) -> Location | None:
        return self.locate_gradients(self.tensors_of(handles))

    def locate_gradients(self, gradients: Sequence[torch.Tensor]) -> Location | None:
        if not _PLAIN.issuperset(map(type, gradients)):
            return None
        (dtype, layout, device), *others = set(map(_form_of, gradients))
        if others or dtype is not torch.float32 or layout is not torch.strided:
            return None
        shapes = list(map(_shape_of, gradients))
        is_dense = all(map(torch.Tensor.is_contiguous, gradients)) and all(map(math.prod, shapes))
        if not is_dense or device.type not in ("cpu", "cuda"):
            return None
        gpu_id = device.index if device.type == "cuda" else None
        return Location(list(map(torch.Tensor.data_ptr, gradients)), shapes, gpu_id)

    @property
    def gpu_id(self) -> devices.Device:  # type: ignore[override]
        device = self.device
        return (device.index or 0) if device.type == "cuda" else None

    def fence(self) -> None:
        if not devices.HAS_CUPY or (gpu_id := self.gpu_id) is None:
            return
        # Unless the user says otherwise, both use the default stream.
        if _compat.stream_address(gpu_id) != devices.stream(gpu_id).ptr:
            devices.synchronize(gpu_id)

    def on_trial(self) -> contextlib.AbstractContextManager[Any]:
        return super().on_trial() if self.gpu_id is None else trials.on_trial()

    def infer(self, inputs: ArgsKwargs, mode: Mode) -> Any:
        with torch.set_grad_enabled(False):
            return self.call(inputs if type(inputs) is FlatInputs else self.cloned(inputs), mode)[0]

    def adapts_to(self, error: BaseException) -> bool:
        if self._sets_requires_grad or _NOT_A_LEAF not in str(error):
            return False
        self._sets_requires_grad = True
        return True

    def record(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, VjpFunction]:
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.record(inputs, mode)
        if torch.is_inference_mode_enabled():
            raise ShimError("Can't train inside torch.inference_mode(). Use predict there.")
        watched, is_own = pytree.input_leaves(inputs, self.is_tensor), type(inputs) is FlatInputs
        for tensor in () if is_own else watched:
            if tensor.grad_fn is not None:
                tensor.retain_grad()
        run = self._call_keeping_flags if self._sets_requires_grad else self.call
        outputs, loss = run(self.cloned(inputs), mode)

        def pullback(
            roots: Sequence[Any], gradients: Sequence[Any], loss_scale: float, retain_graph: bool
        ) -> Gradients:
            used, seeds = [], []
            for root, gradient in zip(roots, gradients, strict=True):
                if gradient is not None and root.requires_grad:
                    # A hook may change the gradient, and a weight may take it for its own.
                    if not (is_own and gradient.dtype is root.dtype and root.is_cpu):
                        gradient = gradient.detach().to(root.device, root.dtype, copy=True)
                    used.append(root)
                    seeds.append(gradient)
            if loss is not None and loss.requires_grad:
                used.append(loss)
                seeds.append(torch.full_like(loss, loss_scale))
            for tensor in watched:
                tensor.grad = None
            if used:
                with self.in_mode(mode.training):
                    torch.autograd.backward(used, seeds, retain_graph=retain_graph)
            return list(map(_grad_of, watched)), ()

        return outputs, pullback

    def _call_keeping_flags(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, Any]:
        with _KeepRequiringGrad():
            return self.call(inputs, mode)


def _joined(found: list[torch.Tensor]) -> Array:
    return tensors.to_array(torch.cat([tensor.reshape(-1) for tensor in found]))


def _is_weight(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor may share its memory with NumPy.

    Only weights do, because torch can't resize shared memory, and observers resize their buffers.
    """
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def torch_device(gpu_id: int | None) -> torch.device:
    """Return the device of a GPU that torch and CuPy can use, or the CPU for None."""
    if gpu_id is None:
        return torch.device("cpu")
    if gpu_id < torch.cuda.device_count():
        devices.cupy()
        return torch.device("cuda", gpu_id)
    raise no_such_gpu(gpu_id, "torch", torch.cuda.device_count())


class Autocasting(OnTorch):
    """A backend that runs its passes in 16 bits on request, while the weights stay in 32."""

    options = ("mixed_precision",)
    mixed_precision: bool | str = False

    def _autocast_dtype(self) -> torch.dtype | None:
        if isinstance(self.mixed_precision, str):
            return getattr(torch, self.mixed_precision)
        if not self.mixed_precision:
            return None
        # Thinc's choice on a GPU, which older cards need. Few CPUs are quick in float16.
        return torch.float16 if self.device.type == "cuda" else torch.bfloat16

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._autocast_dtype(), bool(self.mixed_precision))

    def scales_loss(self) -> bool:
        return self._autocast_dtype() is not torch.bfloat16
