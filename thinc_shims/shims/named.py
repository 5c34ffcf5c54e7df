"""The shim under the name of each framework, with the arguments that Thinc's shims take."""

from collections.abc import Callable
from typing import Any

from thinc.types import ArgsKwargs

from ..errors import ShimError
from .backend import Backend
from .lookup import backend_for, require
from .shim import FrameworkShim


def backend_among(module: Any, taker: str, *frameworks: str) -> type[Backend]:
    """The backend for a module that must be of one of the frameworks."""
    try:
        backend = backend_for(module)
    except ShimError:
        require(frameworks[0])  # If it isn't installed, that is the better thing to say.
        raise
    if backend.name not in frameworks:
        raise ShimError(
            f"{taker} takes a {frameworks[0]} model, but {type(module).__name__} is "
            f"a {backend.name} model. Use wrap, which takes any."
        )
    return backend


class PyTorchShim(FrameworkShim):
    def __init__(
        self,
        model: Any,
        config: Any = None,
        optimizer: Any = None,
        mixed_precision: bool | str = False,
        grad_scaler: Any = None,
        device: Any = None,
        serialize_model: Callable[[Any], bytes] | None = None,
        deserialize_model: Callable[[Any, bytes, Any], Any] | None = None,
    ) -> None:
        require("torch")
        self._configure(mixed_precision, grad_scaler)
        self._device = device
        self._serialize_model = serialize_model
        self._deserialize_model = deserialize_model
        super().__init__(model, config, optimizer)

    def _new_backend(self, module: Any) -> Backend:
        backend: Any = backend_among(module, type(self).__name__, "torch")
        return backend(module, device=self._device)

    @property
    def device(self) -> Any:
        return self.backend.device  # type: ignore[attr-defined]


class TorchScriptShim(PyTorchShim):
    """Saves the program with its weights, and runs the program that it finds in saved data."""

    _trusts_saved_code = True

    def _new_backend(self, module: Any) -> Backend:
        if not backend_for(module).runs_saved_code:
            raise ShimError(
                f"Expected a ScriptModule, not a {type(module).__name__}. "
                "Convert it with torch.jit.script, or use wrap."
            )
        return super()._new_backend(module)


class TensorFlowShim(FrameworkShim):
    def __init__(self, model: Any, config: Any = None, optimizer: Any = None) -> None:
        if model is None:
            require("keras")
        super().__init__(model, config, optimizer)

    def _new_backend(self, module: Any) -> Backend:
        return backend_among(module, type(self).__name__, "keras", "tensorflow")(module)

    def __call__(self, X: ArgsKwargs, is_train: bool) -> Any:
        # Thinc's TensorFlowShim, unlike its others, predicts without returning a callback.
        return self.begin_update(X) if is_train else self.predict(X)


class JaxShim(FrameworkShim):
    def _new_backend(self, module: Any) -> Backend:
        return backend_among(module, type(self).__name__, "jax")(module)


class PaddleShim(FrameworkShim):
    def _new_backend(self, module: Any) -> Backend:
        return backend_among(module, type(self).__name__, "paddle")(module)


SHIMS: dict[str, type[FrameworkShim]] = {
    "torch": PyTorchShim,
    "keras": TensorFlowShim,
    "tensorflow": TensorFlowShim,
    "jax": JaxShim,
    "paddle": PaddleShim,
}


def shim_for(module: Any) -> FrameworkShim:
    if module is None:
        return FrameworkShim(None)
    return SHIMS.get(backend_for(module).name, FrameworkShim)(module)
