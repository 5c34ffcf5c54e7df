"""`torch.nn.Module`."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from thinc.types import ArgsKwargs
from thinc.util import get_torch_default_device
from torch.nn.parameter import is_lazy

from ...arrays import is_float
from ...errors import ShimError
from ...registry.recipes import recipe_of
from .. import modes
from ..backend import MASKED, Variable
from . import masks
from .autograd import gpu
from .contents import Contents
from .precision import Autocasting


class TorchBackend(Autocasting):
    name = "torch"
    passes_masks = True
    _has_chosen_device = True

    _contents: Contents | None = None

    def __init__(self, module: Any, device: Any = None) -> None:
        super().__init__(module)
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
    def contents(self) -> Contents:
        if self._contents is None or not self._contents.describes(self.module):
            self._contents = Contents(self.module)
        return self._contents

    @property
    def device(self) -> torch.device:
        # Unchecked, as this is asked for each tensor. Each pass checks first.
        parameters = (self._contents or self.contents).parameters
        return parameters[0].device if parameters else self._home

    def to_device(self, gpu_id: int | None) -> None:
        self._home = gpu(gpu_id)
        self.module.to(self._home)
        self._contents = None

    def variables(self) -> Sequence[Variable]:
        return self.contents.variables

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        first = self.contents.first_float
        if not is_float(dtype) or first is None or first.dtype is torch.float32:
            return super().input_dtype(dtype)
        return numpy.dtype(str(first.dtype).removeprefix("torch."))

    def training_mode(self) -> contextlib.AbstractContextManager[None]:
        if modes.EVALUATING.get():
            return modes.switched(self.contents.layers, False, _set_mode)
        if self.module.training:
            return contextlib.nullcontext()
        layers = modes.to_train(self.contents.layers, lambda layer: hasattr(layer, "running_mean"))
        return modes.switched(layers, True, _set_mode)

    def call(self, inputs: ArgsKwargs, training: bool) -> tuple[Any, None]:
        with (
            self.training_mode()
            if training
            else modes.switched(self.contents.layers, False, _set_mode)
        ):
            if not self.mixed_precision:
                return self._invoke(inputs), None
            with self.autocast():
                return self._invoke(inputs), None

    def _invoke(self, inputs: ArgsKwargs) -> Any:
        if MASKED in inputs.kwargs:
            return masks.call(self.module, *inputs.args)
        return self.module(*inputs.args, **inputs.kwargs)

    def set_dropout(self, rate: float) -> None:
        for layer, attribute in self.contents.dropouts:
            if getattr(layer, attribute) != rate:
                setattr(layer, attribute, rate)

    def is_lazy(self) -> bool:
        # Each pass and each load lists the variables, and so finds a lazy layer that was added.
        return (self._contents is None or self._contents.is_lazy) and self.contents.is_lazy

    def needs_example(self) -> bool:
        return False  # `allocate` needs only the saved shapes.

    def allocate(self, saved: Mapping[str, Any]) -> None:
        for path, tensor in self.contents.tensors:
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
        variables = {id(tensor) for _, tensor in self.contents.tensors}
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
        copied.module, copied._contents = copy.deepcopy(self.module, memo), None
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
