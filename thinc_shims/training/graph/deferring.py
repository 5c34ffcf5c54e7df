"""Hooks on a layer that was restored before it was built. Each takes itself off when it has run."""

import functools
from collections.abc import Callable
from typing import Any

from thinc.model import Model

from ...errors import ShimError
from ...shims.shim import FrameworkShim
from .. import randomness


def keep_through_initialize(node: Model, names: list[str]) -> None:
    """Thinc's `initialize` makes new weights whether a layer has any or not."""
    init = node.init
    if isinstance(init, functools.partial) and init.func is _initialize:
        init = init.args[0]
    node.init = functools.partial(_initialize, init, names)


def _initialize(
    init: Callable, names: list[str], model: Model, X: Any = None, Y: Any = None
) -> Any:
    kept = {name: model.get_param(name) for name in names}
    # What is drawn for weights that are thrown away must not move the restored streams on.
    is_whole = all(node.has_param(name) for node in model.walk() for name in node.param_names)
    streams = randomness.of_process() if is_whole else None
    for name, value in kept.items():
        model.set_param(name, value.copy())  # An initializer may work in place.
    try:
        result = init(model, X=X, Y=Y)
    finally:
        for name, value in kept.items():
            model.set_param(name, value)
        if streams is not None:
            randomness.set_process(streams)
    model.init = init
    return result


class WhenBuilt:
    """Stands in for the forward pass of a wrapped model that only a real input can build."""

    def __init__(self, node: Model, shim: FrameworkShim, action: Callable[[], None]) -> None:
        self.cancel(node)
        self._forward, self._shim, self._action = node._func, shim, action
        functools.update_wrapper(self, node._func)  # Thinc validates inputs by its signature.
        node._func = self

    @classmethod
    def cancel(cls, node: Model) -> None:
        if isinstance(node._func, cls):
            node._func = node._func._forward

    def __call__(self, model: Model, X: Any, is_train: bool) -> Any:
        if self._shim not in model.shims:
            raise ShimError(
                f"Layer {model.name!r} was copied while restored weights were waiting for it to "
                "be built. Call initialize(X) before you copy it."
            )
        streams = randomness.of_process()
        self._forward(model, X, is_train=False)
        randomness.set_process(streams)
        self._action()
        model._func = self._forward
        return self._forward(model, X, is_train=is_train)
