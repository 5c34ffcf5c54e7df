"""The public names for PyTorch. Importing this file imports no framework."""

import warnings
from collections.abc import Callable
from typing import Any

from thinc.model import Model
from thinc.types import ArgsKwargs, Padded

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.lookup import backend_among, backend_for
from thinc_shims.backend.tensors import input_tensors
from thinc_shims.errors import ShimError
from thinc_shims.hosting.guest import WeightsOwner
from thinc_shims.hosting.host import make_host
from thinc_shims.layers.converters import backend_of, to_arrays, to_gradients
from thinc_shims.layers.wrapper import layer
from thinc_shims.shims.error_context import ErrorContext
from thinc_shims.shims.loading import LoadResult, run_callback
from thinc_shims.shims.serialization import SavedShim
from thinc_shims.shims.shim import FrameworkShim, copy_loss_scale
from thinc_shims.shims.weights import Weights

from . import FRAMEWORK


class PyTorchShim(FrameworkShim):
    """The shim for torch modules, with the arguments of Thinc's own."""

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
        FRAMEWORK.module("runtime")  # This says what to install if torch is missing.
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

    def _load_into(self, weights: Weights | None, saved: SavedShim, strict: bool) -> LoadResult:
        architecture = saved.architecture or {"kind": None}
        if self._deserialize_model is None or architecture["kind"] != "callback":
            return super()._load_into(weights, saved, strict)
        module = None if weights is None else weights.backend.module
        call_deserialize = FRAMEWORK.module("legacy").call_deserialize
        arguments = self._deserialize_model, module, architecture["state"]
        return run_callback(weights, lambda: call_deserialize(*arguments), self._adopt)

    def _scripted(self) -> "TorchScriptShim":
        """Compile the module into a shim with the same precision, loss scale and device."""
        jit = FRAMEWORK.module("backend").torchscript()
        with ErrorContext(self, lambda: "torch.jit.script can't compile the model."):
            script = jit.script(self.backend.module)
        precision = self._options.get("mixed_precision", False)
        shim = TorchScriptShim(script, mixed_precision=precision, device=self.device)
        copy_loss_scale(self, shim)
        return shim


class TorchScriptShim(PyTorchShim):
    """A shim that saves its program with the weights, and runs the program in saved data."""

    _trusts_saved_code = True

    def _new_backend(self, module: Any) -> Backend:
        if not backend_for(module).runs_saved_code:
            raise ShimError(
                f"Expected a ScriptModule, not a {type(module).__name__}. "
                "Convert it with torch.jit.script, or use wrap."
            )
        return super()._new_backend(module)


SHIM = PyTorchShim


def PyTorchWrapper(
    pytorch_model: Any,
    convert_inputs: Callable | None = None,
    convert_outputs: Callable | None = None,
) -> Model[Any, Any]:
    """Make a Thinc layer of a torch module."""
    return PyTorchWrapper_v3(pytorch_model, convert_inputs, convert_outputs)


def PyTorchWrapper_v2(
    pytorch_model: Any,
    convert_inputs: Callable | None = None,
    convert_outputs: Callable | None = None,
    mixed_precision: bool | str = False,
    grad_scaler: Any = None,
    device: Any = None,
) -> Model[Any, Any]:
    """Make a Thinc layer of a torch module, in mixed precision or on a chosen device."""
    return PyTorchWrapper_v3(
        pytorch_model, convert_inputs, convert_outputs, mixed_precision, grad_scaler, device
    )


def PyTorchWrapper_v3(
    pytorch_model: Any,
    convert_inputs: Callable | None = None,
    convert_outputs: Callable | None = None,
    mixed_precision: bool | str = False,
    grad_scaler: Any = None,
    device: Any = None,
    serialize_model: Callable[[Any], bytes] | None = None,
    deserialize_model: Callable[[Any, bytes, Any], Any] | None = None,
) -> Model[Any, Any]:
    """Make a layer as `PyTorchWrapper_v2` does, with callbacks that save and load the module."""
    shim = PyTorchShim(
        pytorch_model,
        mixed_precision=mixed_precision,
        grad_scaler=grad_scaler,
        device=device,
        serialize_model=serialize_model,
        deserialize_model=deserialize_model,
    )
    return layer("pytorch", shim, convert_inputs, convert_outputs)


def PyTorchRNNWrapper(
    pytorch_model: Any,
    convert_inputs: Callable | None = None,
    convert_outputs: Callable | None = None,
) -> Model[Padded, Padded]:
    """Make a layer over `Padded` batches of a torch RNN."""
    return PyTorchWrapper(
        pytorch_model, convert_inputs or convert_rnn_inputs, convert_outputs or convert_rnn_outputs
    )


def convert_rnn_inputs(model: Model, Xp: Padded, is_train: bool) -> tuple[ArgsKwargs, Callable]:
    """Turn a `Padded` batch into the arguments of a torch RNN."""
    if not isinstance(Xp, Padded):
        raise ShimError(f"X is a {type(Xp).__name__}, not a Padded. Use with_padded around it.")
    if getattr(backend_of(model).module, "batch_first", False):
        raise ShimError("A Padded has time on its first axis. Use batch_first=False.")

    if (
        getattr(backend_of(model).module, "bidirectional", False)
        and len(set(Xp.lengths.tolist())) > 1
    ):
        warnings.warn(
            "PyTorchRNNWrapper runs the backward direction through the padding, as Thinc's does, "
            "so a result depends on the other items in its batch. wrap_sequences doesn't.",
            stacklevel=1,
        )

    def get_dX(d_inputs: ArgsKwargs) -> Padded:
        return _like(Xp, to_arrays(model, d_inputs.args[0]))

    return ArgsKwargs((input_tensors(backend_of(model), Xp.data, is_train), None), {}), get_dX


def convert_rnn_outputs(model: Model, X_Y: tuple, is_train: bool) -> tuple[Padded, Callable]:
    """Turn the outputs of a torch RNN into a `Padded` batch, without the final state."""
    Xp, (Y, _) = X_Y
    return _like(Xp, to_arrays(model, Y)), lambda dYp: (to_gradients(model, dYp.data), None)


def _like(padded: Padded, data: Any) -> Padded:
    return Padded(data, padded.size_at_t, padded.lengths, padded.indices)


def TorchScriptWrapper_v1(
    torchscript_model: Any = None,
    convert_inputs: Callable | None = None,
    convert_outputs: Callable | None = None,
    mixed_precision: bool | str = False,
    grad_scaler: Any = None,
    device: Any = None,
) -> Model[Any, Any]:
    """Make a Thinc layer of a ScriptModule. Its bytes hold the program, which loading runs."""
    shim = TorchScriptShim(
        torchscript_model, mixed_precision=mixed_precision, grad_scaler=grad_scaler, device=device
    )
    return layer("pytorch_script", shim, convert_inputs, convert_outputs)


def pytorch_to_torchscript_wrapper(model: Model) -> Model[Any, Any]:
    """Compile the module in a torch wrapper. The two layers share their weights."""
    shim = model.shims[0] if model.shims else None
    if not isinstance(shim, PyTorchShim):
        raise ShimError(f"Layer {model.name!r} has no PyTorchShim. Pass a wrapped torch module.")
    converters = model.attrs["convert_inputs"], model.attrs["convert_outputs"]
    return layer("pytorch_script", shim._scripted(), *converters)


def xp2torch(xp_tensor: Any, requires_grad: bool = False, device: Any = None) -> Any:
    """Copy an array to a torch tensor."""
    return FRAMEWORK.module("tensors").xp2torch(xp_tensor, requires_grad, device)


def torch2xp(torch_tensor: Any, *, ops: Any = None) -> Any:
    """Copy a torch tensor to an array, on the device of `ops` or else on its own."""
    return FRAMEWORK.module("tensors").torch2xp(torch_tensor, ops)


def as_torch(model: Model, *, owner: WeightsOwner = "host") -> Any:
    """Make a `torch.nn.Module` of an initialized Thinc model.

    owner: With "host", the weights are the module's parameters, for torch's optimizers. With
        "thinc", backward passes add their gradients to the model, for `model.finish_update`.
    """
    return make_host(FRAMEWORK.host, model, owner)
