"""A Thinc model as a `torch.nn.Module`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from thinc_shims.arrays import Array, aligned_copy
from thinc_shims.devices import device_of
from thinc_shims.errors import ShimError
from thinc_shims.hosting.calls import NOT_BATCHABLE, NOT_EXPORTABLE, SECOND_DERIVATIVE, HostCall
from thinc_shims.hosting.guest import Guest, GuestPass
from thinc_shims.hosting.host import TableStore, free_name
from thinc_shims.hosting.ownership import constraint_of
from thinc_shims.hosting.replay import PassId
from thinc_shims.hosting.residuals import ResidualStore
from thinc_shims.interrupts import uninterrupted

from . import _compat
from .runner import OnTorch, torch_device
from .tensors import to_array, to_tensor

_CPU = torch.device("cpu")

_residuals = ResidualStore()


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, torch.Tensor)


view = to_array


def rebind(tensor: torch.Tensor, array: Array) -> None:
    """Give the tensor the array's memory, and leave its old memory unchanged."""
    with torch.inference_mode(False):
        tensor.data = to_tensor(array, tensor.device)


def mapped(function: Callable[[Array], Array], tensor: torch.Tensor) -> torch.Tensor:
    """Put a tensor through a function of arrays that keeps shapes and types."""
    return to_tensor(function(to_array(tensor)), tensor.device)


def _pass_id() -> PassId:
    """Identify a pass by the state of torch's generator, which `checkpoint` restores."""
    return PassId(hash(torch.get_rng_state().numpy().tobytes()), "torch", _advance)


def _advance() -> None:
    torch.rand((), device=_CPU)


def refuse_export() -> None:
    """Raise an error if `torch.export` or `torch.jit.trace` is running."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise ShimError(NOT_EXPORTABLE)


@torch.compiler.disable(reason="A hosted Thinc model is a Python callback. Use fullgraph=False.")
def run(
    guest: Guest,
    args: tuple,
    kwargs: dict[str, Any],
    weights: Sequence[Any],
    training: bool,
    trainable: Sequence[bool],
) -> tuple[Any, dict[int, torch.Tensor]]:
    """Call the guest on the host's weights, as `HostedCall` describes."""
    refuse_export()
    if _compat.is_in_transform():
        raise ShimError(NOT_BATCHABLE)
    call, inputs = HostCall.of(args, kwargs, is_tensor, training)
    pairs = zip(weights, trainable, strict=True)
    tensors = [*inputs, *(x if is_trainable else x.detach() for x, is_trainable in pairs)]
    if any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise ShimError("A hosted model has no forward-mode derivative. Use backward.")
    wanted = [x.requires_grad for x in tensors]
    records = torch.is_grad_enabled() and any(wanted)
    arrays = [to_array(x) for x in tensors]
    # The backward pass of a torch model inside is one of its own, for which a checkpoint would
    # recompute everything once more. So it gets to drop and recompute the guest's whole pass.
    is_dropped = _compat.is_in_checkpoint() and any(
        isinstance(shim.backend, OnTorch) for shim in guest.shims
    )
    # Such a model must neither be autocast nor borrow inference tensors.
    with torch.inference_mode(False), contextlib.ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if is_dropped:
            stack.enter_context(_saving_plainly())
        pass_id = _pass_id() if training else None
        done = guest.forward(call, arrays, wanted if records else None, pass_id=pass_id)
    device = tensors[0].device if tensors else _CPU
    if records:
        outputs = _Hosted.apply(done, is_dropped, device, *tensors)
    else:
        outputs = [to_tensor(array, device) for array in done.take_outputs()]
    statistics = {i: to_tensor(x, weights[i].device) for i, x in done.statistics.items()}
    return done.treedef.unflatten(outputs), statistics


def _saving_plainly() -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


class _Hosted(torch.autograd.Function):
    """The node that joins a finished pass of the guest to torch's graph."""

    @staticmethod
    def forward(
        ctx: Any, done: GuestPass, is_dropped: bool, device: torch.device, *tensors: torch.Tensor
    ) -> tuple:
        outputs = [to_tensor(array, device) for array in done.take_outputs()]
        ctx.mark_non_differentiable(*[x for x in outputs if not x.is_floating_point()])
        ctx.set_materialize_grads(False)
        size = done.call.size
        # Saving them makes torch free the pass with its graph, and notice a step in between.
        weights = [
            x for x in tensors[size:] if isinstance(x, torch.nn.Parameter) or x.requires_grad
        ]
        # A dropped pass lives as long as its key, which the checkpoint recomputes.
        keys = [torch.from_numpy(_residuals.put_tied(done))] if is_dropped else []
        ctx.save_for_backward(*weights, *keys)
        ctx.is_dropped, ctx.done = is_dropped, None if is_dropped else done
        ctx.inputs = tensors[:size]
        ctx.devices = [x.device for x in tensors]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple:
        weights, again = ctx.saved_tensors, _compat.keeps_graph()
        done, inputs = ctx.done, ctx.inputs
        if ctx.is_dropped:
            *weights, key = weights
            done = _residuals.get(int(key[0]), keep=True)
        if done is None:
            raise ShimError("This graph is freed. Pass retain_graph=True to the first backward.")
        if not again:
            ctx.done = ctx.inputs = None
        found = done.backward([x if x is None else to_array(x) for x in gradients], again)
        results = [
            x if x is None else to_tensor(x, device)
            for x, device in zip(found, ctx.devices, strict=True)
        ]
        # With create_graph, a constant would pass for a second derivative of zero.
        if torch.is_grad_enabled():
            sources = [x for x in (*inputs, *weights, *gradients) if x is not None]
            results = [x if x is None else _Final.apply(x, *sources) for x in results]
        return None, None, None, *results


class _Final(torch.autograd.Function):
    """A gradient that refuses to be differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple:
        raise ShimError(SECOND_DERIVATIVE)


class ThincModule(_compat.HostModule):
    """The module that `as_torch` returns."""

    def __init__(self, guest: Guest) -> None:
        super().__init__()
        guest.warn_of_constraints(
            "after each step of a torch.optim optimizer, and after any other step only when the "
            "model is next run, read or saved"
        )
        self._guest = guest
        self._names: list[str] = []
        for weight in guest.weights:
            name, array = free_name(self, weight), aligned_copy(weight.read())
            self._names.append(name)
            tensor = to_tensor(array, torch_device(device_of(array)))
            if weight.kind == "buffer":
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(
                    name, torch.nn.Parameter(tensor, weight.kind == "trainable")
                )
        self._joined()

    def _store(self) -> TableStore:
        if any(map(constraint_of, self._guest.weights)):
            _constrained_hosts().add(self)
        return TableStore(self._names, self._tables(), to_array, rebind)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        refuse_export()
        return self._forward(args, kwargs)

    @torch.compiler.disable(
        reason="A hosted Thinc model is a Python callback. Use fullgraph=False."
    )
    def _forward(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        guest = self._joined()
        guest.constrain()
        # They are read as attributes, so that parametrizations and pruning apply.
        weights = [getattr(self, name) for name in self._names]
        if not guest.host_owns:
            weights = [torch.zeros((), requires_grad=guest.can_train())]
        outputs, statistics = run(
            guest, args, kwargs, weights, self.training, [True] * len(weights)
        )
        with uninterrupted():
            for index, value in statistics.items():
                weights[index].data.copy_(value)
        return outputs

    def _constrain(self, stepped: set[int]) -> None:
        """Apply the constraints of the parameters that have these ids."""
        if (ownership := self._guest.ownership) is not None:
            found = {index: getattr(self, self._names[index]) for index in ownership.constrained}
            ownership.constrain([index for index, x in found.items() if id(x) in stepped])

    def __getstate__(self) -> dict[str, Any]:
        self._guest.follow()
        return super().__getstate__()

    def __prepare_scriptable__(self) -> None:
        raise ShimError(NOT_EXPORTABLE)

    def extra_repr(self) -> str:
        return self._guest.model.name


@functools.cache
def _constrained_hosts() -> WeakSet[ThincModule]:
    """Return the hosts whose constraints follow each step, and begin to watch for steps."""
    hosts: WeakSet[ThincModule] = WeakSet()

    @torch.compiler.disable
    def after_step(optimizer: torch.optim.Optimizer, *_arguments: Any) -> None:
        if watched := [host for host in hosts if not host._guest.is_released]:
            groups = optimizer.param_groups
            stepped = {id(x) for each in groups for x in each["params"] if x.grad is not None}
            for host in watched:
                host._constrain(stepped)

    register_optimizer_step_post_hook(after_step)
    return hosts


HOST = ThincModule
