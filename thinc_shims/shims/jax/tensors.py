"""Arrays to JAX arrays and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy

from ...arrays import Array, aligned_copy, check_integers, on
from ...errors import ShimError


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, jax.Array)


def is_key(tensor: jax.Array) -> bool:
    return jnp.issubdtype(tensor.dtype, jax.dtypes.prng_key)


def is_differentiable(tensor: jax.Array) -> bool:
    return jnp.issubdtype(tensor.dtype, jnp.inexact)


def to_tensor(array: Array, like: jax.Array | None = None) -> jax.Array:
    """Shares the memory of an aligned array, which must not change afterwards."""
    if like is None:
        return jax.device_put(on(numpy, array))
    tensor = jax.device_put(on(numpy, array), like.sharding if like.committed else None)
    if is_key(like):
        return jax.random.wrap_key_data(tensor, impl=jax.random.key_impl(like))
    return tensor


def to_array(tensor: Any) -> numpy.ndarray:
    """A read-only view of an array on the CPU, and a copy of any other."""
    return numpy.asarray(jax.random.key_data(tensor) if is_key(tensor) else tensor)


def adopted(value: Any, name: str) -> jax.Array:
    """A NumPy array or a number that the user gave as a variable, as a JAX array of its own."""
    array = numpy.asarray(value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    check_integers(array, dtype, name)
    return to_tensor(aligned_copy(array, dtype))


def device(gpu_id: int | None) -> Any:
    if gpu_id is None:
        return jax.local_devices(backend="cpu")[0]
    gpus = [each for each in jax.local_devices() if each.platform == "gpu"]
    if gpu_id >= len(gpus):
        raise ShimError(
            f"There is no GPU {gpu_id}: JAX finds {len(gpus)}. The model stays where it is."
        )
    return gpus[gpu_id]
