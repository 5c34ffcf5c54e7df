"""A Thinc model as a `paddle.nn.Layer`."""

from collections.abc import Sequence
from typing import Any

import paddle

from thinc_shims.arrays import aligned_copy
from thinc_shims.devices import moved
from thinc_shims.errors import ShimError
from thinc_shims.hosting.calls import NOT_EXPORTABLE, SECOND_DERIVATIVE, HostCall
from thinc_shims.hosting.guest import Guest, GuestPass
from thinc_shims.hosting.host import TableStore, free_name
from thinc_shims.hosting.replay import PassId
from thinc_shims.interrupts import uninterrupted

from . import _compat
from .autograd import refuse_second_backward
from .tensors import assign, gpu_id_of, to_array, to_tensor


def _current_gpu() -> int | None:
    return gpu_id_of(paddle.zeros([1]))


def _outputs(done: GuestPass, tensors: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
    device = gpu_id_of(tensors[0]) if tensors else _current_gpu()
    return [to_tensor(moved(array, device)) for array in done.take_outputs()]


def _pass_id() -> PassId:
    """Identify a pass by the state of Paddle's generator, which `recompute` restores."""
    states = [state.__getstate__() for state in paddle.get_rng_state()]
    return PassId(hash(tuple([(*x[1:3], *x[3]) for x in states])), "paddle", _advance)


def _advance() -> None:
    paddle.rand([1])


class _Hosted(paddle.autograd.PyLayer):
    """The node that joins a finished pass of the guest to Paddle's graph."""

    @staticmethod
    def forward(ctx: Any, done: GuestPass, *tensors: paddle.Tensor) -> tuple:
        outputs = _outputs(done, tensors)
        ctx.mark_non_differentiable(*[x for x in outputs if not x.is_floating_point()])
        ctx.set_materialize_grads(False)
        ctx.done, ctx.sources = done, tensors
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: paddle.Tensor | None) -> tuple:
        creates_graph = paddle.is_grad_enabled()
        found = ctx.done.backward([x if x is None else to_array(x) for x in gradients], again=True)
        pairs = zip(found, ctx.sources, strict=True)
        results = [x if x is None else to_tensor(moved(x, gpu_id_of(like))) for x, like in pairs]
        if creates_graph:  # A constant would pass for a second derivative of zero.
            sources = [x for x in (*ctx.sources, *gradients) if x is not None]
            results = [x if x is None else _Final.apply(x, *sources) for x in results]
        return tuple(results)


class _Final(paddle.autograd.PyLayer):
    """A gradient that refuses to be differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: paddle.Tensor, *sources: paddle.Tensor) -> paddle.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: paddle.Tensor) -> tuple:
        raise ShimError(SECOND_DERIVATIVE)


class ThincLayer(_compat.HostLayer):
    """The layer that `as_paddle` returns."""

    def __init__(self, guest: Guest) -> None:
        super().__init__()
        guest.warn_of_constraints("when the model is next run, read or saved after a step")
        self._guest = guest
        self._names: list[str] = []
        for weight in guest.weights:
            name = free_name(self, weight)
            self._names.append(name)
            tensor = to_tensor(aligned_copy(moved(weight.read(), _current_gpu())))
            if weight.kind == "buffer":
                self.register_buffer(name, tensor)
            else:
                parameter = _compat.as_parameter(tensor, trainable=weight.kind == "trainable")
                self.add_parameter(name, parameter)
        self._joined()

    def _store(self) -> TableStore:
        return TableStore(self._names, self._tables(), to_array, assign)

    # With *args alone, to_static would complain of the signature and hide the real reason.
    def forward(self, first: Any = Ellipsis, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(args if first is Ellipsis else (first, *args), kwargs)

    @paddle.jit.not_to_static
    def _run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not paddle.in_dynamic_mode():
            raise ShimError(NOT_EXPORTABLE)
        guest = self._joined()
        call, inputs = HostCall.of(
            args, kwargs, lambda x: isinstance(x, paddle.Tensor), self.training
        )
        guest.constrain()
        weights = [getattr(self, name) for name in self._names]
        if not guest.host_owns:
            weights = [paddle.to_tensor(0.0, stop_gradient=not guest.can_train())]
        tensors = [*inputs, *weights]
        wanted = [not x.stop_gradient and x.is_floating_point() for x in tensors]
        records = paddle.is_grad_enabled() and any(wanted)
        arrays, pass_id = [to_array(x) for x in tensors], _pass_id() if self.training else None
        done = guest.forward(call, arrays, wanted if records else None, pass_id=pass_id)
        with uninterrupted():
            for index, array in done.statistics.items():
                to_array(weights[index])[...] = moved(array, gpu_id_of(weights[index]))
        if not records:
            return done.treedef.unflatten(_outputs(done, tensors))
        outputs = _Hosted.apply(done, *tensors)
        refuse_second_backward(outputs, done)
        return done.treedef.unflatten(outputs)

    def __getstate__(self) -> dict[str, Any]:
        self._guest.follow()
        return super().__getstate__()

    def extra_repr(self) -> str:
        return self._guest.model.name


HOST = ThincLayer
