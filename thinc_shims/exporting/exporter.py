"""The contract for a framework's exporter, and what all exporters share."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import onnx.inliner

from thinc_shims.backend.lookup import internals_of
from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through

from .onnx_graphs import check_operators, nodes_in
from .plan import causes, reason
from .precision import widen
from .progress import stage
from .steps import FIX_SIZE, Fragment, ModelCall, Operator, Step

Result = TypeVar("Result")

_SHARED_LOGGERS = ("onnxscript", "onnx_ir", "absl")

# Of a longer stride, only the remainders around its multiples are checked.
_MAX_REMAINDERS = 8


class Exporter(NamedTuple):
    """A framework's own way to the two formats."""

    to_onnx: Callable[[ModelCall], Fragment]

    to_tensorflow: Callable[[ModelCall, Any], Callable[..., Sequence[Any]]] | None = None
    """Its own way to TensorFlow, which takes the table of `tf.Variable`s too.

    Without it, the way leads through ONNX.
    """

    loggers: tuple[str, ...] = ()
    """The loggers to silence while it runs."""

    widens_weights: bool = False
    """Whether the live model computes in float32, even with 16-bit weights."""


def exporter_of(call: ModelCall) -> Exporter:
    backend = call.shim.backend
    if (exporter := internals_of(backend).framework.exporter) is None:
        raise ShimError(
            f"The {backend.name} backend has no exporter. Register a rule for the layer in "
            "thinc_shims.registry.export_rules."
        )
    return exporter


def converted(call: ModelCall, convert: Callable[[ModelCall], Result]) -> Result:
    """Return `convert(call)`. If that fails, find out whether it would with fixed sizes."""
    stage(f"converting {call.where}")
    try:
        return convert(call)
    except Exception as error:
        is_dynamic = any(None in tensor.open_shape for tensor in call.inputs)
        if not is_dynamic or any(map(passes_through, causes(error))):
            raise
        try:
            convert(call.with_fixed_sizes())
        except Exception:
            raise error from error.__cause__
        raise ShimError(f"{reason(error)}\n{FIX_SIZE}") from error


def fragment_of(step: Step) -> Fragment:
    """Return a step as an ONNX graph, from the framework's exporter if it calls a model."""
    if isinstance(step, Operator):
        return step.fragment
    assert isinstance(step, ModelCall)
    exporter = exporter_of(step)
    with quiet(*exporter.loggers):
        fragment = converted(step, exporter.to_onnx)
    if fragment.model.functions:
        fragment = fragment._replace(model=onnx.inliner.inline_local_functions(fragment.model))
    widen(fragment.model)
    check_operators(fragment.model)
    return fragment._replace(edges=(*fragment.edges, *_remainders(step, fragment.model)))


def _remainders(call: ModelCall, model: onnx.ModelProto) -> Iterator[tuple[str, int]]:
    """Yield a size for each remainder by the graph's strides that no trial has.

    A window's padding, and where the last one ends, depend on that remainder.
    """
    nodes = nodes_in(model.graph)
    strides = {n for node in nodes for x in node.attribute if x.name == "strides" for n in x.ints}
    tried = {
        name: [sample.shape[axis] for sample in x.samples]
        for x in call.inputs
        for axis, name in enumerate(x.shape)
        if axis and isinstance(name, str)
    }
    for name, sizes in tried.items():
        for stride in sorted(strides, reverse=True):
            multiple = (sizes[0] // stride + 1) * stride
            for size in range(multiple - 1, multiple - 1 + min(stride, _MAX_REMAINDERS)):
                if all((size - each) % stride for each in sizes):
                    sizes.append(size)
                    yield name, size


@contextlib.contextmanager
def quiet(*loggers: str) -> Iterator[None]:
    """Silence all warnings, and these loggers, inside the block.

    Exporters warn about their own insides. Whether the result is right is checked afterwards.
    """
    levels = {
        logger: logger.level for logger in map(logging.getLogger, (*_SHARED_LOGGERS, *loggers))
    }
    try:
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class Unsupported(Exception):
    """The error for a use of an operator that its rule can't translate.

    The message completes "with ...".
    """


def check_attribute(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise Unsupported(f"{name}={value!r}")
