"""What a PyLayer needs from a framework."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .call import Call


class Template(NamedTuple):
    """What is remembered of a tensor, to check its gradient or make zeros like it."""

    shape: Any  # None stands for an unknown size or rank.
    dtype: Any
    rest: Any = None  # Whatever else the framework needs.


class Framework:
    """`forward` runs on tensors cut off from the gradient, and `attach` joins its outputs up.

    So `forward` runs once, as ordinary code, and whatever it tells its context is known before
    the framework's custom gradient is set up. Their own contexts each lack something when traced.
    """

    def is_tensor(self, obj: Any) -> bool:
        raise NotImplementedError

    def is_argument(self, obj: Any) -> bool:
        """Whether `backward` owes this argument a gradient."""
        return self.is_tensor(obj)

    def is_float(self, tensor: Any) -> bool:
        """Whether its type can have a gradient. Complex types can."""
        raise NotImplementedError

    def is_traced(self, tensor: Any) -> bool:
        return False

    def read(self, argument: Any, name: str) -> Any:
        """The value of a variable."""
        return argument

    def detach(self, tensor: Any) -> Any:
        """A new tensor with no gradient, which can be changed without changing this one."""
        raise NotImplementedError

    def copy(self, tensor: Any) -> Any:
        """The same with its gradient."""
        return tensor

    def version(self, tensor: Any) -> int:
        """Goes up when the tensor is changed in place."""
        return 0

    def template(self, tensor: Any) -> Template:
        return Template(tuple(tensor.shape), tensor.dtype)

    def zeros(self, template: Template) -> Any:
        raise NotImplementedError

    def conform(self, gradient: Any, template: Template, name: str) -> Any:
        """A gradient whose known sizes are right, in the form that the framework takes."""
        raise NotImplementedError

    def convert(self, method: Callable) -> Callable:
        """The user's method, rewritten as the compiler that is running would rewrite it."""
        return method

    def untracked(self, name: str) -> contextlib.AbstractContextManager:
        """Held while `forward` runs."""
        return contextlib.nullcontext()

    def attach(self, call: "Call", inputs: Sequence, outputs: Sequence, kept: Sequence) -> Sequence:
        """`outputs`, with `call.backward` as the way from their gradients to those of `inputs`."""
        raise NotImplementedError
