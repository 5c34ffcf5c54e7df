"""Running a model without leaving a trace in it."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy
from thinc.backends import ParamServer
from thinc.model import Model
from thinc.shims import Shim
from thinc.types import Padded, Ragged
from thinc.util import is_xp_array

from ...arrays import aligned_copy
from ...errors import ShimError
from ...layers.wrapper import wrap
from ...shims.backend import Backend
from ...shims.building import spare
from ...shims.lookup import backend_for
from ...shims.shim import FrameworkShim
from ...shims.slots import replace_value
from ...shims.weights import PARAMETERS, Weights
from ...training.graph.deferring import WhenBuilt
from ...training.tree import filled_shims, inner, nodes
from . import streams


@contextlib.contextmanager
def sandbox(model: Any) -> Iterator[Model]:
    """A Thinc tree that stands for `model`, with no pending gradients, whose changes are dropped.

    It is the user's own tree with copies inside, because a layer may reach its sublayers through
    a closure, which in a copy of the tree would lead back to the original.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(streams.kept())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(numpy.errstate(all="ignore"))
        if isinstance(model, Model):
            model = inner(model)
            _swap(model, stack)
        else:
            model = _wrapped(model, stack)
        for _, shim in shims(model):
            for slot in shim.weights.of_kind(*PARAMETERS):
                shim.weights.set_gradient(slot, None)
            if "torch" in shim.backend.packages():
                streams.support("torch").prepare(shim.backend, stack)
        yield model


def shims(model: Model) -> Iterator[tuple[str, FrameworkShim]]:
    """Each shim, with what comes before the paths of its variables."""
    for prefix, node in nodes(model):
        _check_shims(prefix, node)
        yield from filled_shims(prefix, node)


def _check_shims(prefix: str, node: Model) -> None:
    for shim in node.shims:
        place = f"Layer {node.name!r}" + (f" at {prefix!r}" if prefix else "")
        if not isinstance(shim, FrameworkShim):
            raise ShimError(
                f"{place} holds a {type(shim).__module__}.{type(shim).__name__}, whose weights "
                "can't be listed. Wrap its model with thinc_shims.wrap."
            )
        if shim.module is None:
            raise ShimError(f"{place} has no model yet. Fill it with from_bytes or from_disk.")


def _wrapped(module: Any, stack: contextlib.ExitStack) -> Model:
    """`wrap` itself would move the module, and drop the gradients that it has."""
    if module is None or isinstance(module, Shim):
        raise ShimError(f"Pass a Thinc layer or a framework's model, not {type(module).__name__}.")
    kind: Any = backend_for(module)
    first = next(module.parameters(), None) if kind.name == "torch" else None
    stays = first is not None and not first.is_meta
    backend = kind(module, device=first.device) if stays else kind(module)  # type: ignore[union-attr]
    if (other := spare(backend)) is None:
        stack.enter_context(_undone(backend))
    return wrap((other or backend).module)


def _swap(model: Model, stack: contextlib.ExitStack) -> None:
    own = {id(shim): shim for _, shim in shims(model)}
    try:
        copies = copy.deepcopy(own)
    except Exception:  # It holds a lock or an open file, or is a program that Paddle loaded.
        copies = own
        for shim in own.values():
            stack.callback(_reset, vars(shim), dict(vars(shim)))
            stack.enter_context(_undone(shim.backend, shim.weights))
    for node in model.walk():
        stack.callback(setattr, node, "_func", node._func)
        node._func = _forward_of(node)
    memo: dict[int, Any] = {}
    for _, node in nodes(model):
        params = {
            (node.id, name): copy.deepcopy(node.get_param(name), memo)
            for name in node.param_names
            if node.has_param(name)
        }
        stand_ins = {
            "_params": ParamServer(params),
            "_has_params": dict(node._has_params),
            "_dims": dict(node._dims),
            "_attrs": {key: _private(value, memo) for key, value in node.attrs.items()},
            "_shims": [copies[id(shim)] for shim in node.shims],
        }
        for name, value in stand_ins.items():
            stack.callback(setattr, node, name, getattr(node, name))
            setattr(node, name, value)


def _forward_of(node: Model) -> Callable[..., Any]:
    forward = node._func
    if isinstance(forward, WhenBuilt):  # The restored weights go on waiting for the real build.
        return forward._forward
    if inner(node) is not node:  # DataParallel would wait for the other ranks.
        return lambda model, X, is_train: model.layers[0](X, is_train)
    if not (node.param_names and node.has_dim("nI")):
        return forward
    first: list[Any] = []

    # Thinc's LSTM doesn't check the width, and would read past the end of its weights.
    def checked(model: Model, X: Any, is_train: bool) -> Any:
        array = X.data if isinstance(X, Padded | Ragged) else X
        width = array.shape[-1] if is_xp_array(array) and array.ndim > 1 else None
        first[:] = first or [width]
        if width != first[0] == model.get_dim("nI"):
            raise ShimError(f"Layer {model.name!r} takes the width {first[0]}, not {width}.")
        return forward(model, X, is_train)

    return checked


def _private(value: Any, memo: dict[int, Any]) -> Any:
    """Not a deep copy of everything, since an attribute may be a whole vocabulary."""
    if is_xp_array(value) or isinstance(value, numpy.random.Generator | numpy.random.RandomState):
        return copy.deepcopy(value, memo)
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def _reset(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(saved)


@contextlib.contextmanager
def _undone(backend: Backend, weights: Weights | None = None) -> Iterator[None]:
    """Put back the values and gradients of a model that can't be copied."""
    if backend.is_lazy():
        raise ShimError(
            f"This {type(backend.module).__name__} has no weights yet and can't be copied, so "
            "running it would build it. Run it once first."
        )
    weights = weights or Weights(backend, FrameworkShim(None).id).refresh()
    saved = {path: aligned_copy(weights.read(slot)) for slot, path in weights.slots.items()}
    pending = {slot: weights.gradient(slot) for slot in weights.of_kind(*PARAMETERS)}
    try:
        yield
    finally:
        for path, value in saved.items():
            slot = weights.refresh().paths[path]
            if weights.read(slot).tobytes() != value.tobytes():
                replace_value(backend, slot, value)
        for slot, gradient in pending.items():
            weights.set_gradient(slot, gradient)
