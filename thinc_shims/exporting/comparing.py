"""Comparing what an exported graph computes with what the live model does."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy

from thinc_shims.arrays import is_float
from thinc_shims.errors import ShimError
from thinc_shims.framework import passes_through
from thinc_shims.signatures.nesting import resized
from thinc_shims.signatures.tracer import tracer_of
from thinc_shims.strings import STRING

from .progress import stage
from .samples import is_sound
from .steps import FIX_SIZE, ModelCall, Tensor, as_sample

Arrays = Sequence[numpy.ndarray]

# Outputs that cancel to about zero are left with the rounding errors of larger terms.
_LEAST_SCALE = 0.01

# This limits the number of input values in a check beyond what an exporter assumed.
_MAX_EDGE = 2**22

# This factor takes ordinary values beyond 88, whose exponential float32 can't hold.
_LARGE = 200


_AT_TRACED_SHAPES = (
    "A model can't be exported if it draws random numbers in predict, if its Python code branches "
    "on values, or if padding changes its results. If it only rounds so, raise the tolerance."
)
_AT_OTHER_SHAPES = (
    "It agrees at other shapes, so its Python code reads a dynamic size, or padding changes its "
    "results. Fix such a size with signature=signature(model, X, dims=...)."
)


def compare(
    run: Callable[[Arrays], Arrays],
    trials: Sequence[Arrays],
    expected: Sequence[Arrays],
    tolerance: float,
    calls: Sequence[ModelCall],
) -> None:
    """Raise an error unless `run`, which makes these calls, gives the outputs of each trial.

    `tolerance` is relative to the largest value that an output has in any trial. The first trial
    has the shapes that were traced, so that a failure in any other is one of dynamic sizes.
    """
    tolerance = max([tolerance, *(call.least_tolerance for call in calls)])
    is_cut = any(call.pads_further for call in calls)
    scales = [max(_LEAST_SCALE, *map(_largest, each)) for each in zip(*expected, strict=True)]
    for inputs, wanted in zip(trials, expected, strict=True):
        shapes = ", ".join(str(array.shape) for array in inputs)
        is_traced = all(x.shape == y.shape for x, y in zip(inputs, trials[0], strict=True))
        try:
            found = list(map(as_sample, run(inputs)))
        except Exception as error:
            if passes_through(error):
                raise
            raise ShimError(
                f"The exported graph fails on inputs of shape {shapes}, which the live model "
                f"takes. {'' if is_traced else FIX_SIZE}\n{str(error).strip()[:500]}"
            ) from error
        if is_cut:
            found = cut_to(found, wanted)
        for index, each in enumerate(zip(found, wanted, scales, strict=True)):
            if problem := _difference(*each, tolerance):
                raise ShimError(
                    f"On inputs of shape {shapes}, output {index} of the exported graph {problem}. "
                    + (_AT_TRACED_SHAPES if is_traced else _AT_OTHER_SHAPES)
                )


def cut_to(found: Arrays, wanted: Arrays) -> list[numpy.ndarray]:
    """Cut off the padding that an export keeps, and the live model doesn't."""
    return [
        numpy.asarray(x[tuple(map(slice, y.shape))]) for x, y in zip(found, wanted, strict=True)
    ]


def check_call(
    call: ModelCall,
    run: Callable[[Arrays], Arrays],
    tolerance: float,
    edges: Sequence[tuple[str, int]] = (),
) -> None:
    """Check the export of one wrapped model alone, so that later layers can't hide an error."""
    stage(f"checking {call.where}")
    trials = _samples(call.inputs, call.outputs)
    with _on_trial(call):
        trials[1:1] = [trial for edge in edges if (trial := _trial_at(call, trials, *edge))]

    def real(inputs: Arrays, outputs: Arrays) -> Arrays:
        """Drop the outputs at padding, which differ between torch's own code paths."""
        return [
            x[inputs[1][:, : x.shape[1]]] if call.is_padded and x.ndim > 2 else x for x in outputs
        ]

    given, expected = [inputs for inputs, _ in trials], [real(*trial) for trial in trials]
    compare(lambda inputs: real(inputs, run(inputs)), given, expected, tolerance, [call])
    _check_range(call, given[-1], real, run)


@contextlib.contextmanager
def _on_trial(call: ModelCall) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        tracer_of(call.shim.backend).prepare(call.shim.backend, stack)
        yield


def _trial_at(
    call: ModelCall, trials: Sequence[tuple[Arrays, Arrays]], name: str, size: int
) -> tuple[Arrays, Arrays] | None:
    """Run the live model with one dimension at another size, unless it doesn't take that size."""
    for arrays, usual in (trials[0], trials[-1]):  # The last one has the smallest batch.
        shapes = [
            [size if dim == name else n for dim, n in zip(x.shape, array.shape, strict=True)]
            for x, array in zip(call.inputs, arrays, strict=True)
        ]
        if sum(map(math.prod, shapes)) <= _MAX_EDGE:
            inputs = list(map(resized, arrays, shapes))
            try:
                outputs = call.predict(inputs)[1]
            except ShimError:
                return None
            if len(outputs) <= max(call.returned):  # It split its input into fewer parts.
                return None
            outputs = [outputs[index] for index in call.returned]
            pairs = zip(outputs, usual, strict=True)
            return (inputs, outputs) if all(is_sound(x) >= is_sound(y) for x, y in pairs) else None
    return None


def _check_range(
    call: ModelCall,
    example: Arrays,
    real: Callable[[Arrays, Arrays], Arrays],
    run: Callable[[Arrays], Arrays],
) -> None:
    """Warn if the export overflows on large inputs, and the live model doesn't.

    Some exporters write a formula that overflows where the framework's own kernel doesn't.
    """
    # Whole numbers may be ids or a mask.
    scalable = [is_float(x.dtype) and bool((x != x.round()).any()) for x in example]
    for factor in (_LARGE, -_LARGE) if any(scalable) else ():
        inputs = [
            numpy.asarray(x * factor) if wanted else x
            for x, wanted in zip(example, scalable, strict=True)
        ]
        try:
            with _on_trial(call):
                outputs = call.predict(inputs)[1]
        except ShimError:
            continue
        live = real(inputs, [outputs[index] for index in call.returned])
        if _are_finite(live) and not _are_finite(real(inputs, run(inputs))):
            warnings.warn(
                f"The export of {call.where} gives an infinity or a NaN on inputs {factor} times "
                "the example's, and the live model doesn't. Keep its inputs small, or compute "
                "its exponentials in a way that can't overflow.",
                stacklevel=1,
            )
            return


def _are_finite(arrays: Arrays) -> bool:
    return all(numpy.isfinite(array).all() for array in arrays if is_float(array.dtype))


def _samples(inputs: list[Tensor], outputs: list[Tensor]) -> list[tuple[Arrays, Arrays]]:
    return [
        ([x.samples[trial] for x in inputs], [x.samples[trial] for x in outputs])
        for trial in range(len(outputs[0].samples))
    ]


def _largest(array: numpy.ndarray) -> float:
    values = numpy.zeros(1) if array.dtype == STRING else array.astype("complex128")
    return float(abs(values[numpy.isfinite(values)]).max(initial=0))


def _difference(found: numpy.ndarray, wanted: numpy.ndarray, scale: float, tolerance: float) -> str:
    if found.shape != wanted.shape:
        return f"has shape {found.shape}, and the live model's has {wanted.shape}"
    if not is_float(wanted.dtype):
        return "" if numpy.array_equal(found, wanted) else "differs from the live model's"
    found, wanted = found.astype("float64"), wanted.astype("float64")
    wrong = ~numpy.isclose(found, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
    if not wrong.any():
        return ""
    gap = abs(found[wrong] - wanted[wrong]).max()
    return f"differs from the live model's by {gap:.2g}, where {tolerance * scale:.2g} is allowed"
