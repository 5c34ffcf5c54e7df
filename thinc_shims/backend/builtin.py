"""The private half of the contract: all that the core uses of a backend beyond `Backend`.

The built-in backends implement it themselves. One from outside is given an `Adapter`, so the
names here never meet the names of its own members.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy
from thinc.types import ArgsKwargs
from thinc.util import is_xp_array

from thinc_shims import pytree
from thinc_shims.arrays import FLOAT32, Array, Location, aligned_copy, for_thinc
from thinc_shims.devices import device_of, moved
from thinc_shims.framework import Framework, get_framework
from thinc_shims.optimizers.step import locate_arrays
from thinc_shims.pytree import FlatInputs
from thinc_shims.row_gradient import RowGradient
from thinc_shims.strings import DeclaredShape

from .contract import MASKED, Backend, Gradients, Pullback
from .exchange import Exchange, NewArrays
from .hooks import StateHooks
from .modes import UNCHANGED_MODES, TrainingHold

VjpFunction = Callable[[Sequence[Any], Sequence[Any], float, bool], Gradients]
"""A `Pullback` that also takes the loss scale, and whether it may be called again.

The gradients come scaled already. The scale is for any loss that the model adds itself.
"""


class Mode(NamedTuple):
    """The way to run a model on one batch."""

    training: bool
    """Whether dropout is on, and statistics are updated."""

    masked: bool = False
    """Whether the inputs are `(padded, mask)`, to be passed as the model expects them."""


def with_mode(inputs: ArgsKwargs, training: bool) -> tuple[ArgsKwargs, Mode]:
    """Move the mark of a padded batch from the inputs into a `Mode`."""
    if MASKED not in inputs.kwargs:
        return inputs, _TRAINING if training else _INFERENCE
    if type(inputs) is FlatInputs:
        return FlatInputs(inputs.args, {}, inputs.tensors, inputs.forms), Mode(training, True)
    return ArgsKwargs(inputs.args, {}), Mode(training, True)


_TRAINING, _INFERENCE = Mode(True), Mode(False)


class Internals(ABC):
    """The private half of the contract, with defaults that are written on the public half."""

    has_chosen_device: ClassVar[bool] = False
    """Whether the model is on its device already, and should not follow Thinc's."""

    is_trainable: ClassVar[bool] = True
    """Whether the framework can train a model at all."""

    takes_strings: ClassVar[bool] = False
    """Whether the framework has tensors of strings."""

    is_exact_on_trial: ClassVar[bool] = False
    """Whether `on_trial` keeps a GPU from rounding float32 operands to TF32."""

    @property
    @abstractmethod
    def backend(self) -> Backend:
        """The public half."""

    @property
    @abstractmethod
    def framework(self) -> Framework: ...

    is_checked = False
    """Whether the model was just found unchanged, so that no walk over it need be checked again.

    It is set for the start of a pass. The backend clears it before the model's own code runs, and
    the end of each `Turn` does too.
    """

    # Passes

    def check_for_inputs(self) -> None:  # noqa: B027
        """Check the model ahead of a pass, if the types that it takes depend on its weights."""

    def copy_in(self, array: numpy.ndarray) -> Any:
        """Make a tensor of a copy of a C-contiguous array of float32."""
        return self.backend.to_tensor(aligned_copy(array, FLOAT32))

    def copy_out(self, tensor: Any) -> numpy.ndarray:
        """Copy a tensor to a NumPy array that Thinc's layers can take."""
        return for_thinc(self.backend.to_array(tensor), numpy)

    @abstractmethod
    def vjp(self, inputs: ArgsKwargs, training: bool) -> tuple[Any, VjpFunction]:
        """Run the model, and return its outputs and the function that backpropagates to it."""

    def hand_over(self) -> None:
        """Make it safe for the framework and CuPy to use each other's memory within a step."""
        self.backend.fence()

    def on_trial(self) -> contextlib.AbstractContextManager[Any]:
        """Prepare a GPU for runs on inputs of our own making, whose results may be compared."""
        return UNCHANGED_MODES

    def adapts_to(self, error: BaseException) -> bool:
        """Take note of why `vjp` failed, and tell whether it may now succeed."""
        return False

    def backward_request(
        self, request: ArgsKwargs, retain_graph: bool
    ) -> tuple[list[Any], list[Any], bool]:
        """Return the result of `Backend.backward_arguments`, and whether to retain the graph."""
        return *self.backend.backward_arguments(request), retain_graph

    @abstractmethod
    def has_option(self, name: str) -> bool:
        """Tell whether the backend takes an option of `wrap`, as an attribute of that name."""

    def string_inputs(self) -> list[DeclaredShape]:
        """Return the shape of each input that the model declares to be strings."""
        return []

    def scales_loss(self) -> bool:
        """Tell whether a loss scale is of use. It isn't in a type with the range of float32."""
        return True

    # Variables, many at a time or by address

    def read_all(self, handles: Sequence[Any]) -> list[Array]:
        return list(map(self.backend.read, handles))

    def copy_all(self, handles: Sequence[Any]) -> list[Array]:
        return [array.copy() for array in self.read_all(handles)]

    def compact(self) -> None:  # noqa: B027
        """Lay out weights that were given other memory as the framework's kernels want them."""

    def write_all(self, handles: Sequence[Any], arrays: Sequence[Array]) -> None:
        write = self.backend.write
        for handle, array in zip(handles, arrays, strict=True):
            write(handle, array)

    def exchange(self, handles: Sequence[Any]) -> Exchange:
        """Return the way in which the fused step reaches these weights."""
        return (Exchange if self.backend.in_place else NewArrays)(self, handles)

    def locate(self, handles: Sequence[Any]) -> Location | None:
        """Find the variables of a backend that is `in_place`, if the kernel can take them all."""
        return locate_arrays(self.read_all(handles))

    def held_tensors(self, handles: Sequence[Any]) -> list[Any]:
        """Return each variable's held gradient or None, in the form for `locate_gradients`."""
        return list(map(self.backend.held_gradient, handles))

    def drop_held_gradients(self, handles: Sequence[Any]) -> None:
        for handle in handles:
            self.backend.hold_gradient(handle, None)

    def locate_gradients(self, gradients: Sequence[Any]) -> Location | None:
        return None if RowGradient in map(type, gradients) else locate_arrays(gradients)

    def scale_held_gradients(self, factor: float) -> None:
        backend = self.backend
        if backend.keeps_gradients:
            trainable = {id(x): x for _, x, kind in backend.variables() if kind == "trainable"}
            for handle in trainable.values():
                self.scale_held_gradient(handle, factor)

    def updating(self) -> contextlib.AbstractContextManager[Any]:
        """Put the model in the state in which training changes its weights.

        A LoRA layer in evaluation mode has added its adapter to its base weights, for one.
        """
        return UNCHANGED_MODES

    def training_hold(self) -> TrainingHold | None:
        """Return the way to make `updating` last, if a change of mode may change the weights."""
        return None

    def constraint(self, handle: Any) -> Callable[[Any], Any] | None:
        """Return the function that a variable's value goes through after each step."""
        return None

    def awaits_weights(self) -> bool:
        """Tell whether the model is known to have weights that its first pass will make."""
        return self.backend.is_lazy()

    @property
    def can_freeze(self) -> bool:
        """Whether it has a `set_frozen`. Otherwise the core discards a frozen weight's gradient."""
        return type(self).set_frozen is not Internals.set_frozen

    def set_frozen(self, handles: Collection[Any], frozen: bool) -> None:  # noqa: B027
        """Freeze or unfreeze these weights in the framework's own way, if it `can_freeze`."""

    # Sparse tables

    def ask_for_rows(self, handles: Collection[Any]) -> None:  # noqa: B027
        """Name the tables for which the next passes should give a `RowGradient` if they can."""

    def held_rows(self, handle: Any) -> RowGradient | None:
        """Return a variable's held gradient, if that is sparse."""
        return None

    def held_terms(self, handle: Any) -> RowGradient | None:
        """Return a sparse gradient with each row's terms unsummed, since the sum would round."""
        return self.held_rows(handle)

    def hold_rows(self, handle: Any, gradient: RowGradient) -> None:
        """Give a variable this gradient, which stays sparse if the framework allows that."""
        self.backend.hold_gradient(handle, gradient.dense())

    def scale_held_gradient(self, handle: Any, factor: float) -> None:
        if (gradient := self.backend.held_gradient(handle)) is not None:
            self.backend.hold_gradient(handle, gradient * factor)

    def read_rows(self, handle: Any, gradient: RowGradient) -> Array | None:
        """Copy the rows that a gradient lists. Return None if it is of another shape."""
        value = self.backend.read(handle)
        rows = moved(gradient.rows, device_of(value))
        return value[rows] if value.shape == gradient.shape else None

    def write_rows(self, handle: Any, rows: Array, values: Array) -> bool:
        """Change some rows of a float32 table where it lies. Return False if that can't be done."""
        if not self.backend.in_place or (value := self.backend.read(handle)).dtype != FLOAT32:
            return False
        value[rows] = values
        return True

    # Saving and loading

    def state_hooks(self) -> StateHooks:
        """Return the link to the code with which the model saves and loads itself."""
        return StateHooks(self.backend)

    def optional_state(self) -> list[str]:
        """List the keys of the extra state that the first release left out of its data."""
        return []

    def obstacle_to_rebuilding(self) -> str | None:
        """Name the part of the model, if there is one, because of which it has no architecture."""
        return None

    # What a checkpoint holds besides the variables

    def evaluating_layers(self) -> list[int]:
        """List the positions of the layers that the user has put in evaluation mode."""
        return []

    def get_traced_rng(self) -> Any:
        """Return, as plain data, the random state that only the model's traced graphs hold."""
        return None

    def set_traced_rng(self, state: Any) -> None:  # noqa: B027
        """Restore what `get_traced_rng` gave."""

    def rng_warning(self) -> str | None:
        """Explain any random state of the model that can't be saved."""
        return None


class BuiltinBackend(Backend, Internals):
    """The base of this package's backends, whose passes take their `Mode` as an argument."""

    options: ClassVar[tuple[str, ...]] = ()
    """The options of `wrap` that it carries out."""

    @abstractmethod
    def infer(self, inputs: ArgsKwargs, mode: Mode) -> Any:
        """Run the model without recording a graph."""

    @abstractmethod
    def record(self, inputs: ArgsKwargs, mode: Mode) -> tuple[Any, VjpFunction]:
        """Run the model, and return its outputs and the function that backpropagates to it."""

    def build_on(self, inputs: ArgsKwargs, mode: Mode) -> None:
        """Make the variables of a lazy model."""
        self.infer(inputs, mode)

    def apply_constraints(self, handles: Collection[Any]) -> None:
        """Put these variables through their constraints."""
        for handle in handles:
            if (constraint := self.constraint(handle)) is not None:
                self.write(handle, aligned_copy(self.to_array(constraint(handle))))

    # Both halves of the contract, in terms of the above

    @property
    def backend(self) -> Backend:
        return self

    @property
    def framework(self) -> Framework:
        return get_framework(self.name)

    def has_option(self, name: str) -> bool:
        return name in self.options

    @classmethod
    def seed(cls, seed: int) -> None:
        if (rng := get_framework(cls.name).rng) is not None:
            rng.seed(seed)

    def survive_fork(self) -> bool:
        return self.framework.runtime.survive_fork(self)

    def as_array(self, gradient: Any) -> Array:
        if type(gradient) is numpy.ndarray or type(gradient) is RowGradient:
            return gradient
        return gradient if is_xp_array(gradient) else self.to_array(gradient)

    def freeze(self, handle: Any) -> None:
        self.set_frozen([handle], True)

    def predict(self, inputs: ArgsKwargs) -> Any:
        return self.infer(*with_mode(inputs, False))

    def build(self, inputs: ArgsKwargs) -> None:
        self.build_on(*with_mode(inputs, False))

    def vjp(self, inputs: ArgsKwargs, training: bool) -> tuple[Any, VjpFunction]:
        return self.record(*with_mode(inputs, training))

    def forward(self, inputs: ArgsKwargs) -> tuple[Any, Pullback]:
        outputs, pullback = self.vjp(inputs, True)
        return outputs, lambda roots, gradients: pullback(roots, gradients, 1.0, self.retain_graph)


class EagerBackend(BuiltinBackend):
    """The base for frameworks whose tensors change in place and have a `clone` method."""

    in_place = True

    def check_for_inputs(self) -> None:
        self.is_checked = False
        self.variables()
        self.is_checked = True

    def cloned(self, inputs: ArgsKwargs) -> ArgsKwargs:
        """Copy the inputs, so that the model may change them in place and the caller can't."""
        if len(inputs.args) == 1 and not inputs.kwargs and self.is_tensor(inputs.args[0]):
            return ArgsKwargs((inputs.args[0].clone(),), {})
        found, treedef = pytree.flatten(inputs, self.is_tensor)
        copies = {key: tensor.clone() for key, tensor in {id(x): x for x in found}.items()}
        return treedef.unflatten([copies[id(x)] for x in found])

    def backward_request(
        self, request: ArgsKwargs, retain_graph: bool
    ) -> tuple[list[Any], list[Any], bool]:
        """Read the arguments of the framework's `autograd.backward`."""

        def bind(tensors: Any, grad_tensors: Any = None, retain_graph: Any = None) -> Any:
            roots = [tensors] if self.is_tensor(tensors) else list(tensors)
            return roots, grad_tensors, bool(retain_graph)

        roots, gradients, is_asked = bind(*request.args, **request.kwargs)
        if gradients is None:
            gradients = [None] * len(roots)
        elif self.is_tensor(gradients) or len(roots) == 1 != len(gradients):
            gradients = [gradients]
        if len(roots) == len(gradients):
            # A scalar is a loss, and needs no gradient.
            gradients = [
                self.to_tensor(aligned_copy(numpy.ones(tuple(root.shape), FLOAT32)))
                if given is None and set(root.shape) <= {1}
                else given
                for root, given in zip(roots, gradients, strict=True)
            ]
        return roots, list(gradients), retain_graph or is_asked
