"""CuPy's side of a GPU. A device is the number of a GPU, or None for the CPU."""

import contextlib
import importlib.util
from typing import Any

import numpy

from .errors import MissingFrameworkError
from .private_api import PrivateName

Device = int | None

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
    return None if isinstance(array, numpy.ndarray) else array.device.id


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


_RANDOM_STATES = PrivateName(
    "cupy.random", "_generator._random_states", "each checkpoint seeds the GPU, even if it is idle"
)


def has_random_state() -> bool:
    """Tell whether CuPy has drawn random numbers, without starting a GPU to find out."""
    states = _RANDOM_STATES.get()
    return bool(cupy().cuda.is_available() if states is None else states)
