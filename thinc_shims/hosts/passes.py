"""One forward pass of a hosted model, and its backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy
from thinc.types import ArgsKwargs, Padded, Ragged
from thinc.util import is_xp_array

from .. import structures
from ..arrays import FLOAT32, Array, address_of, aligned_copy, for_thinc, is_adoptable, is_float
from ..errors import ShimError
from ..layers import converters, wrapper
from .entries import Native, unlocked

if TYPE_CHECKING:
    from .guest import Call, Guest

# A compiler may fold a small gradient into a constant of its program, which a host must not change.
_MAX_FOLDED_BYTES = 2**17


def refuse_sequences(obj: Any, verb: str) -> None:
    for leaf in structures.leaves(obj, lambda x: isinstance(x, Ragged | Padded)):
        raise ShimError(
            f"A hosted model {verb} arrays, not a {type(leaf).__name__}. Chain it with a layer "
            "that converts, such as list2ragged, ragged2list or padded2list."
        )


def flatten(Y: Any) -> tuple[Any, list[Array]]:
    refuse_sequences(Y, "returns")
    Y = structures.map_leaves(lambda x: numpy.asarray(x) if isinstance(x, numpy.number) else x, Y)
    return structures.hollow(Y, is_xp_array), structures.leaves(Y, is_xp_array)


class Pass:
    def __init__(
        self,
        guest: "Guest",
        call: "Call",
        arrays: Sequence[Array | None],
        Y: Any,
        backprop: Callable[[Any], Any] | None,
        wanted: Sequence[bool],
    ) -> None:
        self.guest, self.call, self.backprop, self.wanted = guest, call, backprop, wanted
        self.template, outputs = flatten(Y)
        # Copies, because a backprop may read the output and the host may change it in place.
        self.outputs = [aligned_copy(x, FLOAT32 if is_float(x.dtype) else None) for x in outputs]
        self.statistics: dict[int, Array] = {}
        self._shapes = [(x.shape, x.dtype) for x in self.outputs]
        self._given = [None if x is None else (x.shape, x.dtype) for x in arrays]
        self._native = {x: x.read() for x in guest.entries if isinstance(x, Native)}

    def take_outputs(self) -> list[Array]:
        outputs, self.outputs = self.outputs, []
        return outputs

    def zeros(self, index: int) -> Array:
        """For a host that must have a gradient for an array which has none."""
        shape, dtype = self._given[index] or ((), FLOAT32)
        return numpy.zeros(shape, dtype)

    def fill(self, tensors: Sequence[Any]) -> Any:
        return structures.replace(self.template, structures.is_gap, tensors)

    def backward(self, gradients: Sequence[Array | None], again: bool = False) -> list[Any]:
        """For each of the forward's arrays None, or a gradient that is the host's to keep.

        again: The host may call this once more.
        """
        guest, size = self.guest, self.call.size
        assert self.backprop is not None
        with guest.running(not self.call.training), self._rewound(), self._retaining(again):
            # What the user's own backprops have left stays apart from the host's gradients.
            before = [entry.swap_gradient(None) for entry in guest.entries]
            try:
                dX = self.backprop(self._dY(gradients))
            finally:
                d_weights = [x.swap_gradient(y) for x, y in zip(guest.entries, before, strict=True)]
        guest.rest()
        found = self._d_inputs(dX) + (d_weights if guest.host_owns else [numpy.zeros((), FLOAT32)])
        results: list[Array | None] = [None] * len(self._given)
        taken: set[int] = set()
        for index, (gradient, given) in enumerate(zip(found, self._given, strict=False)):
            if gradient is None or given is None or not self.wanted[index]:
                continue
            if index >= size and gradient.nbytes > _MAX_FOLDED_BYTES and gradient.dtype == given[1]:
                gradient = unlocked(gradient)
                # A framework may give one tensor as the gradient of two weights.
                if is_adoptable(gradient) and address_of(gradient) not in taken:
                    taken.add(address_of(gradient))
                    results[index] = gradient
                    continue
            results[index] = aligned_copy(gradient, given[1])
        return results

    def _dY(self, gradients: Sequence[Array | None]) -> Any:
        model = self.guest.model
        xp = model.ops.xp
        # Zeros times an infinite slope are NaN, but only our own layer is sure to take None.
        takes_none = (
            model._func is wrapper.forward
            and model.attrs["convert_outputs"] is converters.convert_outputs
        )
        arrays = []
        for gradient, (shape, dtype) in zip(gradients, self._shapes, strict=True):
            if gradient is not None and is_float(dtype):
                arrays.append(for_thinc(gradient, xp))
            else:
                arrays.append(None if takes_none else xp.zeros(shape, FLOAT32))
        return self.fill(arrays)

    def _d_inputs(self, dX: Any) -> list[Array | None]:
        size = self.call.size
        if not any(self.wanted[:size]):
            return [None] * size
        if isinstance(dX, ArgsKwargs) and not isinstance(self.call.template, ArgsKwargs):
            dX = dX.kwargs or dX.args
        found = []
        pairs = structures.match(self.call.template, dX, structures.is_gap, "dX")
        for (name, _, gradient), given, is_wanted in zip(
            pairs, self._given, self.wanted, strict=False
        ):
            gradient = numpy.asarray(gradient) if isinstance(gradient, numpy.number) else gradient
            if is_wanted and given and (not is_xp_array(gradient) or gradient.shape != given[0]):
                raise ShimError(
                    f"The backprop of {self.guest.model.name!r} gave "
                    f"{getattr(gradient, 'shape', gradient)!r} as {name}, but the host needs a "
                    f"gradient of shape {given[0]}. Return one, or stop that input's gradient."
                )
            found.append(gradient if is_wanted else None)
        return found

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        """Native layers may read their weights again. Wrapped ones rewind by themselves."""
        current = {entry: entry.read() for entry in self._native}
        try:
            for entry, value in self._native.items():
                entry.write(value)
            yield
        finally:
            for entry, value in current.items():
                entry.write(value)

    @contextlib.contextmanager
    def _retaining(self, again: bool) -> Iterator[None]:
        shims = [shim for shim in self.guest.shims if not shim.retain_graph] if again else []
        try:
            for shim in shims:
                shim.retain_graph = True
            yield
        finally:
            for shim in shims:
                shim.retain_graph = False
