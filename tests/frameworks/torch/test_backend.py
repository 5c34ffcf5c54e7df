"""The modes, types, buffers and saved state of a torch module."""

import threading

import numpy
import pytest
import torch
from thinc.api import Adam, PyTorchGradScaler
from torch import nn

import thinc_shims as ts
from tests.kits.torch_kit import Net
from tests.reference import close, random, same, train

X, DY = random(5, 4), random(5, 3)


def test_a_model_wholly_in_eval_mode_trains_with_dropout_and_keeps_its_modes():
    net = Net(rate=0.5).eval()
    model = ts.wrap(net)
    assert (model.begin_update(X)[0] != model.begin_update(X)[0]).any()
    assert not any(layer.training for layer in net.modules())
    assert not net.norm.running_mean.any()


def test_threads_that_predict_at_once_get_no_dropout():
    model, results = ts.wrap(Net(rate=0.5)), []
    expected = model.predict(X)
    threads = [
        threading.Thread(target=lambda: results.extend(model.predict(X) for _ in range(100)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 400 and all((expected == Y).all() for Y in results)
    assert model.shims[0].module.dropout.training


def test_a_forward_that_fails_midway_leaves_the_statistics():
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(7, 3))
    with pytest.raises(ts.ShimError, match=r"float32 \(5, 4\)"):
        ts.wrap(module).begin_update(X)
    assert not module[0].running_mean.any() and module[0].num_batches_tracked == 0


def test_zero_rows_pass_a_model_that_cannot_take_them():
    class Flatten(nn.Module):
        def forward(self, X):
            return X.view(len(X), -1)

    assert ts.wrap(Flatten()).predict(numpy.zeros((0, 2, 3), "f")).shape == (0, 6)


@ts.register("tests.stateful.v1")
class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("cache", torch.zeros(2), persistent=False)
        self.notes = None

    def forward(self, X):
        return self.second(self.first(X))

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        if state == "refused":
            raise ValueError("No.")
        self.notes = state


def test_a_rebuilt_module_has_its_ties_types_frozen_weights_and_extra_state():
    module = Stateful().to(torch.bfloat16)
    module.second.weight, module.count = module.first.weight, torch.tensor(2**60 + 1)
    module.first.bias.requires_grad_(False)
    module.notes = {"shape": (1, 2), 3: b"raw", "tensor": torch.arange(3), "inf": float("inf")}
    data = ts.wrap(module).to_bytes()
    model = ts.wrap(None).from_bytes(data)
    loaded = model.shims[0].module
    assert loaded.second.weight is loaded.first.weight and loaded.count == 2**60 + 1
    assert torch.equal(loaded.first.weight, module.first.weight)
    assert not loaded.first.bias.requires_grad and loaded.second.bias.dtype == torch.bfloat16
    assert repr(loaded.notes) == repr(module.notes) and model.to_bytes() == data


def test_extra_state_that_is_refused_or_cannot_be_stored_changes_nothing():
    module, model = Stateful(), ts.wrap(Stateful())
    module.notes, before = "refused", model.to_bytes()
    with pytest.raises(ts.LoadError, match=r"No\."):
        model.from_bytes(ts.wrap(module).to_bytes())
    assert model.to_bytes() == before
    module.notes = object()
    with pytest.raises(ts.ShimError, match="extra state"):
        ts.wrap(module).to_bytes()


def test_a_nan_leaves_no_trace_in_a_frozen_model_or_a_buffer_that_is_replaced():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = nn.Buffer(torch.zeros(4))

        def forward(self, X):
            self.mean = 0.9 * self.mean + 0.1 * X.detach().mean(0)
            return X

    module = Average()
    with pytest.warns(RuntimeWarning, match="put its statistics back"):
        train(ts.wrap(module), Adam(), X=X * numpy.nan)
    assert not module.mean.any()


def test_a_compiled_model_keeps_its_recipe_its_paths_and_its_mask():
    model = ts.wrap(torch.compile(Net(5), backend="eager"))
    assert same(ts.parameters(ts.wrap(None).from_bytes(model.to_bytes())), ts.parameters(model))
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0)
    compiled = ts.wrap_sequences(torch.compile(layer, backend="eager"))
    close(compiled.predict([X[:1], X[:2]])[1], layer(torch.tensor(X[:2])).detach().numpy())


def test_floats_do_not_take_the_type_of_an_embedding():
    module = nn.Linear(4, 3)
    outer = nn.Sequential(nn.Identity(), module)
    outer[0].table = nn.Embedding(2, 2).half()
    assert numpy.isfinite(ts.wrap(outer).predict(X * 1e6)).all()


@pytest.mark.parametrize("scale", [2**16, 2.0**16])
def test_a_mixed_precision_config_trains_on_the_cpu(scale):
    module = nn.Linear(4, 3)
    scaler = PyTorchGradScaler(True, init_scale=scale)
    model = ts.PyTorchWrapper_v2(module, mixed_precision=True, grad_scaler=scaler)
    close(model.begin_update(X)[1](DY), DY @ module.weight.detach().numpy(), 0.03)
    close(ts.gradients(model)["weight"], DY.T @ X, 0.03)
    assert abs(train(model, Adam(0.05), 150).predict(X) - 1).max() < 0.1
    assert module.weight.dtype == torch.float32


def test_a_skipped_step_does_not_count_in_a_cumulative_average():
    norm, X = nn.BatchNorm1d(4, momentum=None), random(8, 4)
    model = train(ts.wrap(norm), Adam(), 1, X=X)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        train(model, Adam(), 1, X=X * numpy.nan)
    train(model, Adam(), 1, X=X + 2)
    close(norm.running_mean.numpy(), X.mean(0) + 1)
