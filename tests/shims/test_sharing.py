"""Each weight keeps an optimizer state of its own, whichever wrappers it has been in."""

import pickle

import pytest
import thinc.api
from torch import nn

import thinc_shims as ts
from tests.reference import close, random

X = random(5, 4)


def keys(model):
    return {slot.key for slot in model.shims[0].weights.slots}


def step(model, optimizer):
    Y, backprop = model.begin_update(X)
    backprop(Y)
    model.finish_update(optimizer)


@pytest.mark.parametrize("copy", [lambda x: x.copy(), lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_that_thincs_own_wrapper_holds_too(copy):
    module = nn.Linear(4, 4)
    old = thinc.api.PyTorchWrapper(module)
    module.depth = old.shims[0].id
    ts.parameters(old)
    model = ts.wrap(module)
    copied = copy(model)
    depth = copied.shims[0].module.depth
    assert type(depth) is int and depth == module.depth
    assert keys(copied).isdisjoint(keys(model))
    optimizer = thinc.api.Adam(0.1)
    step(model, optimizer)
    step(copied, optimizer)
    close(copied.predict(X), model.predict(X))


def test_a_weight_that_is_untied_from_another_wrappers_gets_a_key_of_its_own():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    models = ts.wrap(first), ts.wrap(second)
    assert len(keys(models[0]) | keys(models[1])) == 3
    first.weight = nn.Parameter(first.weight.detach().clone())
    assert len(keys(models[0]) | keys(models[1])) == 4
