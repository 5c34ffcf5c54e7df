"""The shapes of a hosted model's outputs, which a host that traces needs before it runs."""

import numbers
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy

from .. import structures
from ..arrays import FLOAT32, Array, is_float
from ..errors import ShimError
from ..shims.statistics import restore, snapshot
from .passes import Pass, flatten

if TYPE_CHECKING:
    from .guest import Call, Guest


class Spec(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: numpy.dtype


class Outputs(NamedTuple):
    template: Any
    specs: list[Spec]

    def fill(self, tensors: Sequence[Any]) -> Any:
        return structures.replace(self.template, structures.is_gap, tensors)

    def take(self, done: Pass) -> list[Array]:
        """The outputs of a pass, which must be as the host was promised."""
        arrays = done.take_outputs()
        if len(arrays) != len(self.specs) or not all(map(_fits, arrays, self.specs)):
            raise ShimError(
                f"{done.guest.model.name!r} returned {_describe(arrays)}, but the host's graph "
                f"was built for {_describe(self.specs)}. Declare the shapes with output_shape."
            )
        if _keys(done.template) != _keys(self.template):
            raise ShimError(
                f"{done.guest.model.name!r} returned {_keys(done.template)}, but the host's graph "
                f"was built for {_keys(self.template)}. Give output_shape that structure and order."
            )
        pairs = zip(arrays, self.specs, strict=True)
        return [array.astype(spec.dtype, copy=False) for array, spec in pairs]


class Shapes:
    def __init__(self, declared: Any) -> None:
        self.declared = declared
        if declared is not None and not callable(declared):
            _parse(declared, [])

    def of(self, guest: "Guest", call: "Call", inputs: Sequence[Spec]) -> Outputs:
        """A size is None where it follows a size of the inputs that is None."""
        if self.declared is not None:
            shapes = [spec.shape for spec in inputs]
            given = self.declared(*shapes) if callable(self.declared) else self.declared
            specs: list[Spec] = []
            template = _parse(given, specs)
            rows = shapes[0][0] if shapes and shapes[0] else None
            for index, (shape, dtype) in enumerate(specs):
                if shape[:1] == (None,):
                    specs[index] = Spec((rows, *shape[1:]), dtype)
            return Outputs(template, specs)
        # A new thread is outside every framework's trace, so a wrapped model really runs there.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_infer, guest, call, inputs).result()


def _infer(guest: "Guest", call: "Call", inputs: Sequence[Spec]) -> Outputs:
    is_open = any(None in spec.shape for spec in inputs)
    # Rows and lengths. The lengths are enough for a few strided layers, and far enough apart.
    trials = [_probe(guest, call, inputs, *sizes) for sizes in [(2, 32), (3, 67)][: 1 + is_open]]
    (template, first), (_, last) = trials[0], trials[-1]
    specs = []
    for one, other in zip(first, last, strict=False):
        shape = tuple([a if a == b else None for a, b in zip(one.shape, other.shape, strict=False)])
        specs.append(Spec(shape, FLOAT32 if is_float(one.dtype) else one.dtype))
    return Outputs(template, specs)


def _probe(
    guest: "Guest", call: "Call", inputs: Sequence[Spec], rows: int, length: int
) -> tuple[Any, list[Array]]:
    # Ones, because a mask or a length of zero can leave a model nothing to work on.
    arrays = [
        numpy.ones(
            [(length if i else rows) if n is None else n for i, n in enumerate(shape)], dtype
        )
        for shape, dtype in inputs
    ]
    with guest.running(False):
        statistics = [(shim, snapshot(shim.weights)) for shim in guest.shims]
        try:
            Y = guest.model.predict(call.fill(arrays, guest.model.ops.xp))
        except Exception as error:
            raise ShimError(
                f"Can't infer the output shapes of {guest.model.name!r}: it failed on ones of "
                f"{_describe(arrays)}. If it takes these shapes, declare what it returns with "
                f"output_shape.\n{type(error).__name__}: {error}"
            ) from error
        finally:
            for shim, saved in statistics:
                restore(shim.weights, saved)
    return flatten(Y)


def _parse(declared: Any, specs: list[Spec]) -> Any:
    """The structure of `declared`. Its shapes are added to `specs`."""
    if hasattr(declared, "shape") and hasattr(declared, "dtype"):
        dtype = getattr(declared.dtype, "as_numpy_dtype", declared.dtype)
        specs.append(Spec(tuple(declared.shape), numpy.dtype(dtype)))
    elif isinstance(declared, tuple | list) and all(map(_is_size, declared)):
        specs.append(Spec(tuple(declared), FLOAT32))
    elif isinstance(declared, tuple | list):
        return type(declared)([_parse(each, specs) for each in declared])
    elif isinstance(declared, dict):
        return {key: _parse(each, specs) for key, each in declared.items()}
    else:
        raise ShimError(
            f"output_shape holds {declared!r}. Pass a shape such as (None, 10), a tuple, list or "
            "dict of shapes, or a function from the inputs' shapes to those."
        )
    return structures.Gap


def _is_size(size: Any) -> bool:
    return size is None or (isinstance(size, numbers.Integral) and int(size) >= 0)


def _fits(array: Array, spec: Spec) -> bool:
    return (
        array.ndim == len(spec.shape)
        and all(size in (None, n) for size, n in zip(spec.shape, array.shape, strict=True))
        and is_float(array.dtype) == is_float(spec.dtype)
    )


def _keys(template: Any) -> list[str]:
    return [name for name, x in structures.named_leaves(template, "Y") if structures.is_gap(x)]


def _describe(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{each.dtype} {tuple(each.shape)}" for each in arrays) or "no arrays"
