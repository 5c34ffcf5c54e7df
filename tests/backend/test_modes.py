"""A model's own `train` method is honoured. The reference is the framework's own loop."""

import numpy
import paddle
import pytest
import torch
from thinc.api import SGD

from tests.reference import close, random, train
from thinc_shims import wrap

X, BASE, DELTA = random(5, 4), random(4, 3), random(4, 3, seed=1)


class TorchAdapted(torch.nn.Module):
    """Like loralib's layers, it keeps its delta merged into its weight in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.base = torch.nn.Parameter(torch.tensor(BASE), requires_grad=False)
        self.delta, self.merged = torch.nn.Parameter(torch.tensor(DELTA)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.base.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, X):
        return X @ (self.base if self.merged else self.base + self.delta)


class PaddleAdapted(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.base, self.delta = (self.create_parameter([4, 3]) for _ in range(2))
        self.base.set_value(BASE)
        self.delta.set_value(DELTA)
        self.base.stop_gradient, self.merged = True, False

    def merge(self, merged):
        if merged != self.merged:
            self.base.set_value(self.base + self.delta if merged else self.base - self.delta)
            self.merged = merged

    def train(self):
        self.merge(False)
        return super().train()

    def eval(self):
        self.merge(True)
        return super().eval()

    def forward(self, X):
        return X @ (self.base if self.merged else self.base + self.delta)


ADAPTED = {
    "torch": TorchAdapted,
    "torch_nested": lambda: torch.nn.Sequential(torch.nn.Sequential(TorchAdapted())),
    "paddle": PaddleAdapted,
}


def stepped(steps):
    """The deltas after each step of SGD on half the squared distance from one."""
    deltas = [DELTA]
    for _ in range(steps):
        deltas.append(deltas[-1] - 0.05 * X.T @ (X @ (BASE + deltas[-1]) - 1))
    return deltas


def arriving(name, training):
    module = ADAPTED[name]()
    module.train() if training else module.eval()
    return module


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ADAPTED)
def test_a_layer_that_merges_its_weights_trains_as_at_home(name, training):
    model = wrap(module := arriving(name, training))
    optimizer = SGD(0.05, grad_clip=0.0, L2=0.0)
    for delta in stepped(3)[1:]:
        close(train(model, optimizer, X=X).predict(X), X @ (BASE + delta))
        assert module.training == training


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ADAPTED)
def test_a_layer_that_merges_its_weights_uses_the_averages(name, training):
    model = wrap(arriving(name, training))
    optimizer = SGD(0.05, grad_clip=0.0, L2=0.0, use_averages=True)
    train(model, optimizer, 3, X)
    (average,) = optimizer.averages.values()
    with model.use_params(optimizer.averages):
        close(model.predict(X), X @ (BASE + average.reshape(4, 3)))
    close(model.predict(X), X @ (BASE + stepped(3)[-1]))


@pytest.mark.parametrize("name", ADAPTED)
def test_a_prediction_between_forward_and_backward_changes_no_gradient(name):
    model = wrap(arriving(name, False))
    Y, backprop = model.begin_update(X)
    model.predict(X)
    close(backprop(Y), Y @ (BASE + DELTA).T)


class TorchFixedBackbone(torch.nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


class PaddleFixedBackbone(paddle.nn.Sequential):
    def train(self):
        super().train()
        self[0].eval()
        return self


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("cls", "nn"), [(TorchFixedBackbone, torch.nn), (PaddleFixedBackbone, paddle.nn)]
)
def test_a_part_that_the_model_keeps_in_evaluation_mode_stays_there(cls, nn, training):
    module = cls(nn.Dropout(0.9), nn.Dropout(0.5))
    module.train() if training else module.eval()
    model, ones = wrap(module), numpy.ones((40, 40), "float32")
    close(model.predict(ones), ones)
    assert set(model.begin_update(ones)[0].flat) == {0.0, 2.0}
    assert [layer.training for layer in (module, *module)] == [training, False, training]
