"""A JAX model whose state lies in a pytree of its own, as in Equinox and Haiku."""

from collections.abc import Callable
from typing import Any

from .backend import FunctionBackend, JaxFunction
from .runner import Values
from .trees import ParamTree, by_path

_STATE = "<state>."


class PairTree(ParamTree):
    """The pair `(params, state)`. The params have the paths that they would have alone."""

    def by_path(self, tree: Any) -> dict[str, Any]:
        params, state = tree
        return by_path(params) | {_STATE + path: x for path, x in by_path(state).items()}


class StatefulFunction(JaxFunction):
    """The holder of `params`, which are trained, and of `state`, which a training pass updates."""

    tree_class = PairTree

    def __init__(self, apply: Callable[..., Any], params: Any, state: Any) -> None:
        super().__init__(apply, (params, state))

    @property
    def params(self) -> Any:
        """The current weights. Assign another tree to change them."""
        return self.tree.show()[0]

    @params.setter
    def params(self, params: Any) -> None:
        self.tree.assign((params, self.state))

    @property
    def state(self) -> Any:
        """The current state, or None for a model that has none."""
        return self.tree.show()[1]

    @state.setter
    def state(self, state: Any) -> None:
        self.tree.assign((self.params, state))


class StatefulBackend(FunctionBackend):
    module: StatefulFunction

    def is_weight(self, path: str) -> bool:
        return not path.startswith(_STATE)

    def state_values(self, state: Any) -> Values:
        """Return the arrays of a new state by the ids of the variables that they go to."""
        tree = self.module.tree
        found = tree.by_path((None, state))
        return {id(tree.leaves[path]): x for path, x in found.items() if path in tree.leaves}
