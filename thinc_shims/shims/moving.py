"""Moving a model between devices, with the gradients that it has gathered."""

import warnings

from thinc.backends import get_current_ops

from .. import devices
from ..errors import ShimError
from .backend import Backend
from .weights import Weights


def move(weights: Weights, gpu_id: devices.Device) -> None:
    """The optimizer's state and the float32 masters follow in the next step."""
    backend = weights.backend
    before = backend.gpu_id
    backend.fence()
    backend.to_device(gpu_id)
    if backend.gpu_id == before:
        return
    weights.moves += 1
    for slot in weights.refresh().slots:
        slot.segment = None
        if slot.gradient is not None:
            slot.gradient = devices.moved(slot.gradient, devices.device_of(weights.read(slot)))


def follow_thinc(backend: Backend) -> None:
    """After `require_gpu`, a model that is wrapped goes to the GPU as Thinc's own layers do."""
    if get_current_ops().name != "cupy" or backend._has_chosen_device:
        return
    try:
        backend.to_device(devices.current_gpu())
    except ShimError as error:
        warnings.warn(f"{type(backend.module).__name__} won't use the GPU. {error}", stacklevel=1)
