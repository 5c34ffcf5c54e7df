"""The Thinc layer around a shim."""

import dataclasses
import functools
import numbers
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thinc.backends import get_current_ops
from thinc.model import Model
from thinc.types import Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import _moved, _thinc, devices, pytree
from thinc_shims.arrays import FLOAT32, is_float, module_of
from thinc_shims.backend.lookup import framework_of, internals_of
from thinc_shims.errors import ShimError
from thinc_shims.optimizers.groups import checked_settings
from thinc_shims.registry.recipes import unwrapped
from thinc_shims.shims.error_context import ErrorContext, blame
from thinc_shims.shims.shim import (
    EVALUATING,
    FrameworkShim,
    held_weights,
    options_of,
    settings_of,
    shim_for,
    shim_in_place,
)

from . import converters

_PACKAGE = "thinc_shims."


def wrap(
    model: Any,
    *,
    convert_inputs: Callable | None = None,
    convert_outputs: Callable | None = None,
    nI: int | None = None,
    nO: int | None = None,
    dropout: float | None = None,
    retain_graph: bool = False,
    strict: bool = True,
    mixed_precision: bool | str = False,
    grad_scaler: Any = None,
    jit_compile: bool = False,
    lr_scale: float | None = None,
    stop_gradient: bool = False,
    vmap: bool = True,
) -> Model[Any, Any]:
    """Make a Thinc layer of any framework's model, or with None an empty slot to load into.

    model: A model, an Equinox module with its state as a pair, or the path of an ONNX file.
    nI, nO: The widths, for code that reads them before `initialize` infers them.
    dropout: A rate for all dropout in the model, which `set_dropout_rate` then changes.
    retain_graph: Allow each backprop to be called more than once.
    strict: If False, loading skips tensors that only the data or only the model has, and warns.
    mixed_precision: Run a torch model under autocast: "bfloat16", "float16", or True for the first
        on the CPU and the second on a GPU.
    grad_scaler: A `thinc.api.PyTorchGradScaler`, whose settings scale the loss in any framework.
    jit_compile: Compile a Keras or TensorFlow model with XLA.
    lr_scale: A factor on the optimizer's learning rate for this model, as in `param_group`.
    stop_gradient: Make the model a fixed feature extractor. It always runs as in `predict`, and
        its backprop gives zeros.
    vmap: If False, an Equinox module gets the whole batch, and not one example at a time.
    """
    given, model, group = model, unwrapped(model), checked_settings(lr_scale=lr_scale)
    if given is not model and not _has_default_converters(given):
        raise ShimError(f"Layer {given.name!r} has converters, which wrapping it again would drop.")
    if stop_gradient not in (True, False):
        raise ShimError(f"stop_gradient must be True or False, not {stop_gradient!r}.")
    training_options = {"lr_scale": lr_scale, "dropout": dropout, "grad_scaler": grad_scaler}
    if stop_gradient:
        _refuse(training_options, "with stop_gradient=True", "Remove one of them.")
    shim = shim_for(model, mixed_precision, grad_scaler, jit_compile=jit_compile, vmap=vmap)
    if model is not None and not internals_of(shim.backend).is_trainable:
        _refuse(training_options, f"in {shim.backend.name}", "Remove it.")
    if model is None and get_current_ops().name == "cupy":  # The layer is on the GPU from now on.
        shim.to_device("gpu", devices.current_gpu())
    shim.retain_graph, shim.strict = retain_graph, strict
    settings_of(shim).stop_gradient = bool(stop_gradient)
    if group:
        settings_of(shim).set_group(None, group)
    name = "wrap" if model is None else _name_of(shim)
    result = layer(name, shim, convert_inputs, convert_outputs, nI=nI, nO=nO, dropout=dropout)
    if given is not model and (lost := _options_in(given) - _options_in(result)):
        warnings.warn(
            f"Layer {given.name!r} is wrapped again without its {' and '.join(sorted(lost))}. "
            "Use that layer as it is, or give the options to the outer call.",
            stacklevel=2,
        )
    return result


def _has_default_converters(model: Model) -> bool:
    names = ("convert_inputs", "convert_outputs")
    return all(model.attrs.get(name) is getattr(converters, name) for name in names)


def _options_in(model: Model) -> set[str]:
    """Name the options of `wrap` that a layer has, and that change what it learns."""
    shim = shim_of(model)
    others = {
        "dropout": "dropout_rate" in model.attrs,
        "lr_scale": settings_of(shim).has_groups,
        "padding": _thinc.forward_of(model) is not forward,
    }
    return {name for name, value in (options_of(shim) | others).items() if value}


def _refuse(training_options: dict[str, Any], where: str, advice: str) -> None:
    for name in (name for name, value in training_options.items() if value is not None):
        raise ShimError(
            f"{name} can't take effect {where}, since the model isn't trained. {advice}"
        )


def wrap_in_place(model: Any) -> Model[Any, Any]:
    """Make a layer for inference that leaves the model's device and gradients as they are."""
    shim = shim_in_place(model)
    return layer(_name_of(shim), shim, None, None)


def _name_of(shim: FrameworkShim) -> str:
    framework = framework_of(type(shim.backend))
    return framework.layer_name or framework.name


def layer(
    name: str,
    shim: FrameworkShim,
    convert_inputs: Callable | None,
    convert_outputs: Callable | None,
    *,
    nI: int | None = None,
    nO: int | None = None,
    dropout: float | None = None,
    model_class: type[Model] = Model,
) -> Model[Any, Any]:
    """Make the Thinc layer around a shim. A converter that is None is the default one."""
    shim.layer_name = name
    attrs: dict[str, Any] = {
        "convert_inputs": convert_inputs or converters.convert_inputs,
        "convert_outputs": convert_outputs or converters.convert_outputs,
    }
    with ErrorContext(shim):
        dims = {"nI": checked_size("nI", nI), "nO": checked_size("nO", nO)}
        for key, function in attrs.items():
            if not callable(function):
                raise ShimError(f"{key} must be a function or None, not {function!r}.")
        if dropout is not None:
            attrs["dropout_rate"] = _rate(dropout)
    return model_class(name, forward, init=init, shims=[shim], attrs=attrs, dims=dims)


def forward(model: Model, X: Any, is_train: bool) -> tuple[Any, Callable]:
    shim, attrs, xp = shim_of(model), model.attrs, model.ops.xp
    weights = held_weights(shim)
    is_fixed = weights.settings.stop_gradient
    is_train = (is_train or EVALUATING.get()) and not is_fixed
    # Where only our code runs around the model, nothing is checked or copied twice.
    is_ours = (
        attrs["convert_inputs"] is converters.convert_inputs
        and attrs["convert_outputs"] is converters.convert_outputs
        and type(shim).__module__.startswith(_PACKAGE)
    )
    try:
        weights.runtime.check_fork(weights.backend)  # Copying an input may already use threads.
        if is_ours:
            weights.internals.check_for_inputs()
            inputs, get_dX = converters.inputs_of(weights, X, is_train)
        else:
            inputs, get_dX = attrs["convert_inputs"](model, X, is_train)
        if not is_train:
            outputs, shim_backprop = shim.predict(inputs), None
        else:
            if (rate := attrs.get("dropout_rate")) is not None:
                shim.set_dropout(_rate(rate), inputs)
            outputs, shim_backprop = shim.begin_update(inputs)
        if is_ours:
            Y, get_dY = converters.arrays_of(weights, xp, outputs), None
        else:
            given = (X, outputs) if weights.backend.outputs_with_inputs else outputs
            Y, get_dY = attrs["convert_outputs"](model, given, is_train)
    except BaseException as error:
        weights.internals.is_checked = False
        blame(shim, error)
        raise
    if shim_backprop is None:
        return Y, (lambda _dY: zeros_like(X)) if is_fixed else shim.no_backprop

    def backprop(dY: Any, *share: float) -> Any:
        try:
            if get_dY is not None:
                return get_dX(shim_backprop(get_dY(dY), *share))
            # spaCy pickles a pending backprop, so it holds no more than the layer and its shim.
            held = held_weights(shim)
            dX = shim_backprop(converters.gradients_of(held, dY), *share)
            return converters.arrays_of(held, model.ops.xp, get_dX(dX))
        except ShimError as error:
            blame(shim, error)
            raise

    return Y, backprop


def zeros_like(X: Any) -> Any:
    """Make the gradient of an input that has no effect on the loss."""

    def zeros(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return Ragged(zeros(leaf.dataXd), leaf.lengths)
        if isinstance(leaf, Padded):
            return dataclasses.replace(leaf, data=zeros(leaf.data))
        return module_of(leaf).zeros(leaf.shape, FLOAT32) if is_xp_array(leaf) else leaf

    return pytree.map_leaves(zeros, X)


def init(model: Model, X: Any = None, Y: Any = None) -> None:
    """Build the model on `X`, and infer `nI` and `nO`.

    Y is not used: `chain` hands its final output to every layer whose width is unset.
    """
    shim = shim_of(model)
    if shim.module is None:
        return
    with ErrorContext(shim):
        if X is None:
            X = _example(model)
        if X is None:
            return
        nI = _width(X)
        if nI is not None and len(_array(X).shape) == 2:
            _check_dim(model, "nI", nI, "X")
        with shim.initializing():
            nO = _width(model.predict(X))
            if is_xp_array(X) and X.ndim > 2 and (longer := _on_longer(model, X)) is not None:
                # The last axis is a length, as in a convolution with its channels first.
                nI, nO = None, nO if _width(longer) == nO else None
        if nO is not None:
            _check_dim(model, "nO", nO, "the model's output")
    for name, width in (("nI", nI), ("nO", nO)):
        if width is not None and model.has_dim(name) is None:
            model.set_dim(name, width)


def shim_of(model: Model) -> FrameworkShim:
    shim: Any = model.shims[0]
    shim.layer_name = model.name
    return shim


def checked_size(name: str, size: Any) -> int | None:
    if size is not None and (not isinstance(size, numbers.Integral) or int(size) < 1):
        raise ShimError(f"{name} must be a positive integer or None, not {size!r}.")
    return None if size is None else int(size)


def _rate(rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
        raise ShimError(f"The dropout rate must be a number from 0 up to 1, not {rate!r}.")
    return float(rate)


def _example(model: Model) -> Any:
    """Make an input for `initialize()` without data, where the model or `nI` tells its shape."""
    backend = shim_of(model).backend
    if model.attrs["convert_inputs"] is not converters.convert_inputs:
        return None
    if (example := backend.example()) is not None:
        return example
    if backend.is_lazy() and model.has_dim("nI"):
        return model.ops.alloc2f(2, model.get_dim("nI"))
    return None


def _on_longer(model: Model, X: Any) -> Any:
    """Predict on an input whose last axis is twice as long. Return None if that is refused."""
    try:
        return model.predict(module_of(X).concatenate([X[:2], X[:2]], axis=-1))
    except ShimError:
        return None


def _array(batch: Any) -> Any:
    """Return the first array in a batch."""
    found = pytree.leaves(batch, lambda x: is_xp_array(x) or isinstance(x, Ragged | Padded))
    return next((x if is_xp_array(x) else x.data for x in found), None)


def _width(batch: Any) -> int | None:
    array = _array(batch)
    # The last axis of an array of ids is its length.
    has_width = array is not None and array.ndim >= 2 and is_float(array.dtype)
    return array.shape[-1] if has_width else None


def _check_dim(model: Model, name: str, width: int, what: str) -> None:
    if model.has_dim(name) and model.get_dim(name) != width:
        raise ShimError(
            f"{name} is {model.get_dim(name)}, but {what} has width {width}. "
            f"Set {name} to {width}, or leave it to be inferred."
        )


if not TYPE_CHECKING:  # The pickles of earlier releases name things that have left.
    __getattr__ = functools.partial(_moved.find, __name__)
