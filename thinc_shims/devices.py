"""CuPy's side of a GPU. A device is the number of a GPU, or None for the CPU."""

import collections
import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any, ClassVar

import numpy

from .errors import MissingFrameworkError
from .private_api import PrivateName

Device = int | None

_ON_HOST = (numpy.ndarray, numpy.generic)

HAS_CUPY = importlib.util.find_spec("cupy") is not None


def cupy() -> Any:
    """Import CuPy, or raise an error that says how to install it."""
    if not HAS_CUPY:
        raise MissingFrameworkError(
            'A GPU needs CuPy, which is not installed. Run: pip install "thinc-shims[cuda13x]", '
            "or cuda12x for CUDA 12."
        )
    return importlib.import_module("cupy")


def device_of(array: Any) -> Device:
    return None if isinstance(array, _ON_HOST) else array.device.id


def current_gpu() -> int:
    return int(cupy().cuda.runtime.getDevice())


def selected(device: Device) -> contextlib.AbstractContextManager[Any]:
    """Make a device the current one inside a block.

    CuPy allocates and launches on the current GPU, wherever the operands are.
    """
    return contextlib.nullcontext() if device is None else cupy().cuda.Device(device)


def moved(array: Any, device: Device) -> Any:
    """Return the array on `device`, with no copy if it is there already."""
    if device_of(array) == device:
        return array
    if device is None:
        return array.get()
    with selected(device):
        return cupy().asarray(array)


def stream(device: int) -> Any:
    return cupy().cuda.get_current_stream(device)


def synchronize(device: int) -> None:
    """Wait for the streams of every framework."""
    cupy().cuda.Device(device).synchronize()


class Download:
    """A small array on its way to the host, for which nothing waits until it is read."""

    # These keep their pinned memory, which CuPy would hand out again while it is being written.
    _running: ClassVar[collections.deque["Download"]] = collections.deque()

    def __init__(self, array: Any) -> None:
        self._array, self._event = array, None
        if isinstance(array, (*_ON_HOST, bool)):
            return
        flat = array.ravel()
        pinned = importlib.import_module("cupyx").empty_pinned(flat.shape, flat.dtype)
        with selected(array.device.id):
            flat.get(out=pinned, blocking=False)
            self._array, self._event = pinned.reshape(array.shape), stream(array.device.id).record()
        take_while(lambda each: each.is_done, self._running)
        self._running.append(self)

    @property
    def is_done(self) -> bool:
        return self._event is None or self._event.done

    def read(self) -> Any:
        if self._event is not None and not self._event.done:
            self._event.synchronize()
        return self._array


def take_while(test: Callable[[Any], bool], queue: collections.deque) -> list[Any]:
    """Remove the first items that pass a test from a queue, which threads may share."""
    taken = []
    with contextlib.suppress(IndexError):
        while test(item := queue.popleft()):
            taken.append(item)
        queue.appendleft(item)
    return taken


_RANDOM_STATES = PrivateName(
    "cupy.random", "_generator._random_states", "each checkpoint seeds the GPU, even if it is idle"
)


def has_random_state() -> bool:
    """Tell whether CuPy has drawn random numbers, without starting a GPU to find out."""
    states = _RANDOM_STATES.get()
    return bool(cupy().cuda.is_available() if states is None else states)
