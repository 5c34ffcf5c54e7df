"""Copying a Keras model attribute by attribute.

Keras's own pickle goes through `get_config`, which for a subclass may be missing or may record
the constructor's defaults, and which separates variables that two models share.
"""

import copyreg
from collections.abc import Callable
from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.models.model import inject_functional_model_class
from keras.src.ops.function import Function, map_graph
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import tracking
from keras.src.utils.backend_utils import DynamicBackend

from thinc_shims.backend.pickling import PickleRules

_CONTAINERS = tuple(kind for name, kind in vars(tracking).items() if name.startswith("Tracked"))
_COMPILED = ("train_function", "test_function", "predict_function")


class KerasRules(PickleRules):
    def is_variable(self, obj: Any) -> bool:
        # Under torch, each layer also lists the parameters inside its variables.
        return isinstance(obj, keras.Variable) or type(obj).__name__ == "Parameter"

    def split(self, obj: Any) -> tuple[Callable[..., Any], tuple, dict[str, Any]] | None:
        if isinstance(obj, keras.Operation):
            # `build` is a closure over the original; `__new__` makes the copy its own.
            state = {key: value for key, value in vars(obj).items() if key != "build"}
            state.update({key: None for key in _COMPILED if key in state})
            # Losses of the last call, which may be tensors of a finished graph.
            state.update({key: [] for key in ("_losses", "_losses_override") if key in state})
            return _new_operation, (type(obj), isinstance(obj, Functional)), state
        if isinstance(obj, KerasSaveable | tracking.Tracker):
            return copyreg._reconstructor, (type(obj), object, None), dict(vars(obj))  # type: ignore[attr-defined]
        return None

    def reduce(self, obj: Any) -> Any:
        if isinstance(obj, DynamicBackend):  # Its __getattr__ recurses until it has its attribute.
            return DynamicBackend, (obj._backend,)
        if not isinstance(obj, _CONTAINERS):
            return None
        # Filled before they get their tracker, which knows the items already.
        items = dict(obj) if isinstance(obj, dict) else list(obj)
        return type(obj), (items,), vars(obj)

    def repair(self, obj: Any) -> None:
        """Work out again what Keras keys by `id`."""
        if isinstance(obj, tracking.Tracker):
            obj.stored_ids = {name: set(map(id, store)) for name, (_, store) in obj.config.items()}
        elif isinstance(obj, Function):
            vars(obj)["_nodes"] = map_graph(obj._inputs, obj._outputs)[0]
        elif isinstance(obj, keras.Optimizer):
            indices = {obj._var_key(x): i for i, x in enumerate(obj._trainable_variables)}
            vars(obj)["_trainable_variables_indices"] = indices


def _new_operation(cls: Any, is_functional: bool) -> Any:
    if is_functional and not issubclass(cls, Functional):
        inject_functional_model_class(cls)  # As the constructor of such a subclass does.
    return (keras.Layer if issubclass(cls, keras.Layer) else keras.Operation).__new__(cls)
