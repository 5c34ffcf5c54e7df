"""Thinc's wrappers and helpers, with Thinc's signatures."""

import copy
from collections.abc import Callable
from typing import Any

from thinc.model import Model
from thinc.types import Padded

from ..errors import ShimError
from ..shims.lookup import require
from ..shims.named import PyTorchShim, TensorFlowShim, TorchScriptShim
from .converters import convert_rnn_inputs, convert_rnn_outputs
from .wrapper import layer, shim_of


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
    """As `PyTorchWrapper_v2`, with callbacks that save the module and load it."""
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
    with shim.blame(lambda: "torch.jit.script can't compile the model."):
        script = require("torch", "pytorch.script").torch.jit.script(shim.backend.module)
    converters = model.attrs["convert_inputs"], model.attrs["convert_outputs"]
    result = TorchScriptWrapper_v1(
        script, *converters, shim._options.get("mixed_precision", False), None, shim.device
    )
    shim_of(result)._loss_scale = copy.copy(shim._loss_scale)
    return result


def TensorFlowWrapper(
    tensorflow_model: Any,
    convert_inputs: Callable | None = None,
    convert_outputs: Callable | None = None,
    optimizer: Any = None,
    model_class: type[Model] = Model,
    model_name: str = "tensorflow",
) -> Model[Any, Any]:
    """Make a Thinc layer of a Keras model or layer."""
    shim = TensorFlowShim(maybe_handshake_model(tensorflow_model), optimizer=optimizer)
    return layer(model_name, shim, convert_inputs, convert_outputs, model_class=model_class)


def keras_subclass(
    name: str, X: Any, Y: Any, input_shape: tuple[int, ...], compile_args: dict | None = None
) -> Callable[[Any], Any]:
    """Register a Keras subclass, with an example input `X` on which to build it."""
    return require("keras", "keras.subclass").decorator(name, X, Y, input_shape, compile_args)


def maybe_handshake_model(keras_model: Any) -> Any:
    """Build and compile a model whose class has `keras_subclass`. Leave any other as it is."""
    if not hasattr(keras_model, "eg_x"):
        return keras_model
    return require("keras", "keras.subclass").handshake(keras_model)


def xp2torch(xp_tensor: Any, requires_grad: bool = False, device: Any = None) -> Any:
    """Copy an array to a torch tensor."""
    return require("torch", "pytorch.tensors").xp2torch(xp_tensor, requires_grad, device)


def torch2xp(torch_tensor: Any, *, ops: Any = None) -> Any:
    """Copy a torch tensor to an array, on the device of `ops` or else on its own."""
    return require("torch", "pytorch.tensors").torch2xp(torch_tensor, ops)


def xp2tensorflow(xp_tensor: Any, requires_grad: bool = False, as_variable: bool = False) -> Any:
    """Copy an array to a TensorFlow tensor or variable."""
    tensors = require("tensorflow", "tensorflow.tensors")
    return tensors.xp2tensorflow(xp_tensor, requires_grad, as_variable)


def tensorflow2xp(tf_tensor: Any, *, ops: Any = None) -> Any:
    """Copy a TensorFlow tensor to an array, on the device of `ops` or else on its own."""
    return require("tensorflow", "tensorflow.tensors").tensorflow2xp(tf_tensor, ops)
