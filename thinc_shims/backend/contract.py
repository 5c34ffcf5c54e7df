"""What the shim needs to know about a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy
from thinc.types import ArgsKwargs
from thinc.util import is_xp_array

from thinc_shims import devices
from thinc_shims.arrays import FLOAT32, Array, is_float
from thinc_shims.errors import LoadError, ShimError
from thinc_shims.registry.recipes import recipe_of

Kind = Literal["trainable", "frozen", "buffer", "transient", "rng"]
Variable = tuple[str, Any, Kind]
Gradients = tuple[Sequence[Any], Iterable[tuple[Any, Any]]]
Pullback = Callable[[Sequence[Any], Sequence[Any]], Gradients]

SAVED = ("trainable", "frozen", "buffer")
"""The kinds of variable that files hold."""

MASKED = "thinc_shims_masked"
"""The keyword that marks the inputs as `(padded, mask)`. Saved example inputs hold it too."""

_INT64 = numpy.dtype("int64")


class Backend(ABC):
    """The link between the shim and one model of one framework.

    A framework supplies the abstract methods. The others suit a float32 model on the CPU that
    has all its variables from the start. A *handle* is any object that stands for one variable:
    the same object each time, and in every model that shares the variable.

    The package uses no other members of a subclass than those that are declared here.
    """

    name: ClassVar[str]
    """The framework, as stored in the bytes."""

    in_place: ClassVar[bool] = False
    """Whether the array that `read` returns may be changed to change the variable."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @classmethod
    @abstractmethod
    def accepts(cls, module: Any) -> bool:
        """Tell whether `module` is a model that this backend runs."""

    @abstractmethod
    def is_tensor(self, obj: Any) -> bool: ...

    @abstractmethod
    def to_tensor(self, array: Array) -> Any:
        """Make a tensor of an array that is C-contiguous, aligned and the tensor's to keep."""

    @abstractmethod
    def to_array(self, tensor: Any) -> Array:
        """Return a tensor's value as an array, which may be a view of it."""

    @abstractmethod
    def variables(self) -> Iterable[Variable]:
        """List the path, handle and kind of each variable, a tied one under each of its paths.

        Paths are equal between instances. A "buffer" is saved but not trained; "transient" and
        "rng" state is neither.
        """

    @abstractmethod
    def read(self, handle: Any) -> Array:
        """Return the value of a variable, which may be a view."""

    @abstractmethod
    def write(self, handle: Any, array: Array) -> None:
        """Make `array` the variable's value, leaving the memory of the old value unchanged."""

    @abstractmethod
    def predict(self, inputs: ArgsKwargs) -> Any:
        """Run the model in inference mode."""

    @abstractmethod
    def forward(self, inputs: ArgsKwargs) -> tuple[Any, Pullback]:
        """Run the model in training mode, and return its outputs and their pullback.

        `pullback(outputs, gradients)` gets the output tensors in order, and for each a gradient
        or None. It returns a gradient or None for each input tensor in order, and pairs of
        handle and gradient for the trainable variables that those outputs depend on.

        A backend whose model has dropout or batch statistics adds a parameter `training=True`.
        It gets False from a host that needs gradients in inference mode.
        """

    # Inputs and gradients

    outputs_with_inputs: ClassVar[bool] = True
    """Whether `convert_outputs` is given `(X, Y)`, and not `Y` alone."""

    compiles_shapes = False
    """Whether each new shape of input costs a compilation, so that padding pays."""

    passes_masks: ClassVar[bool] = False
    """Whether `wrap_sequences` adds `thinc_shims_masked=True` to `(padded, mask)`.

    The backend then removes that keyword, and passes the mask as its model expects it.
    """

    retain_graph = False
    """Set by the shim when a pullback may be called again."""

    keeps_gradients: ClassVar[bool] = False
    """Whether the framework sums gradients on its variables, in place of returning them."""

    def held_gradient(self, handle: Any) -> Array | None:
        """Return the gradient that the framework has summed on a variable, or None."""
        raise NotImplementedError

    def hold_gradient(self, handle: Any, array: Array | None) -> None:
        """Replace the gradient that the framework holds on a variable. None removes it."""
        raise NotImplementedError

    def as_array(self, gradient: Any) -> Array:
        """Return a variable's gradient as an array.

        A pullback may give it as a tensor or as an array.
        """
        return gradient if is_xp_array(gradient) else self.to_array(gradient)

    def input_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        """Return the type in which the model takes an array of type `dtype`."""
        if dtype is FLOAT32 or is_float(dtype):
            return FLOAT32
        # Embeddings take int32 and int64 alone. uint8 stays, because models know images by it.
        return _INT64 if dtype.kind in "iu" and dtype.char not in "iB" else dtype

    def watch(self, tensor: Any) -> Any:
        """Mark an input as needing its gradient."""
        return tensor

    def backward_arguments(self, request: ArgsKwargs) -> tuple[list[Any], list[Any]]:
        """Return the tensors and their gradients, from a converter that names them itself."""
        raise ShimError("convert_outputs must give a gradient with the structure of the output.")

    # Training

    def changed(self, handles: Collection[Any]) -> None:  # noqa: B027
        """Take note that the optimizer or `use_params` has given these variables new values."""

    def set_dropout(self, rate: float) -> None:
        raise ShimError(f"The {self.name} backend can't set a dropout rate.")

    @classmethod  # noqa: B027
    def seed(cls, seed: int) -> None:
        """Seed the framework's global random state. `fix_random_seed` calls this."""

    def reseed(self, generator: numpy.random.Generator) -> None:  # noqa: B027
        """Reseed any RNGs that the model itself holds."""

    # Devices and processes

    gpu_id: devices.Device = None
    """The GPU that the variables are on, or None for the CPU."""

    def fence(self) -> None:
        """Make the framework's stream and CuPy's wait for each other.

        DLPack orders the making of a tensor before its use. It doesn't order a write in place,
        or a read before the owner hands the memory out again.
        """
        if devices.HAS_CUPY and (gpu_id := self.gpu_id) is not None:
            devices.synchronize(gpu_id)

    def to_device(self, gpu_id: int | None) -> None:
        """Move the variables to a GPU, or with None to the CPU, keeping their handles."""
        if gpu_id is not None:
            raise ShimError(f"The {self.name} backend doesn't run on a GPU.")

    def survive_fork(self) -> bool:
        """Prepare a process that was forked after the framework ran.

        Return False if it would hang.
        """
        return True

    # Building and saving

    def is_lazy(self) -> bool:
        """Tell whether variables are still to be made by `build`."""
        return False

    def build(self, inputs: ArgsKwargs) -> None:
        """Make the variables of a lazy model."""
        self.predict(inputs)

    def needs_example(self) -> bool:
        """Tell whether a new instance can only be built from example inputs."""
        return self.is_lazy()

    def example(self) -> ArgsKwargs | None:
        """Return arrays that the model itself says it can be built on."""
        return None

    def allocate(self, saved: Mapping[str, Any]) -> None:  # noqa: B027
        """Make lazy variables from the `shape` and `dtype` that are saved under their paths."""

    def tie(self, path: str, handle: Any) -> bool:
        """Put another variable of the model at `path`. Return False if that can't be done."""
        return False

    def freeze(self, handle: Any) -> None:  # noqa: B027
        """Make a variable of a rebuilt model frozen, as it was when it was saved."""

    def extra_state(self) -> dict[str, Any] | None:
        """Return the plain data and tensors, by path, that are saved beside the variables."""
        return None

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore what `extra_state` gave."""
        raise NotImplementedError

    def loaded(self) -> None:  # noqa: B027
        """Take note that saved values have been put into the variables."""

    def recipe(self) -> dict[str, Any] | None:
        """Return what `register` recorded when the model was made."""
        return recipe_of(self.module)

    def architecture(self) -> dict[str, Any] | None:
        """Return JSON data (or bytes) under a "kind", from which `rebuild` makes the model."""
        return None

    @classmethod
    def rebuild(cls, architecture: dict[str, Any]) -> Any:
        """Make a model from what `architecture` gave."""
        raise LoadError(f"The {cls.name} backend can't rebuild {architecture['kind']!r} models.")

    runs_saved_code: ClassVar[bool] = False
    """Whether the architecture is a program, which is stored and run only on request."""

    def packages(self) -> set[str]:
        """Name the top-level packages that must be installed to run the model."""
        return {cls.__module__.partition(".")[0] for cls in type(self.module).__mro__} | {self.name}

    def summary(self) -> str:
        return str(self.module)
