"""Mixed precision in torch, on the device that `--device` names."""

import pytest
import torch
from thinc.api import Adam, PyTorchGradScaler

from tests.conformance.device import ON_GPU, gradients, parameters, wrap
from tests.kits import torch_kit
from tests.reference import close, layer_weights, native, random, train

PAIRS, X = layer_weights(4, 16, 3), random(8, 4)
AUTOMATIC = torch.float16 if ON_GPU else torch.bfloat16


@pytest.mark.parametrize(
    ("setting", "dtype"),
    [(True, AUTOMATIC), ("bfloat16", torch.bfloat16), ("float16", torch.float16)],
)
def test_passes_run_in_16_bits_and_weights_stay_in_32(setting, dtype):
    module, seen = torch_kit.dense(PAIRS), set()
    module.register_forward_hook(lambda _, __, Y: seen.add(Y.dtype))
    model, optimizer = wrap(module, mixed_precision=setting), Adam(0.01)
    train(model, optimizer, 30, X)
    assert seen == {dtype} and {x.dtype for x in module.parameters()} == {torch.float32}
    steps = max(optimizer.nr_update.values())  # Less those that the loss scale took to settle.
    assert steps == 30 if dtype is torch.bfloat16 else 20 < steps < 30
    close(model.predict(X), train(native(PAIRS), Adam(0.01), steps, X).predict(X), 0.05)


def test_a_loss_scale_keeps_gradients_that_float16_would_lose():
    def gradient(**options):
        model = wrap(torch_kit.dense(PAIRS), **options)
        model.begin_update(X)[1](random(8, 3) * 1e-8)
        return gradients(model)["0.weight"] * 1e8

    assert not gradient(mixed_precision="float16", grad_scaler=PyTorchGradScaler(False)).any()
    close(gradient(mixed_precision="float16"), gradient(), 0.02)
    assert parameters(wrap(torch_kit.dense(PAIRS), mixed_precision=True))["0.bias"].dtype == "f"


def test_torchs_own_scaler_gives_its_settings():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=5)
    scale = wrap(torch.nn.Linear(4, 3), grad_scaler=scaler).shims[0]._loss_scale
    assert (scale.scale, scale.growth_interval) == (8, 5)
