"""Updates that an optimizer function makes after `finish_update` has returned.

spaCy's `rehearse` keeps the weights and changes them later. That works for Thinc's own layers,
whose arrays are the weights.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from thinc_shims.arrays import Array, module_of, on_host
from thinc_shims.optimizers.table import Key


class DeferredUpdates(dict[Key, tuple[Array, Array, weakref.ref]]):
    """The arrays that an optimizer function was given, and may still change.

    Each entry is the array, a copy of it as it was last seen, and the optimizer's view of it.
    """

    def through(self, optimizer: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the optimizer so that it gets arrays of its own, watched while it keeps them."""

        def update(key: Key, weights: Array, gradient: Array) -> Any:
            array = weights.copy()
            view = array.view()
            returned = optimizer(key, view, gradient)
            self[key] = (array, array.copy(), weakref.ref(view))
            return returned

        return update

    def changes(self) -> Iterator[tuple[Key, Array]]:
        """Yield the arrays that have changed, and stop watching those and any that were let go."""
        entries = list(self.items())
        answers = [module_of(x).array_equal(x, seen, equal_nan=True) for _, (x, seen, _) in entries]
        for (key, (array, _, view)), is_same in zip(entries, on_host(answers), strict=True):
            is_changed = not is_same
            if is_changed or view() is None:
                del self[key]
            if is_changed:
                yield key, array
