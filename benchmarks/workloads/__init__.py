"""The models that are timed, and each framework's own way to train and run them.

A framework's module has `model(workload)`, `wrapped(model)`, `native_step(model, X)` and
`native_predict(model, X)`. On the CPU `X` is a NumPy array, and a prediction ends as one. On a GPU
it is a CuPy array, and the input and the prediction stay there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import thinc.api

RATE, DECAY = 1e-4, 0.01
HEADS = 4

Step = Callable[[], Any]


class Workload(NamedTuple):
    kind: str
    depth: int
    shape: tuple[int, ...]  # Of a batch.
    calls: int  # In a round.

    @property
    def width(self) -> int:
        return self.shape[-1]


WORKLOADS = {
    "small": Workload("dense", 4, (32, 64), 100),
    "wide": Workload("dense", 8, (32, 1024), 5),
    "encoder": Workload("encoder", 4, (8, 32, 256), 3),
    "lstm": Workload("lstm", 1, (16, 32, 128), 5),
}


def thinc_step(model: thinc.api.Model, X: Any) -> Step:
    optimizer = thinc.api.Adam(RATE, L2=DECAY, use_averages=False)

    def step() -> None:
        Y, backprop = model.begin_update(X)
        backprop(Y - 1)
        model.finish_update(optimizer)

    return step
