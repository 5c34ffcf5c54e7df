import torch

import thinc_shims as ts
from tests.reference import close, random
from thinc_shims.layers.windows import with_windows
from thinc_shims.shims.shim import EVALUATING


def test_windows_give_their_gradients_under_a_host_in_inference_mode():
    module = torch.nn.Linear(4, 3)
    windows = with_windows(ts.wrap_sequences(module, nO=3), 4, 1, False)
    docs, token = [random(2, 4), random(9, 4)], EVALUATING.set(True)
    try:
        Ys, backprop = windows(docs, False)
    finally:
        EVALUATING.reset(token)
    for dX, Y in zip(backprop(Ys), Ys, strict=True):
        close(dX, Y @ module.weight.detach().numpy())
