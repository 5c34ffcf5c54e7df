"""Keras models on Keras's torch backend."""

import contextlib
from typing import Any

import keras
from thinc.types import ArgsKwargs

from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.hooks import Undo
from thinc_shims.frameworks.torch.loading import hidden_changes, keep_tensor
from thinc_shims.frameworks.torch.runner import OnTorch, torch_device

from . import _compat
from .backend import KerasModel


class KerasOnTorch(KerasModel, OnTorch):
    tensor_of = staticmethod(_compat.stored_value)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        held = module.variables
        self.device = (self.tensor_of(held[0]) if held else keras.ops.zeros(())).device

    def call(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, Any]:
        self.check_inputs(inputs, mode)
        with keras.device(str(self.device)):
            return super().call(inputs, mode)

    def loading(self) -> contextlib.AbstractContextManager[Any]:
        return hidden_changes([self.tensor_of(variable) for _, variable, _ in self.variables()])

    def keep_tensor(self, obj: Any) -> Undo | None:
        if not self.is_tensor(obj):
            return None
        # The parameters are those inside the variables.
        return keep_tensor(obj, is_saved=type(obj).__name__ == "Parameter")

    def to_device(self, gpu_id: int | None) -> None:
        self.device = torch_device(gpu_id)
        self.module.to(self.device)
        for _, variable, _ in self.variables():  # torch doesn't know of all, such as the seeds.
            tensor = self.tensor_of(variable)
            tensor.data = tensor.data.to(self.device)


BACKEND = KerasOnTorch
