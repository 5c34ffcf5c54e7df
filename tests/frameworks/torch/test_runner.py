"""Gradients and steps on torch's tensors."""

import copy

import pytest
import torch
from thinc.api import SGD, Adam
from torch import nn
from torch.utils.checkpoint import checkpoint

import thinc_shims as ts
from tests.reference import close, random, train

X, DY = random(5, 4), random(5, 3)


def at_home(module, X, dY):
    module, tensor = copy.deepcopy(module), torch.tensor(X, requires_grad=True)
    module(tensor).backward(torch.tensor(dY))
    return tensor.grad.numpy(), {name: x.grad.numpy() for name, x in module.named_parameters()}


def test_gradients_show_in_grad_and_zero_grad_discards_them():
    module = nn.Linear(4, 3)
    module(torch.ones(4)).sum().backward()
    model, before = ts.wrap(module), module.weight.detach().clone()
    model.begin_update(X)[1](DY)
    close(module.weight.grad.numpy(), DY.T @ X)
    module.zero_grad()
    model.finish_update(Adam())
    assert (module.weight == before).all()


class Checkpointed(nn.Linear):
    def forward(self, X):
        return checkpoint(
            lambda X: super(Checkpointed, self).forward(X).tanh(), X, use_reentrant=True
        )


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Checkpointed(4, 3), (5, 4)),
        (lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), (2, 2, 3, 3)),
        (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.LayerNorm(4)), (5, 4)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (5, 4)),
    ],
)
def test_a_step_follows_torchs_own_gradients(make, shape):
    module, X = make(), random(*shape)
    model = ts.wrap(module)
    dY, before = random(*model.predict(X).shape), ts.parameters(model)
    dX, slopes = at_home(nn.Sequential(Copy(), module), X, dY)
    close(model.begin_update(X)[1](dY), dX)
    model.finish_update(SGD(0.1, grad_clip=0.0))
    for name, value in module.named_parameters():
        close(value.detach().numpy(), before[name] - 0.1 * slopes[f"1.{name}"])


class Copy(nn.Module):
    def forward(self, X):
        return X.clone()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_of_a_pretrained_model_drop_the_same_units_twice(reentrant):
    class Dropping(nn.Dropout):
        def forward(self, X):
            return checkpoint(super().forward, X, use_reentrant=reentrant)

    Y, backprop = ts.wrap(Dropping(0.5).eval()).begin_update(X)
    close(backprop(X), Y)
    assert not Y.all()


def test_weights_that_are_views_of_one_memory_both_move_it():
    module = nn.Sequential(nn.Linear(4, 3, False), nn.Linear(3, 4, False))
    module[1].weight = nn.Parameter(module[0].weight.detach().t())
    model, W = ts.wrap(module), module[0].weight.detach().numpy().copy()
    model.begin_update(X)[1](X)
    model.finish_update(SGD(0.01, grad_clip=0.0))
    close(module[0].weight.detach().numpy(), W - 0.02 * W @ X.T @ X)
    _, pending = model.begin_update(X)
    with pytest.raises(ts.ShimError, match="shares its memory"):
        train(model, SGD(0.01))
    assert module[1].weight.data_ptr() == module[0].weight.data_ptr() and pending


def test_a_model_may_resize_its_buffers():
    observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
    ts.wrap(observer).begin_update(X)
    close(observer.max_val.numpy(), X.max(0))
