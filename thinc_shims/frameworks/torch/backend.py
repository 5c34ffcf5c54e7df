"""The backends for `torch.nn.Module` and TorchScript."""

import contextlib
import copy
import functools
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch
from thinc.types import ArgsKwargs
from torch.nn.parameter import is_lazy

from thinc_shims.arrays import is_float, numpy_dtype
from thinc_shims.backend import modes
from thinc_shims.backend.builtin import Mode
from thinc_shims.backend.contract import Variable
from thinc_shims.backend.pickling import Picklable
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import interruptible
from thinc_shims.registry.recipes import recipe_of

from . import _compat, masks
from .contents import Contents
from .loading import TorchHooks
from .pickling import ParametrizedRules, needs_rules
from .runner import Autocasting, torch_device
from .tensors import default_device


class TorchBackend(Autocasting):
    """The backend for any `torch.nn.Module`."""

    name = "torch"
    passes_masks = True
    has_chosen_device = True

    _contents: Contents | None = None

    def __init__(self, module: Any, device: Any = None) -> None:
        super().__init__(module)
        device = default_device() if device is None else torch.device(device)
        if device.type == "cuda":
            torch_device(device.index or 0)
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
        contents = self._contents
        if contents is None or not (self.is_checked or contents.describes(self.module)):
            contents = self._contents = Contents(self.module)
        return contents

    @property
    def device(self) -> torch.device:
        # This is asked for each tensor, so it trusts the contents. Each pass checks them first.
        parameters = (self._contents or self.contents).parameters
        return parameters[0].device if parameters else self._home

    def to_device(self, gpu_id: int | None) -> None:
        self._home = torch_device(gpu_id)
        self.module.to(self._home)
        self._contents = None

    def variables(self) -> Sequence[Variable]:
        return self.contents.variables

    def tensors_of(self, handles: Sequence[Any]) -> Sequence[torch.Tensor]:
        return handles

    def compact(self) -> None:
        for layer in self.contents.layers if self.gpu_id is not None else ():
            weights = list(layer.parameters()) if isinstance(layer, torch.nn.RNNBase) else []
            # cuDNN would otherwise gather them in every call, and torch would warn of that.
            if len({each.untyped_storage().data_ptr() for each in weights}) > 1:
                with _compat.hidden_changes(weights):
                    layer.flatten_parameters()

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        first = self.contents.first_float
        if first is None or first.dtype is torch.float32 or not is_float(dtype):
            return super().input_dtype(dtype)
        return numpy_dtype(str(first.dtype).removeprefix("torch."))

    def in_mode(self, training: bool) -> contextlib.AbstractContextManager[None]:
        if training and self.module.training:
            return modes.UNCHANGED_MODES
        return _MODES.for_pass(self.contents.layers, training)

    def updating(self) -> contextlib.AbstractContextManager[None]:
        if self.module.training:
            return modes.UNCHANGED_MODES
        return _MODES.for_update(self.contents.layers)

    def training_hold(self) -> modes.TrainingHold | None:
        return _MODES.hold(self.contents.layers)

    def evaluating_layers(self) -> list[int]:
        return modes.evaluating(self.contents.layers)

    def call(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, None]:
        switch, self.is_checked = self.in_mode(mode.training), False
        run = functools.partial(masks.call, self.module) if mode.masked else self.module
        with switch, interruptible():
            if not self.mixed_precision:
                return run(*inputs.args, **inputs.kwargs), None
            with self.autocast():
                return run(*inputs.args, **inputs.kwargs), None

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

    def recipe(self) -> dict[str, Any] | None:
        return recipe_of(_compat.uncompiled(self.module))

    def packages(self) -> set[str]:
        inner = {type(layer).__module__.partition(".")[0] for layer in self.module.modules()}
        return super().packages() | inner

    def state_hooks(self) -> TorchHooks:
        return TorchHooks(self)

    def extra_state(self) -> dict[str, Any] | None:
        return self.state_hooks().save()[0]

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state, strict=False)

    def __getstate__(self) -> dict[str, Any]:
        if not any(map(needs_rules, self.module.modules())):
            return vars(self)
        return {**vars(self), "module": Picklable(self.module, ParametrizedRules())}

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchBackend":
        # torch refuses to copy a lazy buffer, or a tensor that weight_norm derived from weights.
        layers = list(self.module.modules())
        for layer, (_, buffers) in zip(layers, _compat.tensor_tables(layers), strict=True):
            for value in (*vars(layer).values(), *buffers.values()):
                if isinstance(value, torch.nn.UninitializedBuffer):
                    memo.setdefault(id(value), type(value)(device=value.device, dtype=value.dtype))
                elif isinstance(value, torch.Tensor) and not value.is_leaf:
                    memo.setdefault(id(value), value.detach().clone())
        copied = copy.copy(self)
        copied.module, copied._contents = copy.deepcopy(self.module, memo), None
        return copied


class _TorchModes(modes.ModeSwitch):
    is_recursive = True

    def overrides_method(self, cls: Any) -> bool:
        return cls.train is not torch.nn.Module.train or cls.eval is not torch.nn.Module.eval

    def has_own_method(self, layer: Any) -> bool:
        if self.overrides_method(type(layer)):
            return True
        # An exported program is given a `train` that only raises an error.
        return "train" in vars(layer) and not _compat.is_program_module(layer)

    def call_method(self, layer: Any, training: bool) -> None:
        if training:
            layer.train(True)
        else:
            layer.eval()

    def set_flag(self, layer: Any, training: bool) -> None:
        # Module.__setattr__ is slow, and is needed only where the flag lies in the script object.
        if "training" in vars(layer):
            vars(layer)["training"] = training
        else:
            layer.training = training

    def sublayers(self, layer: Any) -> Iterable[Any]:
        return layer.modules()

    def has_statistics(self, layer: Any) -> bool:
        return hasattr(layer, "running_mean")


_MODES = _TorchModes()


# torch writes a loaded program in other bytes than it read. This maps those back.
_ORIGIN = "_thinc_shims_origin"


def torchscript() -> Any:
    """Return `torch.jit`, unless this version of torch can no longer make or load its programs."""
    if not hasattr(torch.jit, "load"):
        raise ShimError(
            f"torch {torch.__version__} has no TorchScript. Install torch 2.13 for this model, or "
            "wrap the module itself or its torch.export program."
        )
    return torch.jit


class TorchScriptBackend(TorchBackend):
    """The backend for a `ScriptModule`, whose architecture is its program."""

    runs_saved_code = True

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, torch.jit.ScriptModule)

    @classmethod
    def rebuild(cls, architecture: dict[str, Any]) -> Any:
        module = torchscript().load(io.BytesIO(architecture["program"]), map_location="cpu")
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
        vars(self).update(state, module=torchscript().load(io.BytesIO(state["module"])))


def _without_values(module: torch.jit.ScriptModule) -> bytes:
    """Serialize the program with empty variables, whose values are saved beside it."""
    values = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
    try:
        for tensor, value in values:
            tensor.data = value.new_empty(0)
        return module.save_to_buffer()
    finally:
        for tensor, value in values:
            tensor.data = value
