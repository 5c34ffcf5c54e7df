"""Writing models as artifacts that need none of this package."""

import functools
import numbers
import os
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from thinc.model import Model

from thinc_shims.errors import ShimError
from thinc_shims.framework import require
from thinc_shims.layers.wrapper import wrap_in_place
from thinc_shims.signatures.describe import signature as describe
from thinc_shims.signatures.signature import Signature

from .atomic import target_of
from .input_specs import resolved
from .progress import reporting

SAVED_MODEL, ONNX = FORMATS = ("saved_model", "onnx")
TOLERANCE = 1e-4

# A loaded SavedModel has these names for its own use.
_RESERVED = {"signatures", "variables", "trainable_variables", "non_trainable_variables"} | {
    "graph_debug_info",
    "tensorflow_version",
    "tensorflow_git_version",
}


def export(
    model: Any,
    path: str | os.PathLike[str],
    X: Any,
    format: str | None = None,
    *,
    signature: Signature | None = None,
    tolerance: float = TOLERANCE,
    int8: bool = False,
) -> Signature:
    """Write a Thinc tree or a framework's model, as it predicts, and return its signature.

    X: An example input.
    format: "saved_model" or "onnx". By default ONNX if the path ends in `.onnx`.
    signature: The model's own, with other names or dimensions.
    tolerance: How far the artifact may be from the live model, relative to an output's size.
    int8: Quantize the ONNX graph once it has passed that check, and print its size and its error.
    """
    if format not in (None, *FORMATS):
        raise ShimError(f"The format must be 'saved_model' or 'onnx', not {format!r}.")
    if signature is not None and not isinstance(signature, Signature):
        raise ShimError(f"signature is a {type(signature).__name__}. Make one with signature().")
    if format is None and isinstance(path, str | os.PathLike):
        format = ONNX if os.fspath(path).lower().endswith(".onnx") else SAVED_MODEL
    target, tolerance = target_of(path, format != ONNX), _checked(tolerance)
    if int8 not in (True, False):
        raise ShimError(f"int8 must be True or False, not {int8!r}.")
    if int8 and format != ONNX:
        raise ShimError("int8 is for ONNX. Name a path that ends in .onnx, or pass format='onnx'.")
    if format == ONNX:
        write = functools.partial(_load("onnx_file").write, target=target, int8=int8)
    else:
        write = functools.partial(_load("saved_model").write, target=target)
    layer = _as_layer(model)
    X, implied = resolved(layer, X)
    return _write(write, {"serve": _Request(layer, X, signature or implied)}, tolerance)[0]


def onnx_bytes(model: Model, X: Any) -> bytes:
    """Return what `export` would write to an ONNX file."""
    found: list[bytes] = []

    def keep(endpoints: Any, tolerance: float) -> None:
        found.append(_load("onnx_file").checked_graph(endpoints[0], tolerance))

    _write(keep, {"serve": _Request(model, X, None)}, TOLERANCE)
    return found[-1]


class ExportArchive:
    """Several models as the endpoints of one SavedModel, which stores a shared weight once."""

    def __init__(self) -> None:
        self._requests: dict[str, _Request] = {}

    def track_and_add_endpoint(self, name: str, model: Any, input_signature: Any) -> None:
        """Add a model as the endpoint `name`.

        `input_signature` is an example, a `signature`, or specs such as `tf.TensorSpec`.
        """
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise ShimError(
                f"{name!r} can't name an endpoint. Use a letter, then letters, digits or "
                "underscores."
            )
        if name in self._requests or name in _RESERVED:
            raise ShimError(f"The name {name!r} is taken. Give the endpoint another.")
        layer = _as_layer(model)
        self._requests[name] = _Request(layer, *resolved(layer, input_signature))

    def write_out(self, path: str | os.PathLike[str], *, tolerance: float = TOLERANCE) -> None:
        """Write the models with the weights that they have now."""
        if not self._requests:
            raise ShimError("The archive has no endpoint. Add one with track_and_add_endpoint.")
        target, tolerance = target_of(path, True), _checked(tolerance)
        write = functools.partial(_load("saved_model").write, target=target)
        _write(write, self._requests, tolerance)


@reporting()
def _write(
    write: Callable[..., None], requests: Mapping[str, "_Request"], tolerance: float
) -> list[Signature]:
    """Write the endpoints, and return their signatures.

    Image sizes are dynamic where the exporters manage it, unless the user has chosen.
    """
    make = _load("endpoint").Endpoint

    def attempt(signatures: list[Signature]) -> list[Signature]:
        pairs = zip(requests.items(), signatures, strict=True)
        write([make(name, x.model, x.X, own) for (name, x), own in pairs], tolerance=tolerance)
        return signatures

    found = [x.signature or describe(x.model, x.X) for x in requests.values()]
    try:
        return attempt(found)
    except _load("steps").ExportError as error:
        fixed = [_with_fixed_sizes(*each) for each in zip(requests.values(), found, strict=True)]
        if fixed == found:
            raise
        reason = str(error)
    attempt(fixed)
    warnings.warn(f"The export takes only the example's height and width. {reason}", stacklevel=4)
    return fixed


class _Request(NamedTuple):
    model: Model
    X: Any
    signature: Signature | None


def _with_fixed_sizes(request: _Request, found: Signature) -> Signature:
    spatial = {n for x in found.user_input_specs if len(x.shape) > 3 for n in x.shape[1:]}
    sizes = {x.name: x.example for x in found.dimensions if x.name in spatial}
    if request.signature is not None or not sizes:
        return found
    dims = {x.name: [sizes.get(str(n), n) for n in x.shape] for x in found.user_input_specs}
    return describe(request.model, request.X, dims=dims)


def _as_layer(model: Any) -> Model:
    return model if isinstance(model, Model) else wrap_in_place(model)


def _load(module: str) -> Any:
    """Import a module of this package that needs the extra `export`."""
    return require(f"{__package__}.{module}")


def _checked(tolerance: Any) -> float:
    if not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < 1:
        raise ShimError(f"The tolerance must be a number between 0 and 1, not {tolerance!r}.")
    return float(tolerance)
