"""A Thinc model as a function of flat lists of arrays, which is what every host calls."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy
from thinc.backends import use_ops
from thinc.model import Model
from thinc.types import ArgsKwargs
from thinc.util import is_xp_array

from thinc_shims import _thinc
from thinc_shims.arrays import (
    FLOAT32,
    Array,
    address_of,
    aligned_copy,
    for_thinc,
    is_adoptable,
    is_float,
    writable_view,
)
from thinc_shims.backend.effects import undone
from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through
from thinc_shims.interrupts import guarded, interruptible, uninterrupted
from thinc_shims.layers import converters, wrapper
from thinc_shims.pytree import TreeDef
from thinc_shims.shims.shim import EVALUATING, FrameworkShim
from thinc_shims.tree import (
    NativeWeight,
    Weight,
    nodes,
    wrapped_in,
    wrapped_models,
)

from .calls import HostCall, flatten_outputs
from .checks import check_free, check_ready
from .ownership import Ownership, Store, constraint_of, hosted_weights
from .replay import PassId, ReplayLog
from .shapes import ArraySpec, OutputShapes, OutputSpecs, describe_arrays

WeightsOwner = Literal["host", "thinc"]

_AS_IT_IS = contextlib.nullcontext()

# A compiler may fold a small gradient into a constant of its program, which a host must not change.
_MAX_FOLDED_BYTES = 2**17


class Guest:
    """A Thinc model inside a host.

    The host's weights are `weights`, or with owner="thinc" one anchor that is never read.

    A host runs only the part of a backward pass that leads to something it trains. The anchor
    gives it a reason to run ours.
    """

    ownership: Ownership | None = None

    def __init__(self, model: Model, owner: str, output_shape: Any = None) -> None:
        if owner not in ("host", "thinc"):
            raise ShimError(f'owner must be "host" or "thinc", not {owner!r}.')
        check_ready(model, owner == "host")
        self.shapes = OutputShapes(output_shape)
        check_free(model)
        self.model, self.host_owns = model, owner == "host"
        self.is_released = False

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "ownership": None}
        state.pop("_replays", None)
        return state

    @functools.cached_property
    def _replays(self) -> ReplayLog:
        return ReplayLog(self.model)

    @property
    def weights(self) -> list[Weight]:
        if self.ownership is not None:
            return self.ownership.weights
        return hosted_weights(self.model) if self.host_owns else []

    @property
    def shims(self) -> list[FrameworkShim]:
        return [each.shim for each in wrapped_models(self.model)]

    def can_train(self) -> bool:
        """Tell whether a backward pass may give one of the model's weights a gradient."""
        for prefix, node in nodes(self.model):
            ours = [each.shim for each in wrapped_in(prefix, node)]
            own = (NativeWeight(name, node, name) for name in node.param_names)
            if len(ours) < len(node.shims) or any(x.kind == "trainable" for x in own):
                return True
            if any(x.weights.trainable and not x.weights.settings.stop_gradient for x in ours):
                return True
        return False

    def join(self, host: Any, store: Callable[[], Store | None]) -> None:
        """Make `host` the owner, if it isn't yet. A copy of a host joins on its first use."""
        if self.host_owns and self.ownership is None and not self.is_released:
            with uninterrupted():
                check_free(self.model)
                self.ownership = Ownership(self.model, host, store())

    def release(self) -> Model:
        with uninterrupted():
            if self.ownership is not None:
                self.ownership.release()
            self.is_released = True
        return self.model

    def follow(self) -> Model:
        if self.ownership is not None:
            self.ownership.follow()
        return self.model

    def constrain(self) -> None:
        """Apply the constraints that a step has made due, before the host reads its weights."""
        if self.ownership is not None:
            self.ownership.constrain()

    def warn_of_constraints(self, when: str) -> None:
        for weight in self.weights:
            if constraint_of(weight) is not None:
                warnings.warn(
                    f"{weight.path!r} has a constraint, which this host's optimizers don't know. "
                    f"It is applied {when}.",
                    stacklevel=5,
                )

    def warn_of_modes(self) -> None:
        if self.ownership is not None and any(x.has_switched for x in self.ownership.holds):
            warnings.warn(
                f"A model in {self.model.name!r} has a train method that may change its weights, "
                "so it has left evaluation mode until release(). Weights that are saved or loaded "
                "meanwhile are those of training mode. Call its train() first to accept this.",
                stacklevel=4,
            )

    @contextlib.contextmanager
    def running(self, evaluating: bool) -> Iterator[None]:
        if self.is_released or (self.ownership is not None and self.ownership.is_released):
            raise ShimError(f"The host has released {self.model.name!r}. Host the model again.")
        token = EVALUATING.set(evaluating)
        try:
            with _AS_IT_IS if self.ownership is None else self.ownership.busy():
                yield
        except BaseException:
            self.rest()
            raise
        finally:
            EVALUATING.reset(token)

    def with_ops(self) -> contextlib.AbstractContextManager[Any]:
        """Make a GPU model's ops the current ones, which a host's own threads don't inherit.

        Under `set_gpu_allocator("pytorch")`, CuPy would otherwise be given the host's memory.
        """
        return use_ops("cupy") if self.model.ops.name == "cupy" else _AS_IT_IS

    def forward(
        self,
        call: HostCall,
        arrays: Sequence[Array | None],
        wanted: Sequence[bool] | None,
        temporary: bool = False,
        pass_id: PassId | None = None,
    ) -> "GuestPass":
        """Run on the inputs and then the weights, of which None leaves the model's own.

        wanted: For each array, whether the host may ask for its gradient. None for no backward.
        pass_id: From a host that may recompute this pass.
        """
        ownership, evaluating = self.ownership, wanted is not None and not call.training
        with guarded(), self.with_ops():
            if ownership is not None and ownership.holds and (call.training or evaluating):
                ownership.hold_modes()
            with self.running(evaluating):
                if ownership is not None:
                    ownership.borrow(arrays[call.size :], temporary)
                    self._check_unfrozen((wanted or ())[call.size :])
                X = call.unflatten(arrays, self.model.ops.xp)
                with _AS_IT_IS if pass_id is None else self._replays.running(pass_id):
                    Y, backprop = _interruptibly(self.model, X, call.training)
                done = GuestPass(
                    self, call, arrays, Y, None if wanted is None else backprop, wanted or ()
                )
                if ownership is not None and ownership.store is not None:
                    done.statistics = ownership.statistics()
            # A switch of mode before the backward pass must not merge borrowed weights.
            if wanted is None or (ownership is not None and ownership.holds):
                self.rest()
        return done

    def output_specs(self, call: HostCall, inputs: Sequence[ArraySpec]) -> OutputSpecs:
        """Find the shapes of the outputs, for a host that traces."""
        return self.shapes.of(inputs, functools.partial(self._try, call))

    def _try(self, call: HostCall, arrays: list[Array]) -> tuple[list[Array], TreeDef]:
        with self.with_ops(), self.running(False), contextlib.ExitStack() as stack:
            for shim in self.shims:
                stack.enter_context(undone(shim.weights.backend))
                stack.enter_context(shim.weights.internals.on_trial())
            try:
                Y = self.model.predict(call.unflatten(arrays, self.model.ops.xp))
            except Exception as error:
                if passes_through(error):
                    raise
                raise ShimError(
                    f"Can't infer the output shapes of {self.model.name!r}: it failed on ones of "
                    f"{describe_arrays(arrays)}. If it takes these shapes, declare what it returns "
                    f"with output_shape.\n{type(error).__name__}: {error}"
                ) from error
        return flatten_outputs(Y)

    def rest(self) -> None:
        """Give a model that holds its own weights those back, once a pass is over."""
        if self.ownership is not None and self.ownership.store is None:
            self.ownership.follow()

    def _check_unfrozen(self, wanted: Sequence[bool]) -> None:
        for weight, is_wanted in zip(self.weights, wanted, strict=False):
            if is_wanted and weight.kind != "trainable":
                raise ShimError(
                    f"The host trains {weight.path!r}, but it is frozen in the wrapped model, "
                    "which gives no gradient for it. Freeze it in the host too, or unfreeze it "
                    "in the model."
                )


def _interruptibly(function: Callable[..., Any], *args: Any) -> Any:
    with interruptible():
        return function(*args)


class GuestPass:
    """One forward pass of a guest, and its backward pass if that is wanted."""

    def __init__(
        self,
        guest: Guest,
        call: HostCall,
        arrays: Sequence[Array | None],
        Y: Any,
        backprop: Callable[[Any], Any] | None,
        wanted: Sequence[bool],
    ) -> None:
        self.guest, self.call, self.backprop, self.wanted = guest, call, backprop, wanted
        outputs, self.treedef = flatten_outputs(Y)
        # These are copies, because a backprop may read the output and the host may change it.
        self.outputs = [aligned_copy(x, FLOAT32 if is_float(x.dtype) else None) for x in outputs]
        self.statistics: dict[int, Array] = {}
        self._shapes = [(x.shape, x.dtype) for x in self.outputs]
        self._given = [None if x is None else (x.shape, x.dtype) for x in arrays]
        self._native = {x: x.read() for x in guest.weights if isinstance(x, NativeWeight)}

    def take_outputs(self) -> list[Array]:
        outputs, self.outputs = self.outputs, []
        return outputs

    def zeros(self, index: int) -> Array:
        """Make a gradient of zeros, for a host that must have one for an array that has none."""
        shape, dtype = self._given[index] or ((), FLOAT32)
        with self.guest.with_ops():
            return self.guest.model.ops.xp.zeros(shape, dtype)

    def take_promised(self, promised: OutputSpecs) -> list[Array]:
        """Take the outputs, which must be those that the host's graph was built for."""
        return promised.conform(self.take_outputs(), self.treedef, self.guest.model.name)

    def backward(self, gradients: Sequence[Array | None], again: bool = False) -> list[Any]:
        """Return, for each of the forward's arrays, None or a gradient for the host to keep.

        again: The host may call this once more.
        """
        with self.guest.with_ops():
            return self._backward(gradients, again)

    def _backward(self, gradients: Sequence[Array | None], again: bool) -> list[Any]:
        guest, size = self.guest, self.call.size
        assert self.backprop is not None
        with guarded():
            with guest.running(not self.call.training):
                with self._rewound(), self._retaining(again):
                    dX, d_weights = self._pull(self.backprop, gradients)
                if guest.ownership is not None:
                    guest.ownership.expect_step(d_weights, self.wanted[size:])
            guest.rest()
        found = self._d_inputs(dX) + (d_weights if guest.host_owns else [numpy.zeros((), FLOAT32)])
        results: list[Array | None] = [None] * len(self._given)
        taken: set[int] = set()
        for index, (gradient, given) in enumerate(zip(found, self._given, strict=False)):
            if gradient is None or given is None or not self.wanted[index]:
                continue
            if index >= size and gradient.nbytes > _MAX_FOLDED_BYTES and gradient.dtype == given[1]:
                gradient = writable_view(gradient)
                # A framework may give one tensor as the gradient of two weights.
                if is_adoptable(gradient) and address_of(gradient) not in taken:
                    taken.add(address_of(gradient))
                    results[index] = gradient
                    continue
            results[index] = aligned_copy(gradient, given[1])
        return results

    def _pull(
        self, backprop: Callable[[Any], Any], gradients: Sequence[Array | None]
    ) -> tuple[Any, list[Array | None]]:
        # What the user's own backprops have left stays apart from the host's gradients.
        weights = self.guest.weights
        before = [weight.swap_gradient(None) for weight in weights]
        try:
            dX = _interruptibly(backprop, self._dY(gradients))
        finally:
            d_weights = [x.swap_gradient(y) for x, y in zip(weights, before, strict=True)]
        return dX, d_weights

    def _dY(self, gradients: Sequence[Array | None]) -> Any:
        model = self.guest.model
        xp = model.ops.xp
        # Zeros times an infinite derivative are NaN, but only our own layer is sure to take None.
        takes_none = (
            _thinc.has_forward(model, lambda forward: forward is wrapper.forward)
            and model.attrs["convert_outputs"] is converters.convert_outputs
        )
        arrays = []
        for gradient, (shape, dtype) in zip(gradients, self._shapes, strict=True):
            if gradient is not None and is_float(dtype):
                arrays.append(for_thinc(gradient, xp))
            else:
                arrays.append(None if takes_none else xp.zeros(shape, FLOAT32))
        return self.treedef.unflatten(arrays)

    def _d_inputs(self, dX: Any) -> list[Array | None]:
        size = self.call.size
        if not any(self.wanted[:size]):
            return [None] * size
        if isinstance(dX, ArgsKwargs) and not isinstance(self.call.treedef.skeleton, ArgsKwargs):
            dX = dX.kwargs or dX.args
        found = []
        pairs = self.call.treedef.match(dX, "dX")
        for (name, gradient), given, is_wanted in zip(
            pairs, self._given, self.wanted, strict=False
        ):
            gradient = numpy.asarray(gradient) if isinstance(gradient, numpy.number) else gradient
            if is_wanted and given and (not is_xp_array(gradient) or gradient.shape != given[0]):
                raise ShimError(
                    f"The backprop of {self.guest.model.name!r} gave "
                    f"{getattr(gradient, 'shape', gradient)!r} as {name}, but the host needs a "
                    f"gradient of shape {given[0]}. Return one, or stop that input's gradient."
                )
            found.append(gradient if is_wanted else None)
        return found

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        """Give the native layers the weights of the forward pass, which they may read again.

        Wrapped layers rewind by themselves.
        """
        current = {weight: weight.read() for weight in self._native}
        try:
            for weight, value in self._native.items():
                weight.replace(value)
            yield
        finally:
            for weight, value in current.items():
                weight.replace(value)

    @contextlib.contextmanager
    def _retaining(self, again: bool) -> Iterator[None]:
        shims = [shim for shim in self.guest.shims if not shim.retain_graph] if again else []
        try:
            for shim in shims:
                shim.retain_graph = True
            yield
        finally:
            for shim in shims:
                shim.retain_graph = False
