"""How the fused step reaches some weights of a model, and how they get its results."""

from collections.abc import Sequence
from typing import Any

from thinc_shims.arrays import FLOAT32, LINE, Array, Location, address_of, aligned_empty
from thinc_shims.optimizers.step import locate_arrays
from thinc_shims.packing import Packing


class Exchange:
    """The exchange with a backend that is `in_place`. It serves for as long as its handles do."""

    def __init__(self, internals: Any, handles: Sequence[Any]) -> None:
        self.internals, self.handles = internals, handles

    def locate(self) -> Location | None:
        """Find the weights as they are now. Return None unless the kernel can take all of them."""
        return self.internals.locate(self.handles)

    def allocate(self, weights: Location) -> list[int]:
        """Return the address for each weight's result."""
        return weights.addresses

    def finish(self, is_stepped: bool) -> None:
        """Make the results the weights, if the kernel has written them."""


class NewArrays(Exchange):
    """The exchange with a framework whose memory must not be written, on the CPU."""

    def __init__(self, internals: Any, handles: Sequence[Any]) -> None:
        super().__init__(internals, handles)
        self._shapes: Sequence[Any] = ()
        self._packing = Packing(())
        # The arrays whose addresses are in use during a step.
        self._values: Sequence[Array] = ()
        self._results: Sequence[Array] = ()

    def locate(self) -> Location | None:
        values = self.internals.read_all(self.handles)
        if (found := locate_arrays(values)) is None or found.device is not None:
            return None
        if found.shapes != self._shapes:
            self._shapes, self._packing = found.shapes, Packing(found.shapes, LINE)
        self._values = values
        return found

    def allocate(self, weights: Location) -> list[int]:
        packing = self._packing
        flat = aligned_empty((packing.size,), FLOAT32)
        others = [aligned_empty(tuple(weights.shapes[i]), FLOAT32) for i in packing.others]
        self._results = (flat, *others)
        return self.addresses(self._results)

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        """Find each weight in a flat array of the small ones, and the others after it."""
        first, *others = map(address_of, arrays)
        return self._packing.merged([first + 4 * start for start in self._packing.starts], others)

    def finish(self, is_stepped: bool) -> None:
        results, self._values, self._results = self._results, (), ()
        if is_stepped:
            self.write(results)

    def write(self, results: Sequence[Array]) -> None:
        arrays = self._packing.merged(self._packing.views(results[0]), results[1:])
        self.internals.write_all(self.handles, arrays)
