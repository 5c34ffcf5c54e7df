"""A pure function and its parameters."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
from thinc.types import ArgsKwargs

from ...errors import ShimError
from ..backend import Kind, Variable
from ..signatures import Same
from . import calling, masks
from .native import JaxModel
from .runner import Values
from .tensors import is_differentiable, is_key
from .trees import Leaf, Tree


class JaxFunction:
    """`apply(params, *inputs)`, with the pytree `params` as its weights.

    `frozen` is a set of paths, such as "encoder" or "encoder.W", under which nothing is trained.
    """

    def __init__(self, apply: Callable[..., Any], params: Any) -> None:
        if not callable(apply):
            raise ShimError(
                f"apply must be a function, not a {type(apply).__name__}. Pass the function "
                "first, and then its params."
            )
        self.apply = _plain(apply)
        self.frozen: set[str] = set()
        self.tree = Tree(params)

    @property
    def params(self) -> Any:
        """The current values. Assign another tree, or an item of this one, to change them."""
        return self.tree.show()

    @params.setter
    def params(self, params: Any) -> None:
        self.tree.assign(params)

    def __repr__(self) -> str:
        return f"JaxFunction({getattr(self.apply, '__qualname__', type(self.apply).__name__)})"


def _plain(apply: Any) -> Any:
    """A module's own method, where it is behind a `jax.jit` or an empty `partial`."""
    inner = inspect.unwrap(apply, stop=inspect.ismethod) if hasattr(apply, "lower") else apply
    if isinstance(inner, functools.partial) and not inner.args and not inner.keywords:
        inner = inner.func
    return inner if inspect.ismethod(inner) else apply


class FunctionBackend(JaxModel):
    module: JaxFunction

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return isinstance(module, JaxFunction)

    def is_weight(self, path: str) -> bool:
        # The variables of a Linen module, behind a function of the user's own.
        return not path.startswith("batch_stats.")

    def variables(self) -> tuple[Variable, ...]:
        self.module.tree.refresh()
        leaves, frozen = self.module.tree.leaves, self.module.frozen
        if leaves is not self._known[0] or frozen != self._known[1]:
            self._known = (leaves, copy.copy(frozen), self._variables(leaves))
        return self._known[2]

    def _variables(self, leaves: dict[str, Leaf]) -> tuple[Variable, ...]:
        frozen = tuple([f"{path}." for path in self.module.frozen])
        for prefix in frozen if leaves else ():
            if prefix[:-1] not in leaves and not any(x.startswith(prefix) for x in leaves):
                raise ShimError(
                    f"Can't freeze {prefix[:-1]!r}: there is no such path. Use a set of paths "
                    f"such as {next(iter(leaves))!r}, or of their first parts."
                )

        def kind(path: str, leaf: Leaf) -> Kind:
            if not is_differentiable(leaf.value) or not self.is_weight(path):
                return "rng" if is_key(leaf.value) else "buffer"
            return "frozen" if f"{path}.".startswith(frozen) else "trainable"

        return (*[(path, x, kind(path, x)) for path, x in leaves.items()], self.stream_variable())

    def value_of(self, handle: Leaf) -> jax.Array:
        return handle.value

    def set_value(self, handle: Leaf, value: jax.Array) -> None:
        if handle is self.stream:
            handle.value = value
        else:
            self.module.tree.write(handle, value)

    def settings(self) -> Hashable:
        return Same(self.module.apply), self.module.tree.fingerprint, self.dropout_rate

    def apply(self, values: Values, inputs: ArgsKwargs, training: bool) -> tuple[Any, None, Values]:
        function = functools.partial(self.module.apply, self.module.tree.filled(values))
        if training and any(not self.is_weight(path) for path in self.module.tree.leaves):
            warnings.warn(
                "A plain function can't update batch_stats. Pass the Linen module's own apply "
                "to JaxWrapper, or use wrap(module.bind(variables)).",
                stacklevel=1,
            )
        inputs = masks.unmarked(function, inputs)
        key, after = self.draw(values, training, calling.takes_key(function, inputs))
        offers = {**calling.flags(training), **dict.fromkeys(calling.KEYS, key)}
        inputs = calling.completed(function, inputs, offers)
        return function(*inputs.args, **inputs.kwargs), None, after

    def freeze(self, handle: Leaf) -> None:
        leaves = self.module.tree.leaves
        self.module.frozen |= {path for path, leaf in leaves.items() if leaf is handle}
