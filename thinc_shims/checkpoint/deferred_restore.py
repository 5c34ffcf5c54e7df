"""Hooks on a layer that was restored before it was built. Each takes itself off when it has run."""

import functools
from collections.abc import Callable
from typing import Any, cast

from thinc.model import Model

from thinc_shims import _thinc, rng
from thinc_shims.errors import ShimError
from thinc_shims.shims.shim import FrameworkShim, is_initializing


def keep_through_initialize(node: Model) -> None:
    """Make a layer keep its restored weights through the next `initialize`.

    Thinc's `initialize` makes new weights whether a layer has any or not.
    """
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
    # What is drawn for weights that are thrown away must not advance the restored RNGs.
    state = rng.get_process_state() if len(kept) == len(params) else None
    for node, _ in hooks:
        node.init = _own_init(node)
    for (node, name), value in kept.items():
        node.set_param(name, value.copy())  # An initializer may work in place.
    try:
        result = init(model, X=X, Y=Y)
        for node, _ in hooks:
            if (waiting := DeferredRestore.on(node)) is not None:
                waiting.finish(node)
        return result
    except BaseException:
        for node, hook in hooks:
            node.init = hook
        raise
    finally:
        for (node, name), value in kept.items():
            node.set_param(name, value)
        if state is not None:
            rng.set_process_state(state)


class DeferredRestore:
    """A stand-in for the forward pass of a wrapped model that only a real input can build."""

    def __init__(self, node: Model, shim: FrameworkShim, action: Callable[[], None]) -> None:
        self.cancel(node)
        self.forward, self._shim, self._action = _thinc.forward_of(node), shim, action
        functools.update_wrapper(self, self.forward)  # Thinc validates inputs by its signature.
        _thinc.set_forward(node, self)

    @classmethod
    def on(cls, node: Model) -> "DeferredRestore | None":
        """Return the restore that is waiting for this layer to be built, if there is one."""
        is_waiting = _thinc.has_forward(node, lambda forward: isinstance(forward, cls))
        return cast(DeferredRestore, _thinc.forward_of(node)) if is_waiting else None

    @classmethod
    def cancel(cls, node: Model) -> None:
        if (waiting := cls.on(node)) is not None:
            _thinc.set_forward(node, waiting.forward)

    def __call__(self, model: Model, X: Any, is_train: bool) -> Any:
        if self._shim not in model.shims:
            raise ShimError(
                f"Layer {model.name!r} was copied while restored weights were waiting for it to "
                "be built. Call initialize(X) before you copy it."
            )
        if is_initializing(self._shim):  # That ends by putting the statistics back, so wait.
            return self.forward(model, X, is_train=is_train)
        state = rng.get_process_state()
        self.forward(model, X, is_train=False)
        self.finish(model)
        rng.set_process_state(state)
        return self.forward(model, X, is_train=is_train)

    def finish(self, node: Model) -> None:
        """Apply the restore and remove this hook, if the model has been built."""
        if self._shim in node.shims and not self._shim.backend.is_lazy():
            self._action()
            self.cancel(node)
