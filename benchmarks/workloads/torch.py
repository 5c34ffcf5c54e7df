from typing import Any

import numpy
import torch
from torch import nn

from thinc_shims import wrap as wrapped  # noqa: F401

from . import DECAY, HEADS, RATE, Step, Workload


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)

    def forward(self, X: torch.Tensor) -> torch.Tensor:
        return self.lstm(X)[0]


def model(workload: Workload) -> nn.Module:
    width, depths = workload.width, range(workload.depth)
    if workload.kind == "lstm":
        return Recurrent(width)
    if workload.kind == "encoder":
        sizes = (width, HEADS, 4 * width, 0.0)
        return nn.Sequential(
            *[nn.TransformerEncoderLayer(*sizes, batch_first=True) for _ in depths]
        )
    return nn.Sequential(*[x for _ in depths for x in (nn.Linear(width, width), nn.ReLU())])


def _feeder(X: Any) -> Step:
    if isinstance(X, numpy.ndarray):
        return lambda: torch.from_numpy(X)
    return torch.from_dlpack(X).detach


def native_step(module: nn.Module, X: Any) -> Step:
    feed = _feeder(X)
    weights = list(module.to(feed().device).parameters())
    optimizer = torch.optim.AdamW(weights, RATE, weight_decay=DECAY, fused=True)

    def step() -> None:
        Y = module(feed().requires_grad_(X.dtype.kind == "f"))
        Y.backward(Y.detach() - 1)
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def native_predict(module: nn.Module, X: Any) -> Step:
    feed = _feeder(X)
    module.to(feed().device).eval()

    def predict() -> Any:
        with torch.no_grad():
            Y = module(feed())
        return Y if Y.is_cuda else Y.numpy()

    return predict
