"""The operations that a PyLayer needs on a framework's tensors."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple


class TensorSpec(NamedTuple):
    """What is remembered of a tensor, to check its gradient or make zeros like it."""

    shape: Any  # None stands for an unknown size or rank.
    dtype: Any
    rest: Any = None  # Whatever else the framework needs.


class TensorOps:
    """Inspects, copies and makes the tensors of one framework."""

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

    def spec(self, tensor: Any) -> TensorSpec:
        return TensorSpec(tuple(tensor.shape), tensor.dtype)

    def zeros(self, spec: TensorSpec) -> Any:
        raise NotImplementedError

    def conform(self, gradient: Any, spec: TensorSpec, name: str) -> Any:
        """A gradient whose known sizes are right, in the form that the framework takes."""
        raise NotImplementedError

    def convert(self, method: Callable) -> Callable:
        """The user's method, rewritten as the compiler that is running would rewrite it."""
        return method

    def untracked(self, name: str) -> contextlib.AbstractContextManager:
        """Held while `forward` runs."""
        return contextlib.nullcontext()
