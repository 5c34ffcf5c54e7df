"""The bytes of Thinc's own torch shim, and `serialize_model` callbacks."""

import io
import pickle

import pytest
import thinc.api
import torch
from thinc.api import Adam
from torch import nn

import thinc_shims as ts
from tests.kits.torch_kit import Unregistered
from tests.reference import close, random, same, train

X = random(5, 4)


def save_whole(module):
    return pickle.dumps(module)


def load_whole(module, data, device):
    return pickle.loads(data).to(device)


@pytest.mark.parametrize("wrapper", [ts.PyTorchWrapper_v3, thinc.api.PyTorchWrapper_v3])
def test_callbacks_save_and_replace_the_module(wrapper):
    callbacks = {"serialize_model": save_whole, "deserialize_model": load_whole}
    model = train(wrapper(Unregistered(5), **callbacks), Adam(0.1))
    for module in (None, nn.Linear(1, 1)):
        loaded = ts.PyTorchWrapper_v3(module, **callbacks).from_bytes(model.to_bytes())
        close(loaded.predict(X), model.predict(X))
    assert not same(ts.parameters(loaded), ts.parameters(train(loaded.copy(), Adam())))
    with pytest.raises(ts.LoadError, match="deserialize_model"):
        ts.wrap(Unregistered(5)).from_bytes(model.to_bytes())


def test_a_callback_that_fails_midway_changes_nothing():
    def load(module, data, device):
        return module.load_state_dict(torch.load(io.BytesIO(data))) and module

    data = thinc.api.PyTorchWrapper(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))).to_bytes()
    model = ts.PyTorchWrapper_v3(
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), deserialize_model=load
    )
    before = ts.parameters(model)
    with pytest.raises(ts.LoadError, match="size mismatch"):
        model.from_bytes(data)
    assert same(ts.parameters(model), before)


def test_bytes_from_thincs_wrapper_load_and_damage_to_them_is_found():
    from tests.kits.torch_kit import lazy

    module = Unregistered()
    theirs = train(thinc.api.PyTorchWrapper(module), Adam(0.1))
    data = theirs.to_bytes()
    for fresh in (Unregistered(), lazy()):
        close(ts.PyTorchWrapper(fresh).from_bytes(data).predict(X), theirs.predict(X), 1e-6)
    raw = module.last.weight.detach().numpy().tobytes()
    with pytest.raises(ts.LoadError, match="damaged"):
        ts.wrap(Unregistered()).from_bytes(data.replace(raw, raw[::-1]))
    with pytest.raises(ts.LoadError, match="wrapped instance"):
        ts.wrap(None).from_bytes(data)


def test_a_pickle_in_thincs_bytes_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    def serialize(module):
        torch.save({"weight": Touch()}, stream := io.BytesIO())
        return stream.getvalue()

    data = thinc.api.PyTorchWrapper_v3(nn.Linear(4, 3), serialize_model=serialize).to_bytes()
    with pytest.raises(ts.LoadError):
        ts.wrap(nn.Linear(4, 3)).from_bytes(data)
    assert not (tmp_path / "touched").exists()
