"""Paddle's global random streams, as plain data."""

from typing import Any

import paddle


def get_state() -> dict[str, Any]:
    return {kind: [_plain(each) for each in paddle.get_rng_state(kind)] for kind in _devices()}


def set_state(state: dict[str, Any]) -> None:
    for kind in _devices() & state.keys():
        streams = paddle.get_rng_state(kind)
        for index, (_, seed, offset, engine) in enumerate(state[kind][: len(streams)]):
            old = streams[index]
            stream_type: Any = type(old)
            streams[index] = stream_type.__new__(stream_type)
            streams[index].__setstate__((old.__getstate__()[0], seed, offset, list(engine)))
        paddle.set_rng_state(streams, kind)


def _devices() -> set[str]:
    return {"cpu", "gpu"} if paddle.get_device().startswith("gpu") else {"cpu"}


def _plain(stream: Any) -> list[Any]:
    device, seed, offset, engine = stream.__getstate__()
    return [device, seed, offset, bytes(engine)]
