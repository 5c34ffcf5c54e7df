"""Copying and pickling layers.

Tensors are packed as arrays, and a `to_static` function without its programs, which pickle refuses.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn
from paddle.static import BuildStrategy

from thinc_shims.arrays import Array, aligned_copy
from thinc_shims.backend.pickling import PickleRules
from thinc_shims.errors import ShimError

from . import _compat, tensors


class PaddleRules(PickleRules):
    """The rules for Paddle's layers, tensors and static functions."""

    def is_variable(self, obj: Any) -> bool:
        return isinstance(obj, paddle.Tensor)

    def split(self, obj: Any) -> tuple[Callable[..., Any], tuple, dict[str, Any]] | None:
        if isinstance(obj, nn.Layer) and _compat.has_loaded_program([obj]):
            raise ShimError(
                "A layer from paddle.jit.load can't be copied or pickled. Load it again, and "
                "move the weights over with to_bytes and from_bytes."
            )
        if not isinstance(obj, nn.Layer) or type(obj).__setstate__ is not nn.Layer.__setstate__:
            return None
        state = dict(obj.__getstate__())
        if _compat.FLAT_WEIGHTS in state:
            state[_compat.FLAT_WEIGHTS] = []
        return object.__new__, (type(obj),), state

    def reduce(self, obj: Any) -> Any:
        if isinstance(obj, _compat.static_class()):
            parts = _compat.static_parts(obj)
            return _static_function, (type(obj), obj.class_instance, *parts)
        if isinstance(obj, BuildStrategy):
            names = [k for k, v in vars(BuildStrategy).items() if getattr(v, "fset", None)]
            return _build_strategy, ({name: getattr(obj, name) for name in names},)
        if not isinstance(obj, paddle.Tensor):
            return None
        if not (_compat.IS_INITIALIZED.value(obj) or 0 in obj.shape):
            return _unset, (obj.dtype,)
        array = tensors.to_array(obj)
        if not isinstance(obj, nn.Parameter):
            return _tensor, (array, obj.stop_gradient or not obj.is_leaf, None)
        attributes = vars(obj) | dict.fromkeys(_compat.INITIALIZERS)
        return _tensor, (array, obj.stop_gradient, attributes)


def _tensor(array: Array, stop_gradient: bool, attributes: dict[str, Any] | None) -> paddle.Tensor:
    """Rebuild a tensor under a new name, as a static program takes namesakes to be one tensor."""
    tensor = tensors.to_tensor(aligned_copy(array))
    if attributes is not None:
        tensor = _compat.as_parameter(tensor)
        vars(tensor).update(attributes)
    tensor.stop_gradient = stop_gradient
    return tensor


def _unset(dtype: Any) -> paddle.Tensor:
    """Make a tensor that has no value."""
    return nn.Layer().create_tensor(dtype=dtype)


def _build_strategy(settings: dict[str, Any]) -> BuildStrategy:
    strategy = BuildStrategy()
    for name, value in settings.items():
        if getattr(strategy, name) != value:
            setattr(strategy, name, value)
    return strategy


def _static_function(
    kind: Any, layer: Any, function: Any, input_spec: Any, options: dict, name: str | None
) -> Any:
    static = kind(function, input_spec, **options)
    _compat.bind_static(static, layer, name)
    return static
