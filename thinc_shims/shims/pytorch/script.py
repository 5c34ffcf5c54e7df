"""TorchScript modules."""

import copy
import io
from collections.abc import Mapping
from typing import Any

import torch

from ...errors import ShimError
from .module import TorchBackend

# torch writes a loaded program in other bytes than it read. This maps those back.
_ORIGIN = "_thinc_shims_origin"


class TorchScriptBackend(TorchBackend):
    runs_saved_code = True

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, torch.jit.ScriptModule)

    @classmethod
    def rebuild(cls, architecture: dict[str, Any]) -> Any:
        module = torch.jit.load(io.BytesIO(architecture["program"]), map_location="cpu")
        if not architecture.get("with_weights"):
            vars(module)[_ORIGIN] = {_without_values(module): architecture["program"]}
        return module

    def set_dropout(self, rate: float) -> None:
        raise ShimError("A TorchScript program has its dropout rates built in. Remove `dropout`.")

    def architecture(self) -> dict[str, Any]:
        program = _without_values(self.module)
        program = vars(self.module).get(_ORIGIN, {}).get(program, program)
        return {"kind": "torchscript", "program": program}

    def allocate(self, saved: Mapping[str, Any]) -> None:
        for path, tensor in self.contents.tensors:
            if path in saved and not tensor.numel():
                tensor.data = tensor.new_empty(tuple(saved[path].shape))

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchBackend":
        copied = copy.copy(self)
        copied.module = memo.setdefault(id(self.module), copied.module)
        return copied

    def __getstate__(self) -> dict[str, Any]:
        # Pickle refuses a ScriptModule, and deepcopy gives one whose weights get no gradient.
        return {**vars(self), "_contents": None, "module": self.module.save_to_buffer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=torch.jit.load(io.BytesIO(state["module"])))


def _without_values(module: torch.jit.ScriptModule) -> bytes:
    """The program with empty variables, whose values are saved beside it."""
    values = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
    try:
        for tensor, value in values:
            tensor.data = value.new_empty(0)
        return module.save_to_buffer()
    finally:
        for tensor, value in values:
            tensor.data = value
