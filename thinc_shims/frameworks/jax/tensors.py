"""Arrays to JAX arrays and back."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from thinc_shims import devices
from thinc_shims.arrays import (
    FLOAT32,
    Array,
    aligned_copy,
    aligned_empty,
    check_integers,
    check_numeric,
    in_native_order,
    on,
)
from thinc_shims.errors import no_such_gpu

from . import _compat


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, jax.Array)


def is_key(tensor: jax.Array) -> bool:
    return tensor.dtype is not FLOAT32 and jnp.issubdtype(tensor.dtype, jax.dtypes.prng_key)


def is_differentiable(tensor: jax.Array) -> bool:
    return tensor.dtype is FLOAT32 or jnp.issubdtype(tensor.dtype, jnp.inexact)


@functools.cache
def only_cpu() -> Any:
    """Return the sharding of every array if JAX has one CPU device and no other, or else None."""
    first, *others = jax.devices()
    if others or first.platform != "cpu":
        return None
    with jax.ensure_compile_time_eval():
        return jax.device_put(numpy.zeros((), FLOAT32), first).sharding


def device_of(tensor: jax.Array) -> Any:
    """Return an array's device, or None if it is spread over several."""
    first, *others = tensor.devices()
    return None if others else first


def gpu_id_of(device: Any) -> devices.Device:
    return device.local_hardware_id if device is not None and device.platform == "gpu" else None


def placed(array: Array, device: Any = None, committed: bool = False) -> jax.Array:
    """Put an array on `device`.

    An aligned array that is there already shares its memory, and must not change afterwards.
    """
    if type(array) is numpy.ndarray:
        if array.dtype is FLOAT32 and only_cpu() is not None:
            return on_cpu(array, committed)
    elif array.size and gpu_id_of(device) == array.device.id:
        with devices.selected(array.device.id):
            return jax.dlpack.from_dlpack(array)
    return jax.device_put(on(numpy, array), device)


def on_cpu(array: numpy.ndarray, committed: bool) -> jax.Array:
    """Convert an array of float32 faster than `placed`, where JAX has `only_cpu`."""
    cpu, put = only_cpu(), _compat.BATCHED_DEVICE_PUT.value
    if put is None or _compat.SHAPED_ARRAY.value is None:
        return _compat.checked_device_put(array, cpu if committed else None)
    return put(_compat.float32_type(array.shape), cpu, [array], _local_devices(), committed)


@functools.cache
def _local_devices() -> list[Any]:
    return jax.local_devices()


def to_tensor(array: Array, like: jax.Array | None = None) -> jax.Array:
    """Convert an array to a JAX array that is placed as `like` is, and is a key if that is."""
    if like is None or (only_cpu() and array.dtype is FLOAT32):
        return placed(array, committed=like is not None and like.committed)
    if gpu_id_of(device := device_of(like)) is not None:
        tensor = placed(array, device)
    else:
        tensor = jax.device_put(on(numpy, array), like.sharding if like.committed else None)
    if is_key(like):
        return jax.random.wrap_key_data(tensor, impl=jax.random.key_impl(like))
    return tensor


def own_tensors(arrays: Sequence[Array]) -> list[jax.Array]:
    """Make arrays of JAX's that the caller may keep and free, on the devices of these.

    CuPy would reuse its memory once JAX lets go of it, which may be before JAX has read it.
    """
    if all(isinstance(array, numpy.ndarray) for array in arrays):
        return list(map(to_tensor, arrays))
    views = [placed(array, _gpus().get(devices.device_of(array))) for array in arrays]
    return jax.block_until_ready(list(map(jnp.copy, views)))


def to_array(tensor: Any) -> Array:
    """Return a view, not to be written, of an array on the CPU or one GPU. Copy any other."""
    if tensor.dtype is not FLOAT32 and is_key(tensor):
        tensor = jax.random.key_data(tensor)
    gpu_id = gpu_id_of(device_of(tensor)) if devices.HAS_CUPY and is_tensor(tensor) else None
    if gpu_id is None:
        return numpy.asarray(tensor)
    if not tensor.size:  # It has no memory to share.
        return aligned_empty(tensor.shape, tensor.dtype, gpu_id)
    with devices.selected(gpu_id):
        return devices.cupy().from_dlpack(tensor)


def adopted(value: Any, name: str) -> jax.Array:
    """Copy a NumPy array or a number that the user gave as a variable into a JAX array."""
    array = numpy.asarray(value)
    check_numeric(array, name)
    dtype = jax.dtypes.canonicalize_dtype(in_native_order(array.dtype))
    check_integers(array, dtype, name)
    return to_tensor(aligned_copy(array, dtype))


def _gpus() -> dict[devices.Device, Any]:
    return {gpu_id_of(each): each for each in jax.local_devices() if each.platform == "gpu"}


def gpu_count() -> int:
    return len(_gpus())


def device(gpu_id: int | None) -> Any:
    """Return JAX's object for a device, or raise `ShimError` if there is no such GPU."""
    if gpu_id is None:
        return jax.local_devices(backend="cpu")[0]
    if gpu_id not in (gpus := _gpus()):
        raise no_such_gpu(gpu_id, "JAX", len(gpus))
    return gpus[gpu_id]
