"""Trial runs that build a lazy model, or find its outputs for a batch of zero rows."""

import copy
import itertools
import operator
from typing import Any

from thinc.types import ArgsKwargs

from thinc_shims import pytree
from thinc_shims.backend.contract import Backend
from thinc_shims.backend.effects import undone
from thinc_shims.backend.tensors import full
from thinc_shims.framework import passes_through
from thinc_shims.interrupts import uninterrupted

_shape_of = operator.itemgetter(0)


def try_copy(backend: Backend) -> Backend | None:
    """Copy a backend for a trial build, or return None if its model can't be copied."""
    try:
        return copy.deepcopy(backend)
    except Exception:
        return None


def build(backend: Backend, inputs: ArgsKwargs) -> None:
    """Build a lazy model, first on a copy if it can be copied."""
    if backend.is_lazy():
        # A build that fails midway leaves the first layers sized for the wrong input.
        if (other := try_copy(backend)) is not None:
            other.build(inputs)
        with uninterrupted():
            backend.build(inputs)


def is_empty(tensor: Any) -> bool:
    return 0 in tuple(tensor.shape)


def has_empty(backend: Backend, inputs: ArgsKwargs) -> bool:
    if type(inputs) is pytree.FlatInputs:
        return 0 in itertools.chain.from_iterable(map(_shape_of, inputs.forms))
    return any(map(is_empty, pytree.leaves(inputs, backend.is_tensor)))


def empty_outputs(backend: Backend, inputs: ArgsKwargs) -> Any | None:
    """Return the model's outputs if all of them would be empty, without running it on no rows.

    The empty axes are given sizes 2 and 3 in turn, which shows how the outputs follow them.
    """
    with undone(backend):
        try:
            build(backend, _filled(backend, inputs, 2))
            two, three = (backend.predict(_filled(backend, inputs, size)) for size in (2, 3))
        except Exception as error:
            if passes_through(error):
                raise
            return None  # The real call will say what is wrong with the real input.
    outputs = []
    pairs = zip(*(pytree.leaves(Y, backend.is_tensor) for Y in (two, three)), strict=False)
    for small, large in pairs:
        shape = [3 * a - 2 * b for a, b in zip(small.shape, large.shape, strict=False)]
        if min(shape, default=1) != 0:
            return None
        outputs.append(full(backend, shape, 0, backend.to_array(small).dtype))
    return pytree.replace(two, backend.is_tensor, outputs) if outputs else None


def _filled(backend: Backend, inputs: ArgsKwargs, size: int) -> ArgsKwargs:
    def fill(leaf: Any) -> Any:
        if not backend.is_tensor(leaf) or not is_empty(leaf):
            return leaf
        dtype = backend.to_array(leaf).dtype
        # Zeros won't do, because a mask or a length of zero can leave a model nothing to work on.
        return full(backend, [n or size for n in leaf.shape], 1, dtype)

    return pytree.map_leaves(fill, inputs)
