"""A setting that can't take effect is an error, and changes nothing."""

import pytest
import thinc.api
import torch
from thinc.api import SGD, Linear, chain

import thinc_shims as ts
from tests.conformance.test_finetuning import Halving
from tests.reference import opaque, random, same, train

from .test_native import mixed

X = random(5, 4)


def tied():
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    module[1].weight = module[0].weight
    return ts.wrap(module)


def beside(layer):
    return chain(ts.wrap(torch.nn.Linear(4, 4)), layer)


def hosted():
    host = ts.as_torch(model := mixed())
    model.attrs["host"] = host  # This keeps it alive.
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.freeze(mixed(), "0.weight"), r"matches no weight.*nearest.*'0/0.weight'"),
        (lambda: ts.freeze(mixed(), "0/0.wieght"), r"nearest paths are '0/0.weight'"),
        (lambda: ts.freeze(mixed(), ["0/*", "2/*"]), r"'2/\*' matches no weight"),
        (lambda: ts.freeze(tied(), "1.w*"), r"'1.weight' is tied to '0.weight'"),
        (lambda: ts.freeze(Linear()), r"'W' has no value yet.*initialize"),
        (lambda: ts.freeze(Linear(), "w"), r"no weights yet.*initialize"),
        (lambda: ts.freeze(beside(Linear())), r"'1/W' has no value yet"),
        (lambda: ts.freeze(beside(ts.wrap(torch.nn.LazyLinear(2))), "*bias"), "initialize"),
        (lambda: ts.freeze(beside(ts.wrap(None))), "holds no model yet"),
        (lambda: ts.freeze(beside(opaque())), "reached"),
        (lambda: ts.freeze(thinc.api.noop()), "has no weights"),
        (lambda: ts.freeze(mixed(), []), "match must be a glob"),
        (lambda: ts.freeze(mixed(), None), "match must be a glob"),
        (lambda: ts.freeze(torch.nn.Linear(2, 2)), "must be a Thinc model"),
        (lambda: ts.freeze(hosted()), "Freeze or unfreeze it in the host"),
        (lambda: ts.param_group(hosted(), "1/W", L2=0), "Make the group in that optimizer"),
        (lambda: ts.clip_grad_norm(hosted(), 1), "Clip them in the host"),
        (lambda: ts.as_torch(ts.param_group(mixed(), "1/W", L2=0)), "would ignore"),
        (lambda: ts.as_torch(ts.wrap(torch.nn.Linear(2, 2), lr_scale=2)), "would ignore"),
        (lambda: ts.param_group(mixed(), "*"), "nothing to set"),
        (lambda: ts.param_group(mixed(), "*", lr_scale=-1), "from 0 up"),
        (lambda: ts.param_group(mixed(), "*", lr_scale=float("nan")), "from 0 up"),
        (lambda: ts.param_group(mixed(), "*", L2=[0.1]), "schedule goes to the optimizer"),
        (lambda: ts.param_group(mixed(), "*", sparse="yes"), "True or False"),
        (lambda: ts.param_group(mixed(), "*", sparse=True), "'0/0.bias' can't be sparse"),
        (lambda: ts.wrap(torch.nn.Linear(2, 2), lr_scale="2"), "must be a number"),
        (lambda: ts.wrap(None, stop_gradient=True, lr_scale=2), "lr_scale can't take effect"),
        (lambda: ts.wrap(None, stop_gradient=True, dropout=0.1), "dropout can't take effect"),
        (
            lambda: ts.unfreeze(ts.wrap(torch.nn.Linear(2, 2), stop_gradient=True)),
            "has stop_gradient=True",
        ),
        (lambda: ts.clip_grad_norm(mixed(), 0), "above 0"),
        (lambda: ts.clip_grad_norm(mixed(), float("nan")), "above 0"),
        (
            lambda: ts.clip_grad_norm(opaque(), 1),
            "can't be reached",
        ),
    ],
)
def test_it_is_refused_with_its_cause(call, message):
    with pytest.raises(ts.ShimError, match=message):
        call()


def test_a_refused_call_sets_nothing():
    model = mixed()
    with pytest.raises(ts.ShimError):
        ts.freeze(model, ["0/*", "1/*", "nothing"])
    with pytest.raises(ts.ShimError):
        ts.param_group(model, "*", lr_scale=0, sparse=True)
    assert same(ts.parameters(train(model, SGD(0.1))), ts.parameters(train(mixed(), SGD(0.1))))


def test_a_built_part_can_be_matched_beside_an_unbuilt_one():
    model = ts.freeze(beside(Linear(2)), "0/*").initialize(X)
    before = ts.parameters(model)
    after = ts.parameters(train(model, SGD(0.1)))
    assert [path for path in before if (before[path] != after[path]).any()] == ["1/W", "1/b"]


def descend(_key, weights, gradient):
    return weights - gradient, gradient


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(
    ("optimizer", "setting", "message"),
    [(descend, {"L2": 0}, "a plain function"), (Halving(0.1), {"sparse": True}, "a Halving")],
)
def test_an_optimizer_that_cant_obey_is_refused(index, optimizer, setting, message):
    model = mixed()
    layer = ts.param_group(model.layers[index], "*[Wt]", **setting)
    model.begin_update(X)[1](random(5, 3))
    before = ts.parameters(layer), ts.gradients(layer)
    with pytest.raises(ts.ShimError, match=message):
        layer.finish_update(optimizer)
    assert same(ts.parameters(layer), before[0]) and same(ts.gradients(layer), before[1])
