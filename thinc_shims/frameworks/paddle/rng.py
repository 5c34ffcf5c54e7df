"""Paddle's global random streams, as plain data."""

from typing import Any

import numpy
import paddle

from thinc_shims.backend.runtime import GlobalRng


def _devices() -> set[str]:
    return {"cpu", "gpu"} if paddle.get_device().startswith("gpu") else {"cpu"}


def _plain(stream: Any) -> list[Any]:
    device, seed, offset, engine = stream.__getstate__()
    return [device, seed, offset, bytes(engine)]


class PaddleRng(GlobalRng):
    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def get_state(self) -> dict[str, Any]:
        return {kind: [_plain(each) for each in paddle.get_rng_state(kind)] for kind in _devices()}

    def set_state(self, state: dict[str, Any]) -> None:
        for kind in _devices() & state.keys():
            streams = paddle.get_rng_state(kind)
            for index, (_, seed, offset, engine) in enumerate(state[kind][: len(streams)]):
                old = streams[index]
                stream_type: Any = type(old)
                streams[index] = stream_type.__new__(stream_type)
                streams[index].__setstate__((old.__getstate__()[0], seed, offset, list(engine)))
            paddle.set_rng_state(streams, kind)

    def arrays(self) -> dict[str, numpy.ndarray]:
        *_, engine = self.get_state()["cpu"][0]
        return {"paddle": numpy.array([int(word) for word in engine.split()], "uint64")}


RNG = PaddleRng()
