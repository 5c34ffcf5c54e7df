"""Copying and pickling layers.

Tensors are packed as arrays, and a `to_static` function without its programs, which pickle refuses.
"""

import weakref
from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn
from paddle.base.framework import EagerParamBase
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.jit.pir_translated_layer import PirTranslatedLayer
from paddle.static import BuildStrategy

from thinc_shims.arrays import Array, aligned_copy
from thinc_shims.backend.pickling import PickleRules
from thinc_shims.errors import ShimError

from . import tensors


class PaddleRules(PickleRules):
    def is_variable(self, obj: Any) -> bool:
        return isinstance(obj, paddle.Tensor)

    def split(self, obj: Any) -> tuple[Callable[..., Any], tuple, dict[str, Any]] | None:
        if isinstance(obj, PirTranslatedLayer):
            raise ShimError(
                "A layer from paddle.jit.load can't be copied or pickled. Load it again, and "
                "move the weights over with to_bytes and from_bytes."
            )
        if not isinstance(obj, nn.Layer) or type(obj).__setstate__ is not nn.Layer.__setstate__:
            return None
        state = dict(obj.__getstate__())
        if "_flat_weight" in state:  # A second copy of an RNN's weights, which only cuDNN reads.
            state["_flat_weight"] = []
        return object.__new__, (type(obj),), state

    def reduce(self, obj: Any) -> Any:
        if isinstance(obj, StaticFunction):
            parts = (obj._dygraph_function, obj._input_spec, obj._kwargs, obj._patched_name)
            return _static_function, (type(obj), obj.class_instance, *parts)
        if isinstance(obj, BuildStrategy):
            names = [k for k, v in vars(BuildStrategy).items() if getattr(v, "fset", None)]
            return _build_strategy, ({name: getattr(obj, name) for name in names},)
        if not isinstance(obj, paddle.Tensor):
            return None
        array = tensors.to_array(obj) if obj._is_initialized() or 0 in obj.shape else None
        if array is None:
            return _unset, (obj.dtype,)
        if not isinstance(obj, EagerParamBase):
            return _tensor, (array, obj.stop_gradient or not obj.is_leaf, None)
        attributes = {**vars(obj), "_init_func": None, "_init_op_creator": None}
        return _tensor, (array, obj.stop_gradient, attributes)


def _tensor(array: Array, stop_gradient: bool, attributes: dict[str, Any] | None) -> paddle.Tensor:
    """Under a new name, because a static program takes tensors of one name to be one tensor."""
    tensor = tensors.to_tensor(aligned_copy(array))
    if attributes is not None:
        tensor = EagerParamBase.from_tensor(tensor)
        vars(tensor).update(attributes)
    tensor.stop_gradient = stop_gradient
    return tensor


def _unset(dtype: Any) -> paddle.Tensor:
    kinds, name = paddle.base.core.VarDesc.VarType, paddle.utils.unique_name.generate("unset")
    dtype = paddle.base.framework.convert_to_proto_type(dtype)
    return paddle.base.core.eager.Tensor(dtype, [], name, kinds.DENSE_TENSOR, False)


def _build_strategy(settings: dict[str, Any]) -> BuildStrategy:
    strategy = BuildStrategy()
    for name, value in settings.items():
        if getattr(strategy, name) != value:
            setattr(strategy, name, value)
    return strategy


def _static_function(
    kind: Any, layer: Any, function: Any, input_spec: Any, options: dict, name: str | None
) -> StaticFunction:
    static = kind(function, input_spec, **options)
    static._class_instance = None if layer is None else weakref.ref(layer)
    static._patched_name = name
    return static
