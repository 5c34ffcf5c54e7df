"""A `torch.export` program, or the module that its `module()` gives."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from thinc.types import ArgsKwargs
from torch.export import ExportedProgram
from torch.fx._pytree import tree_flatten_spec
from torch.utils._pytree import tree_leaves

from ...errors import ShimError
from ..backend import Variable
from .autograd import gpu
from .exported_copying import declared_shape, pack, unpack
from .exported_modes import STATISTICS, inference_forward
from .module import TorchBackend
from .precision import Autocasting


class ExportedBackend(Autocasting):
    name = "torch"
    _has_chosen_device = True

    def __init__(self, module: Any, device: Any = None) -> None:
        super().__init__(module)
        first = next(module.parameters(), None)
        self.device = torch.device("cpu") if first is None else first.device
        if device is not None:
            wanted = torch.device(device)
            self._require(gpu(wanted.index or 0) if wanted.type == "cuda" else wanted)
        self._unlift()
        graph = self._plain.module.graph
        self._shapes = [(x.name, declared_shape(x)) for x in graph.find_nodes(op="placeholder")]
        self._inference = inference_forward(self._plain.module)

    @classmethod
    def accepts(cls, module: Any) -> bool:
        # By name, because importing the class takes seconds.
        names = [each.__name__ for each in type(module).__mro__]
        return isinstance(module, ExportedProgram) or "_StatefulGraphModule" in names

    def _state(self) -> dict[str, torch.Tensor]:
        return self.module.state_dict if isinstance(self.module, ExportedProgram) else {}

    def _unlift(self) -> None:
        """Make the module that runs, which shares its tensors with the user's program."""
        is_program = isinstance(self.module, ExportedProgram)
        self._plain = TorchBackend(
            self.module.module() if is_program else self.module, device=self.device
        )
        self._unlifted = list(map(id, self._state().values()))
        # Loading gives each name of a tied weight its own parameter, on the same memory.
        used = {x.target for x in self._plain.module.graph.find_nodes(op="get_attr") if x.users}
        tied: dict[tuple, torch.Tensor] = {}
        for path, tensor, _ in sorted(self._plain.variables(), key=lambda x: x[0] not in used):
            if tensor.layout is torch.strided and tensor.numel():
                key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, type(tensor))
                if tied.setdefault(key, tensor) is not tensor:
                    self.tie(path, tied[key])

    def variables(self) -> Sequence[Variable]:
        return self._current().variables()

    def _current(self) -> TorchBackend:
        if list(map(id, self._state().values())) != self._unlifted:
            self._unlift()
        return self._plain

    def tie(self, path: str, handle: torch.Tensor) -> bool:
        if path in self._state():
            self._state()[path] = handle
            self._unlifted = list(map(id, self._state().values()))
        return self._plain.tie(path, handle)

    def freeze(self, handle: torch.Tensor) -> None:
        self._plain.freeze(handle)

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        return self._plain.input_dtype(dtype)

    def call(self, inputs: ArgsKwargs, training: bool) -> tuple[Any, None]:
        module = self._current().module
        self._check(module, tuple(inputs.args), inputs.kwargs)
        with self.autocast():
            if self._inference is None:
                return module(*inputs.args, **inputs.kwargs), None
            if not training:
                return self._inference(module, *inputs.args, **inputs.kwargs), None
            # A decomposed BatchNorm overwrites statistics that its backward saves but doesn't read.
            statistics = [x for path, x in module.named_buffers() if path.endswith(STATISTICS)]
            with torch.autograd._unsafe_preserve_version_counter(tuple(statistics)):
                return module(*inputs.args, **inputs.kwargs), None

    def _check(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        """The program's own guards let an input with more axes through."""
        if len(tree_leaves((args, kwargs))) != len(self._shapes):
            names = ", ".join(name for name, _ in self._shapes)
            raise ShimError(f"The program takes {names}. Pass these as they were at export.")
        given = tree_flatten_spec((args, kwargs), module._in_spec)
        for (name, shape), value in zip(self._shapes, given, strict=True):
            found = tuple(getattr(value, "shape", ()))
            if shape is not None and (
                len(shape) != len(found)
                or any(size not in (None, n) for size, n in zip(shape, found, strict=True))
            ):
                raise ShimError(
                    f"The input {name!r} has shape {found}, but the program was exported for "
                    f"{shape}. Pass that, or export it with each varying axis in dynamic_shapes."
                )

    def set_dropout(self, rate: float) -> None:
        raise ShimError("An exported program has its dropout rates built in. Remove `dropout`.")

    def to_device(self, gpu_id: int | None) -> None:
        self._require(gpu(gpu_id))

    def _require(self, device: torch.device) -> None:
        if device != self.device:
            raise ShimError(
                f"The program has the device {self.device} built in. Move it to {device} with "
                "torch.export.passes.move_to_device_pass before wrapping it."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {"packed": pack(self.module), "mixed_precision": self.mixed_precision}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, unpack(*state["packed"]))
        self.mixed_precision = state["mixed_precision"]
