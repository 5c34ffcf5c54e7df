"""Every use of Thinc's private members, and of its stack frames."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from thinc.backends import ParamServer
from thinc.model import Model
from thinc.shims import Shim

from .errors import ShimError
from .private_api import PrivateAttribute, PrivateName

_MODEL = "thinc.model.Model"
_NO_HOSTING = "a host can't own the weights of Thinc's own layers, and they have no signature"
_NO_SHARING = "DataParallel and signatures are not available"

_FORWARD = PrivateAttribute(
    _MODEL, "_func", "signatures, exports and restores into unbuilt models are not available"
)
_SERVER = PrivateAttribute(_MODEL, "_params", _NO_HOSTING)
_VALUES = PrivateAttribute("thinc.backends.ParamServer", "_params", _NO_HOSTING)
_GRADIENTS = PrivateAttribute(
    "thinc.backends.ParamServer",
    "_grads",
    "the gradients of Thinc's own layers can't be dropped, as hosts and restores must",
)
_DIMS = PrivateAttribute(_MODEL, "_dims", _NO_SHARING)
_ATTRS = PrivateAttribute(_MODEL, "_attrs", _NO_SHARING)
_REFS = PrivateAttribute(_MODEL, "_refs", "DataParallel is not available")
_HAS_PARAMS = PrivateAttribute(_MODEL, "_has_params", "signatures are not available")
_SHIMS = PrivateAttribute(_MODEL, "_shims", "signatures are not available")
_COPY = PrivateName(
    "thinc.model",
    "Model._copy",
    "Model.copy separates weights that two wrapped models share, and can't copy a DataParallel",
)
_TO_OPS = PrivateName(
    "thinc.model", "Model._to_ops", "a to_gpu that fails may leave some layers on the GPU"
)
_SHIM_MODEL = PrivateAttribute(
    "thinc.shims.Shim", "_model", "the weights in Thinc's own PyTorchShim can't be reached"
)
_AS_BYTES = "a checkpoint holds Thinc's own PyTorchShim as its bytes"
_SERIALIZE = PrivateAttribute("thinc.shims.PyTorchShim", "_serialize_model", _AS_BYTES)
_DESERIALIZE = PrivateAttribute("thinc.shims.PyTorchShim", "_deserialize_model", _AS_BYTES)


# Thinc's own shims


def model_in(shim: Shim) -> Any:
    """Return a shim's model, None if it has none yet, or False if that can't be read."""
    return _SHIM_MODEL.get(shim, False)


def with_model(shim: Shim, model: Any) -> Shim:
    """Return a shallow copy of a shim that holds another model."""
    _SHIM_MODEL.set(other := copy.copy(shim), model)
    return other


def callbacks(shim: Shim) -> tuple[Any, Any]:
    """Return the functions with which a shim saves and loads its model."""
    return _SERIALIZE.get(shim), _DESERIALIZE.get(shim)


# Forward functions


def forward_of(node: Model) -> Callable[..., Any]:
    return _FORWARD.require(node)


def has_forward(node: Model, is_wanted: Callable[[Any], bool]) -> bool:
    """Test a layer's forward function. The answer is False if that can't be read."""
    return is_wanted(_FORWARD.get(node))


def set_forward(node: Model, forward: Callable[..., Any]) -> None:
    node.replace_callbacks(forward, init=node.init)


# Parameters and gradients


def param_server(node: Model) -> ParamServer:
    return _SERVER.require(node)


def set_param_server(node: Model, server: ParamServer) -> None:
    _SERVER.set(node, server)


def tables_of(server: ParamServer) -> tuple[dict, dict]:
    """Return a server's parameters and gradients, by optimizer key."""
    return _VALUES.require(server), _GRADIENTS.require(server)


def drop_gradient(node: Model, name: str) -> None:
    """Remove a parameter's gradient. One of zeros would still move the weights."""
    if node.has_grad(name):
        _GRADIENTS.require(param_server(node)).pop((node.id, name), None)


# Whole layers


def unset_dim(node: Model, name: str) -> None:
    if node.has_dim(name):
        _DIMS.require(node)[name] = None


def share_tables(outer: Model, inner: Model) -> None:
    """Make `outer` use the very dimensions, references and attributes of `inner`."""
    for table in (_DIMS, _REFS, _ATTRS):
        table.set(outer, table.require(inner))


@contextlib.contextmanager
def swapped_state(node: Model, params: dict, attrs: dict, shims: list[Shim]) -> Iterator[None]:
    """Give a layer other parameters, attributes and shims, and undo all changes afterwards."""
    stand_ins = {
        _SERVER: ParamServer(params),
        _HAS_PARAMS: dict(_HAS_PARAMS.require(node)),
        _DIMS: dict(_DIMS.require(node)),
        _ATTRS: attrs,
        _SHIMS: shims,
    }
    with contextlib.ExitStack() as stack:
        for attribute, value in stand_ins.items():
            stack.callback(attribute.set, node, attribute.require(node))
            attribute.set(node, value)
        yield


def copy_layer(node: Model, seen: dict) -> Model:
    """Copy a layer as a part of the `Model.copy` whose memo is `seen`."""
    _COPY.require()
    if id(node) not in seen:
        seen[id(node)] = getattr(node, _COPY.name.removeprefix("Model."))(seen)
    return seen[id(node)]


def scaler_settings(scaler: Any) -> tuple[float, float, float, int] | None:
    """Read the scale, growth factor, backoff factor and growth interval of a gradient scaler.

    torch's `GradScaler` has the same attributes as Thinc's. A disabled one gives None.
    """
    try:
        if not scaler._enabled:
            return None
        scale = float(scaler._init_scale if scaler._scale is None else scaler._scale)
        return scale, scaler._growth_factor, scaler._backoff_factor, scaler._growth_interval
    except (AttributeError, TypeError):
        raise ShimError(
            f"grad_scaler must be a thinc.api.PyTorchGradScaler, not {scaler!r}."
        ) from None


# Thinc calls each shim alone, and only its stack frames tell what the call is a part of.


def _callers(method: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the local variables of each running call of `method`, the innermost first."""
    frame = inspect.currentframe()
    while method is not None and frame is not None:
        if frame.f_code is method.__code__:
            yield frame.f_locals
        frame = frame.f_back


def copy_memo(shim: Shim) -> dict:
    """Find the memo of the `Model.copy` that is copying `shim`, or else make a new one."""
    found = (x.get("seen") for x in _callers(_COPY.get()) if x.get("shim") is shim)
    return next((seen for seen in found if seen is not None), {})


def moving_model(shim: Shim) -> Model | None:
    """Find the model whose `to_gpu` or `to_cpu` is moving `shim`. A direct call has none."""
    return next((x["self"] for x in _callers(_TO_OPS.get()) if x.get("shim") is shim), None)


def finishing_optimizer() -> Any:
    """Return, inside a `has_grad` that `Model.finish_update` has called, the optimizer.

    Any other caller gives None. A shim would be handed the optimizer without this, but Thinc would
    also write that shim into the bytes.
    """
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None and frame.f_code.co_name == "has_grad":
        frame = frame.f_back
    code = Model.finish_update.__code__
    is_finishing = frame is not None and frame.f_code is code
    return frame.f_locals[code.co_varnames[1]] if frame and is_finishing else None
