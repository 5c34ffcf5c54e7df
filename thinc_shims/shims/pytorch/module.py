"""`torch.nn.Module`."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from thinc.types import ArgsKwargs
from thinc.util import get_torch_default_device
from torch.nn.parameter import is_lazy

from ...arrays import FLOAT32, is_float
from ...errors import ShimError
from ...registry.recipes import recipe_of
from .. import modes
from ..backend import MASKED, Variable
from . import masks
from .autograd import OnTorch, gpu

_DROPOUT_RATES = (
    (torch.nn.modules.dropout._DropoutNd, "p"),
    ((torch.nn.MultiheadAttention, torch.nn.RNNBase), "dropout"),
)
_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def plain_path(path: str) -> str:
    """Without the step that `torch.compile` adds, so that compiled and plain models share files."""
    return path.replace("_orig_mod.", "")


class TorchBackend(OnTorch):
    name = "torch"
    passes_masks = True

    def __init__(self, module: Any, mixed_precision: bool = False, device: Any = None) -> None:
        super().__init__(module)
        self.mixed_precision = mixed_precision
        device = get_torch_default_device() if device is None else torch.device(device)
        if device.type == "cuda":
            gpu(device.index or 0)
        elif device.type != "cpu":
            raise ShimError(f"Can't run on the device {device}. Use the CPU or a CUDA device.")
        if any(tensor.is_meta for tensor in module.parameters()):
            raise ShimError(
                "The model's weights are on the meta device. Load or create them first."
            )
        self._home = device
        module.to(device)

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, torch.nn.Module)

    @property
    def device(self) -> torch.device:
        first = next(self.module.parameters(), None)
        return self._home if first is None else first.device

    def to_device(self, gpu_id: int | None) -> None:
        self._home = gpu(gpu_id)
        self.module.to(self._home)

    def _slots(self) -> Iterator[tuple[str, Any, str, torch.Tensor]]:
        """Each parameter and buffer: its path, its module, its name there, and itself."""
        for prefix, layer in self.module.named_modules(remove_duplicate=False):
            for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                if tensor is not None:
                    yield plain_path(f"{prefix}.{name}") if prefix else name, layer, name, tensor

    def variables(self) -> Iterator[Variable]:
        for path, layer, name, tensor in self._slots():
            if is_lazy(tensor):
                continue
            if name in layer._parameters:
                yield path, tensor, "trainable" if tensor.requires_grad else "frozen"
            elif name in getattr(layer, "_non_persistent_buffers_set", ()):
                yield path, tensor, "transient"
            else:
                yield path, tensor, "buffer"

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        if not is_float(dtype):
            return super().input_dtype(dtype)
        # That of the first layer that could take floats, which an embedding can't.
        for layer in self.module.modules():
            for tensor in () if isinstance(layer, _TABLES) else layer._parameters.values():
                if tensor is not None and tensor.is_floating_point():
                    return numpy.dtype(str(tensor.dtype).removeprefix("torch."))
        return FLOAT32

    def training_mode(self) -> contextlib.AbstractContextManager[None]:
        if modes.EVALUATING.get():
            return modes.switched(list(self.module.modules()), False, _set_mode)
        layers = [] if self.module.training else list(self.module.modules())
        layers = modes.to_train(layers, lambda layer: hasattr(layer, "running_mean"))
        return modes.switched(layers, True, _set_mode)

    def call(self, inputs: ArgsKwargs, training: bool) -> tuple[Any, None]:
        layers = [] if training else list(self.module.modules())
        with self.training_mode() if training else modes.switched(layers, False, _set_mode):
            if not self.mixed_precision:
                return self._invoke(inputs), None
            with torch.autocast(self.device.type, torch.bfloat16):
                return self._invoke(inputs), None

    def _invoke(self, inputs: ArgsKwargs) -> Any:
        if MASKED in inputs.kwargs:
            return masks.call(self.module, *inputs.args)
        return self.module(*inputs.args, **inputs.kwargs)

    def set_dropout(self, rate: float) -> None:
        for layer in self.module.modules():
            for kind, attribute in _DROPOUT_RATES:
                if isinstance(layer, kind) and getattr(layer, attribute) != rate:
                    setattr(layer, attribute, rate)

    def is_lazy(self) -> bool:
        return any(
            layer.has_uninitialized_params()
            for layer in self.module.modules()
            if isinstance(layer, torch.nn.modules.lazy.LazyModuleMixin)
        )

    def needs_example(self) -> bool:
        return False  # `allocate` needs only the saved shapes.

    def allocate(self, saved: Mapping[str, Any]) -> None:
        for path, _, _, tensor in self._slots():
            if path in saved and is_lazy(tensor):
                tensor.materialize(tuple(saved[path].shape))
                tensor.data.zero_()

    def tie(self, path: str, handle: torch.Tensor) -> bool:
        prefix, _, name = path.rpartition(".")
        setattr(self.module.get_submodule(prefix), name, handle)
        return True

    def freeze(self, handle: torch.Tensor) -> None:
        handle.requires_grad_(False)

    def recipe(self) -> dict[str, Any] | None:
        return recipe_of(masks.uncompiled(self.module))

    def extra_state(self) -> dict[str, Any] | None:
        variables = {id(tensor) for *_, tensor in self._slots()}
        state = self.module.state_dict(keep_vars=True)
        return {key: value for key, value in state.items() if id(value) not in variables} or None

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state, strict=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchBackend":
        # torch refuses to copy a lazy buffer, or a tensor that weight_norm derived from weights.
        for layer in self.module.modules():
            for value in (*vars(layer).values(), *layer._buffers.values()):
                if isinstance(value, torch.nn.UninitializedBuffer):
                    memo.setdefault(id(value), type(value)(device=value.device, dtype=value.dtype))
                elif isinstance(value, torch.Tensor) and not value.is_leaf:
                    memo.setdefault(id(value), value.detach().clone())
        copied = copy.copy(self)
        copied.module = copy.deepcopy(self.module, memo)
        return copied


def _set_mode(layer: torch.nn.Module, training: bool) -> None:
    if type(layer).train is not torch.nn.Module.train:
        # A layer may do more in its own train(), but its sublayers have their own modes.
        with modes.kept(layer.modules()):
            layer.train(training)
    # Module.__setattr__ is slow, and is needed only where the flag lies in the script object.
    if "training" in vars(layer):
        vars(layer)["training"] = training
    else:
        layer.training = training
