"""TorchScript modules."""

import copy
import io
from collections.abc import Mapping
from typing import Any

import torch

from ...errors import ShimError
from .module import TorchBackend


class TorchScriptBackend(TorchBackend):
    runs_saved_code = True

    def __init__(self, module: Any, mixed_precision: bool = False, device: Any = None) -> None:
        super().__init__(module, mixed_precision, device)
        self._program: bytes | None = None

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, torch.jit.ScriptModule)

    @classmethod
    def rebuild(cls, architecture: dict[str, Any]) -> Any:
        return torch.jit.load(io.BytesIO(architecture["program"]), map_location="cpu")

    def set_dropout(self, rate: float) -> None:
        raise ShimError("A TorchScript program has its dropout rates built in. Remove `dropout`.")

    def architecture(self) -> dict[str, Any]:
        """The program without the variables, which are saved beside it."""
        if self._program is None:
            values = [(tensor, tensor.data) for *_, tensor in self._slots()]
            try:
                for tensor, value in values:
                    tensor.data = value.new_empty(0)
                self._program = self.module.save_to_buffer()
            finally:
                for tensor, value in values:
                    tensor.data = value
        return {"kind": "torchscript", "program": self._program}

    def allocate(self, saved: Mapping[str, Any]) -> None:
        for path, _, _, tensor in self._slots():
            if path in saved and not tensor.numel():
                tensor.data = tensor.new_empty(tuple(saved[path].shape))

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchBackend":
        copied = copy.copy(self)
        copied.module = memo.setdefault(id(self.module), copied.module)
        return copied

    def __getstate__(self) -> dict[str, Any]:
        # Pickle refuses a ScriptModule, and deepcopy gives one whose weights get no gradient.
        return {**vars(self), "module": self.module.save_to_buffer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=torch.jit.load(io.BytesIO(state["module"])))
