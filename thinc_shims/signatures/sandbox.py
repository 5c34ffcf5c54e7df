"""Running a model without leaving a trace in it."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy
from thinc.model import Model
from thinc.shims import Shim
from thinc.types import Padded, Ragged
from thinc.util import is_xp_array

from thinc_shims import _thinc, rng
from thinc_shims.backend.contract import Backend
from thinc_shims.backend.effects import undone
from thinc_shims.backend.lookup import backend_in_place
from thinc_shims.checkpoint.deferred_restore import DeferredRestore
from thinc_shims.errors import ShimError
from thinc_shims.interrupts import guarded
from thinc_shims.layers.wrapper import wrap
from thinc_shims.shims.building import try_copy
from thinc_shims.shims.shim import FrameworkShim
from thinc_shims.shims.weights import PARAMETERS, Weights
from thinc_shims.tree import empty_slots, foreign_shims, inner, nodes, wrapped_models

from .tracer import tracer_of


@contextlib.contextmanager
def sandbox(model: Any) -> Iterator[Model]:
    """Yield a Thinc tree for `model` that has no pending gradients, and drop its changes after.

    It is the user's own tree with copies inside, because a layer may reach its sublayers through
    a closure, which in a copy of the tree would lead back to the original.
    """
    with guarded(), contextlib.ExitStack() as stack:
        stack.enter_context(rng.preserved_process())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(numpy.errstate(all="ignore"))
        if isinstance(model, Model):
            model = inner(model)
            _swap(model, stack)
        else:
            model = _wrapped(model, stack)
        for _, _, shim in wrapped_models(model):
            weights = shim.weights
            for slot in weights.of_kind(*PARAMETERS):
                weights.set_gradient(slot, None)
            tracer_of(shim.backend).prepare(shim.backend, stack)
        yield model


def _check_shims(model: Model) -> None:
    def place(prefix: str, node: Model) -> str:
        return f"Layer {node.name!r}" + (f" at {prefix!r}" if prefix else "")

    for prefix, node, shim in foreign_shims(model):
        raise ShimError(
            f"{place(prefix, node)} holds a {type(shim).__module__}.{type(shim).__name__}, whose "
            "weights can't be listed. Wrap its model with thinc_shims.wrap."
        )
    for prefix, node, _ in empty_slots(model):
        raise ShimError(
            f"{place(prefix, node)} has no model yet. Fill it with from_bytes or from_disk."
        )


def _wrapped(module: Any, stack: contextlib.ExitStack) -> Model:
    """Wrap a copy of a framework's model, or else the model itself with its state preserved.

    `wrap` alone would move the module, and drop the gradients that it has.
    """
    if module is None or isinstance(module, Shim):
        raise ShimError(f"Pass a Thinc layer or a framework's model, not {type(module).__name__}.")
    backend = backend_in_place(module)
    if (other := try_copy(backend)) is None:
        stack.enter_context(_preserved(backend))
    return wrap((other or backend).module)


def _swap(model: Model, stack: contextlib.ExitStack) -> None:
    _check_shims(model)
    own = {id(shim): shim for _, _, shim in wrapped_models(model)}
    try:
        copies = copy.deepcopy(own)
    except Exception:  # It holds a lock or an open file, or is a program that Paddle loaded.
        copies = own
        for shim in own.values():
            stack.callback(_reset, vars(shim), dict(vars(shim)))
            stack.enter_context(_preserved(shim.backend, shim.weights))
    for node in model.walk():
        stack.callback(_thinc.set_forward, node, _thinc.forward_of(node))
        _thinc.set_forward(node, _forward_of(node))
    memo: dict[int, Any] = {}
    for _, node in nodes(model):
        params = {
            (node.id, name): copy.deepcopy(node.get_param(name), memo)
            for name in node.param_names
            if node.has_param(name)
        }
        attrs = {key: _own_copy(value, memo) for key, value in node.attrs.items()}
        shims: list[Any] = [copies[id(shim)] for shim in node.shims]
        stack.enter_context(_thinc.swapped_state(node, params, attrs, shims))


def _forward_of(node: Model) -> Callable[..., Any]:
    forward = _thinc.forward_of(node)
    if isinstance(forward, DeferredRestore):
        return forward.forward  # The restored weights go on waiting for the real build.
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


def _own_copy(value: Any, memo: dict[int, Any]) -> Any:
    """Copy an array or an RNG, and the top level of a container.

    A deep copy of everything won't do, since an attribute may be a whole vocabulary.
    """
    if is_xp_array(value) or isinstance(value, numpy.random.Generator | numpy.random.RandomState):
        return copy.deepcopy(value, memo)
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def _reset(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(saved)


@contextlib.contextmanager
def _preserved(backend: Backend, weights: Weights | None = None) -> Iterator[None]:
    """Put back the values and gradients of a model that can't be copied."""
    if backend.is_lazy():
        raise ShimError(
            f"This {type(backend.module).__name__} has no weights yet and can't be copied, so "
            "running it would build it. Run it once first."
        )
    weights = weights or Weights(backend, FrameworkShim(None).id).refresh()
    pending = {slot: weights.gradient(slot) for slot in weights.of_kind(*PARAMETERS)}
    try:
        with undone(backend, lambda *_: True):
            yield
    finally:
        for slot, gradient in pending.items():
            weights.set_gradient(slot, gradient)
