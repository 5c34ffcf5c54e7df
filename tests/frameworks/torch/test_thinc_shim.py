"""Models in Thinc's own PyTorchShim count in everything that acts on single weights."""

import pickle

import numpy
import pytest
import torch
from thinc.api import Adam, PyTorchWrapper_v3, chain

import thinc_shims as ts
from tests.checkpoint.runs import left_out
from tests.kits import torch_kit
from tests.manual import ROOT
from tests.reference import close, layer_weights, native, opaque, random, same, train

X = random(8, 4)


def dump(module):
    return pickle.dumps(module)


def load(_module, data, _device):
    return pickle.loads(data)


def with_callbacks(module):
    return PyTorchWrapper_v3(module, serialize_model=dump, deserialize_model=load)


def mixed(wrapper=PyTorchWrapper_v3, seed=0):
    module = torch_kit.dense(layer_weights(4, 5, 6, seed=seed))
    return chain(wrapper(module), native(layer_weights(6, 3, seed=seed)))


def backprop(model):
    Y, callback = model.begin_update(X)
    callback(Y - 1)
    return model


def tuned(model):
    ts.param_group(model, "0/0.weight", lr_scale=0.1, L2=0.5)
    ts.param_group(model, "0/2.weight", sparse=True)
    return ts.freeze(model, "0/0.bias")


def all_close(first, second):
    assert list(first) == list(second)
    for path in first:
        close(first[path], second[path])


def test_weights_and_gradients_are_listed_clipped_and_loaded_as_ours_are():
    thincs, ours = backprop(mixed()), backprop(mixed(ts.wrap))
    assert same(ts.parameters(thincs), ts.parameters(ours))
    assert ts.clip_grad_norm(thincs, 0.1) == pytest.approx(ts.clip_grad_norm(ours, 0.1))
    all_close(ts.gradients(thincs), ts.gradients(ours))
    ts.load_state_dict(other := mixed(seed=1), ts.state_dict(thincs))
    close(other.predict(X), ours.predict(X))
    assert b"thinc_shims" not in pickle.dumps(thincs)


@pytest.mark.parametrize(
    "route",
    [
        lambda model: model,
        lambda model: model.copy(),
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.from_bytes(mixed(with_callbacks).to_bytes()),
    ],
)
def test_groups_and_freezing_are_obeyed_even_if_loading_replaces_the_model(route):
    model, adam = route(tuned(mixed(with_callbacks))), Adam(0.1)
    train(model, adam, 3, X)
    all_close(ts.parameters(model), ts.parameters(train(tuned(mixed(ts.wrap)), Adam(0.1), 3, X)))
    assert "0.bias" not in {name for _, name in adam.mom1}
    with pytest.raises(ts.ShimError, match=r"0\.weight"):
        backprop(model).finish_update(lambda key, weights, gradient: (weights, gradient))


def test_a_non_finite_norm_skips_the_step():
    model = mixed()
    before, (Y, callback) = ts.parameters(model), model.begin_update(X)
    callback(Y * numpy.nan)
    with pytest.warns(RuntimeWarning, match="skips a step"):
        ts.clip_grad_norm(model, 1.0)
    model.finish_update(Adam(0.1))
    assert same(ts.parameters(model), before)


@pytest.mark.parametrize("is_pending", [False, True])
@pytest.mark.parametrize("wrapper", [PyTorchWrapper_v3, with_callbacks])
def test_a_checkpoint_resumes_exactly(wrapper, is_pending, tmp_path):
    model, adam = train(mixed(wrapper), optimizer := Adam(0.1), 2, X), optimizer
    ts.Checkpoint(model=backprop(model) if is_pending else model, adam=adam).save(tmp_path / "a.h5")
    other, other_adam = backprop(mixed(wrapper, seed=1)), Adam()
    # Thinc counts the ids of layers and shims apart, so they may be equal.
    other.layers[0].shims[0].id = next(x.id for x in other.walk() if "W" in x.param_names)
    ts.Checkpoint(model=other, adam=other_adam).restore(tmp_path / "a.h5")
    for each, optimizer in ((model, adam), (other, other_adam)):
        each.finish_update(optimizer)  # Thinc's shim steps on the zeros that it has left, too.
        train(each, optimizer, 2, X)
    assert same(ts.parameters(other), ts.parameters(model))


def test_a_checkpoint_goes_by_path_and_so_into_our_wrapper(tmp_path):
    model = train(mixed(), adam := Adam(0.1), 2, X)
    ts.freeze(model, "0/0.weight")
    ts.freeze(base := mixed(), "0/0.*")
    ts.Checkpoint(model=model, base=base, adam=adam).save(tmp_path / "a.h5", frozen=False)
    assert sorted(left_out(tmp_path / "a.h5")) == ["base/0/0.bias", "base/0/0.weight"]
    ours = ts.Checkpoint(model=ts.freeze(mixed(ts.wrap, 1), "0/0.weight"), adam=Adam())
    assert "model/0/2.weight" in ours.restore(tmp_path / "a.h5", strict=False).matched
    train(model, adam, 2, X)
    all_close(ts.parameters(train(ours.model, ours.adam, 2, X)), ts.parameters(model))


def test_a_refused_restore_changes_nothing(tmp_path):
    ts.Checkpoint(model=PyTorchWrapper_v3(torch.nn.Linear(4, 2))).save(tmp_path / "a.h5")
    before = ts.parameters(model := PyTorchWrapper_v3(torch.nn.Linear(4, 3)))
    with pytest.raises(ts.LoadError, match="model/weight"):
        ts.Checkpoint(model=model).restore(tmp_path / "a.h5")
    assert same(ts.parameters(model), before)


@pytest.mark.parametrize("version", [1, 2])
def test_a_golden_checkpoint_resumes(version):
    run = ts.Checkpoint(model=mixed(seed=1), adam=Adam())
    run.restore(ROOT / "tests" / "golden" / f"thinc_shim{version}.h5")
    expected = train(mixed(), Adam(0.1), 4, X)
    all_close(ts.parameters(train(run.model, run.adam, 2, X)), ts.parameters(expected))


def test_any_other_shim_is_named_and_is_saved_as_its_bytes(tmp_path):
    def make(state):
        return chain(opaque(state), mixed())

    for function in (ts.parameters, ts.gradients):
        with pytest.warns(UserWarning, match="'other' holds a .*OtherShim"):
            assert len(function(make(b""))) == 6
    for function in (ts.freeze, ts.state_dict, lambda model: ts.clip_grad_norm(model, 1.0)):
        with pytest.raises(ts.ShimError, match=r"'other' holds a .*OtherShim"):
            function(make(b""))
    ts.Checkpoint(model=make(b"saved")).save(tmp_path / "a.h5")
    ts.Checkpoint(model=(model := make(b""))).restore(tmp_path / "a.h5")
    assert model.layers[0].shims[0].to_bytes() == b"saved"
