"""Copying a Keras model attribute by attribute.

Keras's own pickle goes through `get_config`, which for a subclass may be missing or may record
the constructor's defaults, and which separates variables that two models share.
"""

from collections.abc import Callable
from typing import Any

import keras

from thinc_shims.backend.pickling import PickleRules

from . import _compat, members

_COMPILED = ("train_function", "test_function", "predict_function")


class KerasRules(PickleRules):
    """The rules for taking Keras's objects apart."""

    def is_variable(self, obj: Any) -> bool:
        # Under torch, each layer also lists the parameters inside its variables.
        return isinstance(obj, keras.Variable) or type(obj).__name__ == "Parameter"

    def split(self, obj: Any) -> tuple[Callable[..., Any], tuple, dict[str, Any]] | None:
        if isinstance(obj, keras.Operation):
            _compat.require_copying()
            # `build` is a closure over the original; `__new__` makes the copy its own.
            state = {key: value for key, value in vars(obj).items() if key != "build"}
            state.update({key: None for key in _COMPILED if key in state})
            # The losses of the last call may be tensors of a finished graph.
            state.update({key: [] for key in _compat.LOSS_LISTS if key in state})
            return _new_operation, (type(obj), members.is_functional(obj)), state
        if _compat.is_saveable_or_tracker(obj):
            return object.__new__, (type(obj),), dict(vars(obj))
        return None

    def reduce(self, obj: Any) -> Any:
        if not _compat.is_tracked_container(obj):
            return _compat.reduce_backend_switch(obj)
        # A container is filled before it gets its tracker, which knows the items already.
        items = dict(obj) if isinstance(obj, dict) else list(obj)
        return type(obj), (items,), vars(obj)

    def repair(self, obj: Any) -> None:
        _compat.rebuild_id_tables(obj)


def _new_operation(cls: Any, is_functional: bool) -> Any:
    _compat.require_copying()
    if is_functional and not issubclass(cls, keras.Function):
        _compat.make_functional(cls)
    return (keras.Layer if issubclass(cls, keras.Layer) else keras.Operation).__new__(cls)
