"""Keras in this process: the framework that it is set to run on, and the backend for that."""

from collections.abc import Iterator, Sequence

import keras

from thinc_shims.backend.contract import Backend
from thinc_shims.backend.runtime import Runtime
from thinc_shims.errors import ShimError
from thinc_shims.framework import get_framework, require

_UNDER_KERAS = ("tensorflow", "torch", "jax")

if keras.backend.backend() not in _UNDER_KERAS:
    raise ShimError(
        f"Keras is set to its {keras.backend.backend()} backend, which can't be wrapped. "
        f"Set KERAS_BACKEND to one of: {', '.join(_UNDER_KERAS)}."
    )


BELOW = get_framework(keras.backend.backend())
"""The framework under Keras."""


class KerasRuntime(Runtime):
    name = BELOW.name
    pool = BELOW.runtime.pool

    def backends(self) -> Sequence[type[Backend]]:
        return (require(f"{__package__}.on_{BELOW.name}").BACKEND,)

    def gpu_count(self) -> int:
        return BELOW.runtime.gpu_count()

    def describe(self) -> Iterator[str]:
        yield f"on {BELOW.name}"

    def survive_fork(self, backend: Backend) -> bool:
        return BELOW.runtime.survive_fork(backend)


RUNTIME = KerasRuntime()
