"""Paddle's tensors, layers, optimizers, schedulers and `GradScaler` in a checkpoint."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy
import paddle
from paddle.optimizer import LBFGS, Optimizer
from paddle.optimizer.lr import LRScheduler

from thinc_shims.arrays import aligned_copy
from thinc_shims.checkpoint.framework_objects import (
    FrameworkModel,
    Shapes,
    StateDict,
    Stateful,
    check_groups,
    guests,
    held,
)
from thinc_shims.checkpoint.plan import Child, Part, RestorePlan
from thinc_shims.checkpoint.records import Record
from thinc_shims.checkpoint.tensors import FrameworkSavers, is_data, made
from thinc_shims.devices import moved
from thinc_shims.errors import ShimError
from thinc_shims.hosting.host import Host

from . import _compat
from .tensors import assign, gpu_id_of, to_tensor, value_of


class _OptimizerState(Stateful):
    """An optimizer's state by position. The names in its `state_dict` differ between runs."""

    obj: Optimizer

    def children(self) -> Iterator[Child]:
        yield from (Child("scheduler", each) for each in held(self.obj, LRScheduler))

    def settings(self) -> dict[str, Any]:
        has_scheduler = bool(held(self.obj, LRScheduler))
        return {**_compat.optimizer_switches(self.obj), "scheduler": has_scheduler}

    def _shapes(self) -> Shapes:
        return [[tuple(x.shape) for x in group] for group in _compat.parameter_groups(self.obj)]

    def _weights(self) -> list[paddle.Tensor]:
        return [weight for group in _compat.parameter_groups(self.obj) for weight in group]

    def get_state(self) -> Any:
        optimizer = self.obj
        if _compat.UNAPPLIED_STATE.require(optimizer) and not _compat.ACCUMULATORS.require(
            optimizer
        ):
            raise ShimError(
                f"Can't save {self.path!r}: what set_state_dict gave it is waiting for its first "
                "step. Take that step first."
            )
        masters = [_compat.MASTERS.require(optimizer).get(x.name) for x in self._weights()]
        pairs = zip(self._weights(), masters, strict=True)
        names = [(weight if master is None else master).name for weight, master in pairs]
        tables = _compat.ACCUMULATORS.require(optimizer).items()
        return {
            "shapes": self._shapes(),
            "rate": None if held(optimizer, LRScheduler) else optimizer.get_lr(),
            "masters": masters,
            "accumulators": [{kind: x[name] for kind, x in tables if name in x} for name in names],
            "history": dict(optimizer.state) if isinstance(optimizer, LBFGS) else None,
        }

    def plan_state(self, state: Any, plan: RestorePlan) -> None:
        optimizer = self.obj
        check_groups(self.path, state["shapes"], self._shapes())
        masters: dict[str, paddle.Tensor] = {}
        accumulators: dict[str, dict[str, paddle.Tensor]] = {}
        each = zip(self._weights(), state["masters"], state["accumulators"], strict=True)
        for weight, master, tensors in each:
            name = weight.name
            if master is not None:
                masters[name] = _named(master.made(weight), name, "fp32_master")
                name = masters[name].name
            for kind, saved in tensors.items():
                # Paddle keeps the powers of Adam's betas on the CPU.
                like = None if "pow_acc" in kind and saved.array.shape == (1,) else weight
                accumulators.setdefault(kind, {})[name] = _named(saved.made(like), name, kind)
        plan.change(_compat.state_setter(optimizer), masters, accumulators)
        if state["rate"] is not None:
            plan.change(optimizer.set_lr, float(state["rate"]))
        if isinstance(optimizer, LBFGS):
            plan.change(optimizer.state.clear)
            plan.change(optimizer.state.update, made(state["history"], self._weights()[0]))


def _named(tensor: paddle.Tensor, owner: str, kind: str) -> paddle.Tensor:
    tensor.name = f"{owner}_{kind}_0"  # This is the name that Paddle would have given it.
    return tensor


class _SchedulerState(StateDict):
    """A scheduler's attributes. Its own `state_dict` may lack some, such as a restart's period."""

    def children(self) -> Iterator[Child]:
        yield from (Child(str(i), x) for i, x in enumerate(held(self.obj, LRScheduler)))

    def state_dict(self) -> dict[str, Any]:
        state = self.obj.state_dict()
        found = {key: x for key, x in vars(self.obj).items() if is_data(x) and key[0] != "_"}
        return {"state_dict": state, "attributes": found}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with warnings.catch_warnings():  # LinearWarmup says this of its own state dict.
            warnings.filterwarnings("ignore", "There are some unused values")
            self.obj.set_state_dict(state["state_dict"])
        vars(self.obj).update(state["attributes"])


class _ScalerState(StateDict):
    def settings(self) -> dict[str, Any]:
        return {"enable": self.obj.is_enable()}


def _is_known(optimizer: Optimizer) -> bool:
    """Tell whether it is one of `paddle.optimizer`. Those of `incubate` keep state elsewhere."""
    modules = [cls.__module__ for cls in type(optimizer).__mro__]
    return all(x.startswith("paddle.optimizer.") for x in modules if x.startswith("paddle."))


class PaddleSavers(FrameworkSavers):
    def part(self, child: Child, path: str) -> Part | None:
        obj = child.obj
        if isinstance(obj, paddle.nn.Layer):
            hosts = [x for x in obj.sublayers(include_self=True) if isinstance(x, Host)]
            return FrameworkModel(obj, path, guests(hosts))
        if isinstance(obj, Optimizer) and _is_known(obj):
            return _OptimizerState(obj, path)
        if isinstance(obj, LRScheduler):
            return _SchedulerState(obj, path)
        return _ScalerState(obj, path) if isinstance(obj, paddle.amp.GradScaler) else None

    def is_tensor(self, obj: Any) -> bool:
        return isinstance(obj, paddle.Tensor) and obj.is_dense()

    def is_variable(self, tensor: paddle.Tensor) -> bool:
        return tensor.is_leaf

    to_array = staticmethod(value_of)

    def traits(self, tensor: paddle.Tensor) -> Record:
        return {"stop_gradient": tensor.stop_gradient or not tensor.is_leaf}

    def to_tensor(self, array: numpy.ndarray, traits: Record, like: Any) -> paddle.Tensor:
        tensor = to_tensor(moved(array, None if like is None else gpu_id_of(like)))
        tensor.stop_gradient = traits["stop_gradient"]
        return tensor

    def assign(self, variable: paddle.Tensor, array: numpy.ndarray) -> None:
        assign(variable, aligned_copy(array))


SAVERS = PaddleSavers()
