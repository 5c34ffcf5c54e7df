"""The operations that a PyLayer needs on a framework's tensors."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple


class TensorSpec(NamedTuple):
    """The facts about a tensor that are needed to check its gradient or make zeros like it."""

    shape: Any  # None stands for an unknown size or rank.
    dtype: Any
    rest: Any = None  # Whatever else the framework needs.


class TensorOps:
    """The operations that inspect, copy and make the tensors of one framework."""

    def is_tensor(self, obj: Any) -> bool:
        raise NotImplementedError

    def is_argument(self, obj: Any) -> bool:
        """Tell whether `backward` owes this argument a gradient."""
        return self.is_tensor(obj)

    def is_float(self, tensor: Any) -> bool:
        """Tell whether a tensor's type can have a gradient. Complex types can."""
        raise NotImplementedError

    def is_traced(self, tensor: Any) -> bool:
        return False

    def read(self, argument: Any, name: str) -> Any:
        """Return the value of an argument, which may be a variable."""
        return argument

    def detach(self, tensor: Any) -> Any:
        """Make a new tensor with no gradient, which can be changed without changing this one."""
        raise NotImplementedError

    def isolated(self, tensor: Any) -> Any:
        """Make the copy of an argument that `forward` gets."""
        return self.flagged(self.detach(tensor), self.is_trained(tensor))

    def flagged(self, copy: Any, is_trained: bool) -> Any:
        """Make a copy say whether its original needs a gradient, where tensors have such a flag.

        A PyLayer's methods read that flag to skip work.
        """
        return copy

    def is_trained(self, tensor: Any) -> bool:
        """Read the flag that `flagged` sets."""
        return False

    def copy(self, tensor: Any) -> Any:
        """Make a tensor that can be changed without changing this one, but has its gradient."""
        return tensor

    def version(self, tensor: Any) -> int:
        """Return a number that goes up when the tensor is changed in place."""
        return 0

    def spec(self, tensor: Any) -> TensorSpec:
        return TensorSpec(tuple(tensor.shape), tensor.dtype)

    def zeros(self, spec: TensorSpec) -> Any:
        raise NotImplementedError

    def conform(self, gradient: Any, spec: TensorSpec, name: str) -> Any:
        """Put a gradient whose known sizes are right in the form that the framework takes."""
        raise NotImplementedError

    def convert(self, method: Callable) -> Callable:
        """Rewrite the user's method as the compiler that is running would."""
        return method

    def untracked(self, name: str) -> contextlib.AbstractContextManager:
        """Return the context that is held while `forward` runs."""
        return contextlib.nullcontext()
