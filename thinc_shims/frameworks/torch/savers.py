"""torch's tensors, modules, optimizers, schedulers and `GradScaler` in a checkpoint."""

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from thinc_shims.arrays import aligned_copy
from thinc_shims.checkpoint.framework_objects import (
    FrameworkModel,
    Shapes,
    StateDict,
    check_groups,
    guests,
    held,
)
from thinc_shims.checkpoint.plan import Child, Part, RestorePlan
from thinc_shims.checkpoint.records import Record
from thinc_shims.checkpoint.tensors import FrameworkSavers, made
from thinc_shims.hosting.host import Host

from .tensors import to_array, to_tensor

_CPU = torch.device("cpu")


class _OptimizerState(StateDict):
    obj: Optimizer

    def _shapes(self) -> Shapes:
        groups = [group["params"] for group in self.obj.param_groups]
        return [[None if is_lazy(x) else tuple(x.shape) for x in group] for group in groups]

    def get_state(self) -> Any:
        return {"shapes": self._shapes(), "state_dict": super().get_state()}

    def plan_state(self, state: Any, plan: RestorePlan) -> None:
        check_groups(self.path, state["shapes"], self._shapes())
        own, saved = self.state_dict(), state["state_dict"]
        # torch itself puts each tensor of the state on the right device.
        new = self.with_code({**own, "state": None}, {**saved, "state": None})
        new["state"] = made(saved["state"])
        tables = self.obj.state, self.obj.param_groups

        def assign(state_dict: dict[str, Any]) -> None:
            self.load_state_dict(state_dict)
            if state_dict is own:
                self.obj.state, self.obj.param_groups = tables
            else:
                self._undo_casts(state_dict)

        plan.attempt(self.path, assign, new, own)

    def _undo_casts(self, loaded: dict[str, Any]) -> None:
        """Give back their own type to the tensors that torch has cast to that of their weight.

        Otherwise float32 state of a bfloat16 weight would be rounded.
        """
        for group, saved in zip(self.obj.param_groups, loaded["param_groups"], strict=True):
            for weight, number in zip(group["params"], saved["params"], strict=True):
                state = self.obj.state.get(weight, {})
                for key, value in loaded["state"].get(number, {}).items():
                    now = state.get(key)
                    if torch.is_tensor(value) and torch.is_tensor(now) and now.dtype != value.dtype:
                        state[key] = value.to(now.device)


class _SchedulerState(StateDict):
    def children(self) -> Iterator[Child]:
        yield Child("optimizer", self.obj.optimizer)  # It holds the current rates.
        yield from (Child(str(i), x) for i, x in enumerate(held(self.obj, LRScheduler)))

    def is_code(self, value: Any) -> bool:
        return callable(value) or isinstance(value, Optimizer | LRScheduler)


class _ScalerState(StateDict):
    def settings(self) -> dict[str, Any]:
        return {"enabled": self.obj.is_enabled()}


class TorchSavers(FrameworkSavers):
    def part(self, child: Child, path: str) -> Part | None:
        obj = child.obj
        if isinstance(obj, torch.nn.Module):
            hosts = [layer for layer in obj.modules() if isinstance(layer, Host)]
            return FrameworkModel(obj, path, guests(hosts))
        if isinstance(obj, Optimizer):
            return _OptimizerState(obj, path)
        if isinstance(obj, LRScheduler):
            return _SchedulerState(obj, path)
        return _ScalerState(obj, path) if isinstance(obj, torch.amp.GradScaler) else None

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, torch.Tensor) and not (
            is_lazy(obj) or obj.is_quantized or obj.is_meta
        )

    def is_variable(self, tensor: torch.Tensor) -> bool:
        if tensor.layout is not torch.strided or not tensor.is_leaf or tensor.is_inference():
            return False
        return tensor.is_contiguous() or 0 not in tensor.stride()  # Not an expanded one.

    to_array = staticmethod(to_array)

    def traits(self, tensor: torch.Tensor) -> Record:
        traits: Record = {"requires_grad": tensor.requires_grad and tensor.is_leaf}
        if tensor.is_sparse:
            traits["sparse_dim"] = tensor.sparse_dim()
        return traits | {"is_parameter": isinstance(tensor, torch.nn.Parameter)}

    def to_tensor(self, array: numpy.ndarray, traits: Record, like: Any) -> torch.Tensor:
        tensor = to_tensor(array, _CPU if like is None else like.device)
        if "sparse_dim" in traits:
            tensor = tensor.to_sparse(traits["sparse_dim"])
        if traits.get("is_parameter"):
            return torch.nn.Parameter(tensor, traits["requires_grad"])
        return tensor.requires_grad_(traits.get("requires_grad", False))

    def assign(self, variable: torch.Tensor, array: numpy.ndarray) -> None:
        variable.detach().copy_(to_tensor(aligned_copy(array), _CPU))


SAVERS = TorchSavers()
