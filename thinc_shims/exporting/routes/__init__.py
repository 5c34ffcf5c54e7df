"""Each framework's own way out.

A route has `to_onnx(call)`, and `to_tensorflow(call, variables)` unless it gets there by ONNX.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from types import ModuleType

import onnx.inliner

from ...errors import ShimError
from ..graphs import check_operators
from ..needs import require
from ..steps import Call, Fragment, Operator, Step

# By the class that runs the model, since Keras has three.
_ROUTES = {
    "OnTorch": "pytorch",
    "OnTensorFlow": "tensorflow",
    "OnJax": "jax",
    "PaddleBackend": "paddle",
}
_NOISY = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir", "tf2onnx", "jax2onnx", "absl")


def route_of(call: Call) -> ModuleType:
    backend = call.shim.backend
    for cls in type(backend).__mro__:
        if cls.__name__ in _ROUTES:
            return require(f"routes.{_ROUTES[cls.__name__]}")
    raise ShimError(
        f"The {backend.name} backend has no exporter. Register a rule for the layer in "
        "thinc_shims.registry.export_rules."
    )


def fragment_of(step: Step) -> Fragment:
    if isinstance(step, Operator):
        return step.fragment
    assert isinstance(step, Call)
    route = route_of(step)
    with quiet():
        fragment = route.to_onnx(step)
    if fragment.model.functions:
        fragment = fragment._replace(model=onnx.inliner.inline_local_functions(fragment.model))
    check_operators(fragment.model)
    return fragment


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Exporters warn about their own insides. Whether the result is right is checked afterwards."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _NOISY)}
    try:
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
