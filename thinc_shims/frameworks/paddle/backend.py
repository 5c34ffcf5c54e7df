"""The backend for `paddle.nn.Layer`."""

import contextlib
import operator
from collections.abc import Collection, Sequence
from itertools import repeat
from typing import Any

import numpy
import paddle
from paddle import nn
from thinc.types import ArgsKwargs

from thinc_shims import devices, pytree
from thinc_shims.arrays import Array, Location, is_float
from thinc_shims.backend import modes
from thinc_shims.backend.builtin import EagerBackend, Mode, VjpFunction
from thinc_shims.backend.contract import Gradients
from thinc_shims.backend.pickling import Picklable
from thinc_shims.backend.runtime import refuse_fork
from thinc_shims.errors import ShimError, no_such_gpu
from thinc_shims.interrupts import guarded, interruptible
from thinc_shims.pytree import FlatInputs

from . import _compat, tensors
from .calling import AS_IT_IS, MODES, PassLock, checked_inputs, in_float32
from .contents import Contents
from .loading import PaddleHooks
from .masks import call_with_mask
from .pickling import PaddleRules
from .static import ProgramCaches
from .tensors import to_array, to_tensor
from .variables import NamedTensor, replace

_grad_of = operator.attrgetter("grad")


class PaddleBackend(EagerBackend):
    """The backend for a layer, whether it is eager, static or loaded."""

    name = "paddle"
    passes_masks = True

    _contents: Contents | None = None
    _home: devices.Device = None  # This is the device of a layer that has no tensors.
    _sparse: frozenset[int] = frozenset()

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._programs = ProgramCaches()

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, nn.Layer)

    @property
    def contents(self) -> Contents:
        if (found := self._contents) is not None and (self.is_checked or found.is_current()):
            return found
        # A pass in another thread may have unfrozen or cast some tensors, and will undo that.
        with guarded(), PassLock.lock:
            if self._contents is None or not self._contents.is_current():
                self._contents = Contents(self.module)
            return self._contents

    # Tensors and variables

    is_tensor = staticmethod(paddle.Tensor.__instancecheck__)

    def copy_in(self, array: numpy.ndarray) -> paddle.Tensor:
        return super().copy_in(array) if tensors.HAS_CUDA else _compat.adopt(array, copy=True)

    def copy_out(self, tensor: paddle.Tensor) -> numpy.ndarray:
        if tensor.dtype == paddle.float32 and tensor.is_dense():
            return tensor.numpy().copy()
        return super().copy_out(tensor)

    def to_tensor(self, array: Array) -> paddle.Tensor:
        return tensors.to_tensor(devices.moved(array, self.gpu_id))

    def to_array(self, tensor: paddle.Tensor) -> Array:
        return tensors.to_array(tensor)

    def watch(self, tensor: paddle.Tensor) -> paddle.Tensor:
        tensor.stop_gradient = not tensors.is_differentiable(tensor)
        return tensor

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        first = self.contents.first_float if is_float(dtype) else None
        if first is not None and first.dtype == paddle.float64:
            return numpy.dtype("float64")
        return super().input_dtype(dtype)

    def variables(self) -> tuple[NamedTensor, ...]:
        return self.contents.named

    def locate(self, handles: Sequence[paddle.Tensor]) -> Location | None:
        with PassLock.lock:
            return tensors.locate(handles)

    def read(self, handle: paddle.Tensor) -> Array:
        with guarded(), PassLock.lock:
            return tensors.value_of(handle)

    def write(self, handle: paddle.Tensor, array: Array) -> None:
        with guarded(), PassLock.lock:
            tensors.assign(handle, array)

    def tie(self, path: str, handle: paddle.Tensor) -> bool:
        replace(self.module, path, handle)
        return True

    def set_frozen(self, handles: Collection[paddle.Tensor], frozen: bool) -> None:
        with guarded(), PassLock.lock:
            for handle in handles:
                handle.stop_gradient = frozen

    def state_hooks(self) -> PaddleHooks:
        return PaddleHooks(self)

    def loaded(self) -> None:
        if self.state_hooks().are_needed(None):
            self._programs = ProgramCaches()  # They have the layers' attributes built in.

    def is_lazy(self) -> bool:
        # Each pass and each load lists the variables, and so finds a lazy layer that was added.
        return (self._contents is None or self._contents.is_lazy) and self.contents.is_lazy

    # Running

    def infer(self, inputs: ArgsKwargs, mode: Mode) -> Any:
        with paddle.no_grad():
            return self._call(inputs if type(inputs) is FlatInputs else self.cloned(inputs), mode)

    def record(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, VjpFunction]:
        watched, is_own = pytree.input_leaves(inputs, self.is_tensor), type(inputs) is FlatInputs
        for tensor in () if is_own else watched:
            if not tensor.is_leaf:
                tensor.retain_grads()
        with AS_IT_IS if paddle.is_grad_enabled() else paddle.enable_grad():
            outputs = self._call(self.cloned(inputs), mode)
        contents, is_used = self.contents, False

        def pullback(
            roots: Sequence[Any], gradients: Sequence[Any], _loss_scale: float, retain_graph: bool
        ) -> Gradients:
            nonlocal is_used
            if is_used and contents.is_static:
                raise ShimError(
                    "A static program frees its graph in the first backprop, even with "
                    "retain_graph=True. Sum the gradients and call it once, or use an eager layer."
                )
            is_used = True
            if not is_own:  # Paddle sums into the gradient that it is given.
                gradients = [None if x is None else x.detach().clone() for x in gradients]
            with PassLock.lock, in_float32(contents.named):
                d_inputs, d_weights = backward(
                    roots, gradients, watched, contents.weights, retain_graph, self._sparse
                )
            found = zip(contents.weights, d_weights, contents.trains, strict=True)
            return d_inputs, [(x, dx) for x, dx, trains in found if dx is not None and trains]

        return outputs, pullback

    def _call(self, inputs: ArgsKwargs, mode: Mode) -> Any:
        if not paddle.in_dynamic_mode():
            raise ShimError("Paddle is in static graph mode. Call paddle.disable_static() first.")
        with PassLock.lock, contextlib.ExitStack() as stack:
            self._prepare(stack, mode.training)
            with interruptible():
                if mode.masked:
                    return call_with_mask(self.module, *inputs.args)
                return self.module(*inputs.args, **inputs.kwargs)

    def _prepare(self, stack: contextlib.ExitStack, training: bool) -> None:
        contents, self.is_checked = self.contents, False
        layers, named, functions = contents.layers, contents.named, contents.functions
        if contents.is_static:
            # Eager layers survive a fork, but a program waits for its executor's threads.
            refuse_fork("A static Paddle program")
        if tensors.HAS_CUDA:  # Tensors that the model makes go to the current device.
            stack.enter_context(paddle.device.device_guard(tensors.place(self.gpu_id)))
        if not (training and self.module.training):
            stack.enter_context(MODES.for_pass(layers, training))
        if (widened := in_float32(named)) is not AS_IT_IS:
            stack.enter_context(widened)
        if contents.needs_guards:
            stack.enter_context(checked_inputs(layers, bool(functions), self._sparse))
        if functions:
            stack.enter_context(self._programs.current(functions, layers, named))

    # Training

    def updating(self) -> contextlib.AbstractContextManager[None]:
        if self.module.training:
            return modes.UNCHANGED_MODES
        return MODES.for_update(self.contents.layers)

    def training_hold(self) -> modes.TrainingHold | None:
        return MODES.hold(self.contents.layers)

    def ask_for_rows(self, handles: Collection[paddle.Tensor]) -> None:
        self._sparse = frozenset(map(id, handles))

    def set_dropout(self, rate: float) -> None:
        for layer, name in self.contents.dropouts:
            vars(layer)[name] = rate

    def evaluating_layers(self) -> list[int]:
        return modes.evaluating(self.contents.layers)

    # Devices

    @property
    def gpu_id(self) -> devices.Device:  # type: ignore[override]
        named = self.variables() if tensors.HAS_CUDA else ()
        return tensors.gpu_id_of(named[0].tensor) if named else self._home

    def to_device(self, gpu_id: int | None) -> None:
        count = tensors.gpu_count()
        if gpu_id is not None and gpu_id >= count:
            raise no_such_gpu(gpu_id, "Paddle", count)
        with guarded(), PassLock.lock:
            for _, tensor, _ in self.variables():
                if tensors.gpu_id_of(tensor) != gpu_id:
                    tensors.point(tensor, devices.moved(tensors.value_of(tensor), gpu_id))
            self._home = gpu_id

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "module": Picklable(self.module, PaddleRules()),
            "_programs": ProgramCaches(),
            "_contents": None,
            "_sparse": frozenset(),
        }


def backward(
    roots: Sequence[paddle.Tensor],
    gradients: Sequence[Any],
    inputs: Sequence[paddle.Tensor],
    weights: Sequence[paddle.Tensor],
    retain_graph: bool,
    sparse: Collection[int] = (),
) -> tuple[list[Any], list[Any]]:
    """Backpropagate, and return a tensor or None for each input, and an array or None per weight.

    The weights whose ids are in `sparse` may get a `RowGradient`. Each tensor's own `grad` stays
    as it was. `paddle.grad` would miss the weights inside `recompute`, which runs its own backward
    pass.
    """
    seeds: dict[int, tuple[paddle.Tensor, paddle.Tensor]] = {}
    for root, gradient in zip(roots, gradients, strict=True):
        if gradient is not None and not root.stop_gradient:
            seed = _like(root, gradient)
            # Paddle refuses a root that comes twice.
            seeds[id(root)] = root, seeds[id(root)][1] + seed if id(root) in seeds else seed
    pairs = list(seeds.values())
    sources = [*inputs, *weights]
    has_gradients = any(map(operator.is_not, map(_grad_of, sources), repeat(None)))
    before = _take(sources) if has_gradients else []
    try:
        if pairs:
            paddle.autograd.backward(*map(list, zip(*pairs, strict=True)), retain_graph)
    finally:
        d_inputs = [None if (dx := x.grad) is None else dx.clone() for x in inputs]
        found = _take(weights, sparse)
        for tensor in inputs:
            tensor.clear_gradient(False)
        for source, gradient in zip(sources, before, strict=False):
            if gradient is not None:
                source.grad = to_tensor(gradient)
    return d_inputs, found


def _like(root: paddle.Tensor, gradient: paddle.Tensor) -> paddle.Tensor:
    return gradient if gradient.dtype == root.dtype else gradient.astype(root.dtype)


def _take(sources: Sequence[paddle.Tensor], sparse: Collection[int] = ()) -> list[Any]:
    """Remove the tensors' gradients, and return them as arrays.

    A PyLayer may give one tensor as two gradients, so all are read first, and those are copied.
    """
    taken: list[Any] = []
    addresses = set()
    for source in sources:
        gradient = source.grad
        if gradient is not None and id(source) in sparse and gradient.is_selected_rows():
            gradient = tensors.rows_of(gradient)
        elif gradient is not None and tensors.is_small(gradient):
            gradient = gradient.numpy()
        elif gradient is not None:
            address, gradient = gradient.is_dense() and gradient.data_ptr(), to_array(gradient)
            gradient = gradient.copy() if address and address in addresses else gradient
            addresses.add(address)
        taken.append(gradient)
    for source, gradient in zip(sources, taken, strict=True):
        if gradient is not None:
            source.clear_gradient(False)  # Paddle ignores set_to_zero as a keyword.
    return taken
