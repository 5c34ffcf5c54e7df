from typing import Any

import numpy
import paddle
from paddle import nn

from thinc_shims import wrap as wrapped  # noqa: F401

from . import DECAY, HEADS, RATE, Step, Workload


class Recurrent(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, direction="bidirect")

    def forward(self, X: paddle.Tensor) -> paddle.Tensor:
        return self.lstm(X)[0]


def model(workload: Workload) -> nn.Layer:
    width, depths = workload.width, range(workload.depth)
    if workload.kind == "lstm":
        return Recurrent(width)
    if workload.kind == "encoder":
        sizes = (width, HEADS, 4 * width, 0.0)
        return nn.Sequential(*[nn.TransformerEncoderLayer(*sizes) for _ in depths])
    return nn.Sequential(*[x for _ in depths for x in (nn.Linear(width, width), nn.ReLU())])


def _feeder(X: Any) -> Step:
    if isinstance(X, numpy.ndarray):
        return lambda: paddle.to_tensor(X)
    return paddle.from_dlpack(X).detach


def native_step(layer: nn.Layer, X: Any) -> Step:
    clip, feed = nn.ClipGradByNorm(1.0), _feeder(X)
    optimizer = paddle.optimizer.AdamW(
        RATE, parameters=layer.parameters(), weight_decay=DECAY, grad_clip=clip
    )

    def step() -> None:
        inputs = feed()
        inputs.stop_gradient = False
        Y = layer(inputs)
        Y.backward(Y.detach() - 1)
        optimizer.step()
        optimizer.clear_grad()

    return step


def native_predict(layer: nn.Layer, X: Any) -> Step:
    feed = _feeder(X)
    for each in layer.sublayers(include_self=True):
        each.training = False  # `eval` would also switch a flag for the whole process.

    def predict() -> Any:
        with paddle.no_grad():
            Y = layer(feed())
        return Y.numpy() if isinstance(X, numpy.ndarray) else Y

    return predict
