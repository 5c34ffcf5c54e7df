"""The tensors that a Paddle layer writes to, and Paddle's random stream."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy

from ... import structures
from ...shims.paddle import randomness
from .watching import Seen


@contextlib.contextmanager
def watching(backend: Any, seen: Seen) -> Iterator[None]:
    given: list[Any] = []
    variables: list[Any] = []

    def before(_layer: Any, args: Any, kwargs: Any) -> None:
        tensors = structures.leaves((args, kwargs), backend.is_tensor)
        given[:] = [(x, x.inplace_version, backend.to_array(x).copy()) for x in tensors]
        variables[:] = [(x, x.inplace_version) for _, x, _ in backend.variables()]

    def after(*_: Any) -> None:
        seen.written |= {id(x) for x, version in variables if x.inplace_version != version}
        for index, (tensor, version, value) in enumerate(given):
            has_changed = backend.to_array(tensor).tobytes() != value.tobytes()
            if has_changed or tensor.inplace_version != version:
                seen.written_inputs.append((index, value))

    with contextlib.ExitStack() as stack:
        stack.callback(backend.module.register_forward_pre_hook(before, with_kwargs=True).remove)
        stack.callback(backend.module.register_forward_post_hook(after).remove)
        yield


def stream_states() -> dict[str, numpy.ndarray]:
    *_, engine = randomness.get_state()["cpu"][0]
    return {"paddle": numpy.array([int(word) for word in engine.split()], "uint64")}


def keep_streams(stack: contextlib.ExitStack) -> None:
    stack.callback(randomness.set_state, randomness.get_state())
