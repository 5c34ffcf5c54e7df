"""Paddle's global random state, as plain data."""

from typing import Any

import numpy
import paddle

from thinc_shims.backend.runtime import GlobalRng


def _devices() -> set[str]:
    return {"cpu", "gpu"} if paddle.get_device().startswith("gpu") else {"cpu"}


def _plain(rng: Any) -> list[Any]:
    device, seed, offset, engine = rng.__getstate__()
    return [device, seed, offset, bytes(engine)]


class PaddleRng(GlobalRng):
    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def get_state(self) -> dict[str, Any]:
        return {kind: [_plain(each) for each in paddle.get_rng_state(kind)] for kind in _devices()}

    def set_state(self, state: dict[str, Any]) -> None:
        for kind in _devices() & state.keys():
            states = paddle.get_rng_state(kind)
            for index, (_, seed, offset, engine) in enumerate(state[kind][: len(states)]):
                old = states[index]
                state_type: Any = type(old)
                states[index] = state_type.__new__(state_type)
                states[index].__setstate__((old.__getstate__()[0], seed, offset, list(engine)))
            paddle.set_rng_state(states, kind)

    def arrays(self) -> dict[str, numpy.ndarray]:
        *_, engine = self.get_state()["cpu"][0]
        return {"paddle": numpy.array([int(word) for word in engine.split()], "uint64")}


RNG = PaddleRng()
