"""The public names for TensorFlow. Importing this file imports no framework."""

from typing import Any

from thinc.types import ArgsKwargs

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.lookup import backend_among, backend_named
from thinc_shims.shims.shim import FrameworkShim

from . import FRAMEWORK


class TensorFlowShim(FrameworkShim):
    def __init__(self, model: Any, config: Any = None, optimizer: Any = None) -> None:
        if model is None:
            backend_named("keras")  # This raises the advice if Keras isn't installed.
        super().__init__(model, config, optimizer)

    def _new_backend(self, module: Any) -> Backend:
        return backend_among(module, type(self).__name__, "keras", "tensorflow")(module)

    def __call__(self, X: ArgsKwargs, is_train: bool) -> Any:
        # Thinc's TensorFlowShim, unlike its others, predicts without returning a callback.
        return self.begin_update(X) if is_train else self.predict(X)


SHIM = TensorFlowShim


def xp2tensorflow(xp_tensor: Any, requires_grad: bool = False, as_variable: bool = False) -> Any:
    """Copy an array to a TensorFlow tensor or variable."""
    tensors = FRAMEWORK.module("tensors")
    return tensors.xp2tensorflow(xp_tensor, requires_grad, as_variable)


def tensorflow2xp(tf_tensor: Any, *, ops: Any = None) -> Any:
    """Copy a TensorFlow tensor to an array, on the device of `ops` or else on its own."""
    return FRAMEWORK.module("tensors").tensorflow2xp(tf_tensor, ops)
