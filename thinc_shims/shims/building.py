"""Making the variables of a lazy model, without leaving it half built."""

import copy

from thinc.types import ArgsKwargs

from .backend import Backend


def spare(backend: Backend) -> Backend | None:
    """A copy on which to try a build first. None for a model that can't be copied."""
    try:
        return copy.deepcopy(backend)
    except Exception:
        return None


def build(backend: Backend, inputs: ArgsKwargs) -> None:
    if backend.is_lazy():
        # A build that fails midway leaves the first layers sized for the wrong input.
        if (other := spare(backend)) is not None:
            other.build(inputs)
        backend.build(inputs)
