"""Copying, saving and loading TorchScript programs."""

import copy
import pickle

import pytest
import thinc.api
import torch
from thinc.api import Adam

import thinc_shims as ts
from tests.kits.torch_kit import Unregistered
from tests.reference import close, random, same, train

X = random(5, 4)


def scripted(wrapper=ts.TorchScriptWrapper_v1):
    return train(wrapper(torch.jit.script(Unregistered(rate=0.5))), Adam(0.1))


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda model: model.copy(),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: ts.TorchScriptWrapper_v1().from_bytes(model.to_bytes()),
        lambda model: scripted().from_bytes(model.to_bytes()),
    ],
)
def test_a_torchscript_copy_is_equal_and_keeps_learning(duplicate):
    model = scripted()
    copied, before = duplicate(model), ts.parameters(model)
    close(copied.predict(X), model.predict(X), 1e-6)
    after = ts.parameters(train(copied, Adam(0.1), 2))
    assert (after["first.weight"] != before["first.weight"]).all()
    assert same(ts.parameters(model), before)


def test_torchscript_save_load_save_gives_the_same_bytes():
    data = scripted().to_bytes()
    assert ts.TorchScriptWrapper_v1().from_bytes(data).to_bytes() == data


@pytest.mark.parametrize("wrapper", [ts.TorchScriptWrapper_v1, thinc.api.TorchScriptWrapper_v1])
def test_a_saved_program_runs_only_in_the_torchscript_wrapper(wrapper):
    model = scripted(wrapper)
    for target in (ts.TorchScriptWrapper_v1(), scripted()):
        close(target.from_bytes(model.to_bytes()).predict(X), model.predict(X), 1e-6)
    with pytest.raises(ts.LoadError, match="TorchScriptWrapper_v1"):
        ts.wrap(None).from_bytes(model.to_bytes())


def test_a_torch_without_torchscript_says_so(monkeypatch):
    data = scripted().to_bytes()
    monkeypatch.delattr(torch.jit, "load")
    with pytest.raises(ts.ShimError, match="has no TorchScript"):
        ts.TorchScriptWrapper_v1().from_bytes(data)
    with pytest.raises(ts.ShimError, match="has no TorchScript"):
        ts.pytorch_to_torchscript_wrapper(ts.PyTorchWrapper(Unregistered()))
