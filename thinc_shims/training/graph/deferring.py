"""Hooks on a layer that was restored before it was built. Each takes itself off when it has run."""

import functools
from collections.abc import Callable
from typing import Any

from thinc.model import Model

from ...errors import ShimError
from ...shims.shim import FrameworkShim
from .. import randomness


def keep_through_initialize(node: Model) -> None:
    """Thinc's `initialize` makes new weights whether a layer has any or not."""
    node.init = functools.partial(_initialize, _own_init(node))


def _own_init(node: Model) -> Callable:
    init = node.init
    return (
        init.args[0] if isinstance(init, functools.partial) and init.func is _initialize else init
    )


def _initialize(init: Callable, model: Model, X: Any = None, Y: Any = None) -> Any:
    hooks = [(node, node.init) for node in model.walk()]
    params = [(node, name) for node in model.walk() for name in node.param_names]
    kept = {(node, name): node.get_param(name) for node, name in params if node.has_param(name)}
    # What is drawn for weights that are thrown away must not move the restored streams on.
    streams = randomness.of_process() if len(kept) == len(params) else None
    for node, _ in hooks:
        node.init = _own_init(node)
    for (node, name), value in kept.items():
        node.set_param(name, value.copy())  # An initializer may work in place.
    try:
        result = init(model, X=X, Y=Y)
        for node, _ in hooks:
            if isinstance(node._func, WhenBuilt):
                node._func.finish(node)
        return result
    except BaseException:
        for node, hook in hooks:
            node.init = hook
        raise
    finally:
        for (node, name), value in kept.items():
            node.set_param(name, value)
        if streams is not None:
            randomness.set_process(streams)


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
        if self._shim._initializing:  # Which ends by putting the statistics back, so wait for that.
            return self._forward(model, X, is_train=is_train)
        streams = randomness.of_process()
        self._forward(model, X, is_train=False)
        self.finish(model)
        randomness.set_process(streams)
        return self._forward(model, X, is_train=is_train)

    def finish(self, node: Model) -> None:
        if self._shim in node.shims and not self._shim.backend.is_lazy():
            self._action()
            self.cancel(node)
