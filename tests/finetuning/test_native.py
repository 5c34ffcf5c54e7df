"""Settings on Thinc's own layers, alone and beside wrapped models."""

import copy
import pickle

import numpy
import pytest
import thinc.api
import torch
from thinc.api import SGD, Adam, Embed, Linear, Model, Ragged, chain, resizable
from thinc.layers.resizable import resize_linear_weighted, resize_model

import thinc_shims as ts
from tests.conformance.test_finetuning import COPIES, OPTIMIZERS, norm_of
from tests.conformance.test_sparse import BATCHES, TABLE, with_sparse_adam
from tests.kits import torch_kit
from tests.reference import close, layer_weights, native, random, same, train

X, DY = random(5, 4), random(5, 3)


def mixed():
    first = ts.wrap(torch_kit.dense(layer_weights(4, 6)))
    return chain(first, native(layer_weights(6, 3)))


def all_native():
    return chain(native(layer_weights(4, 6)), native(layer_weights(6, 3)))


def train_apart(optimizers, steps):
    """Train `all_native`, with an optimizer for each of the listed pairs of layer and name."""
    model = all_native()
    for step in range(steps):
        Y, backprop = model.begin_update(random(8, 4, seed=step))
        backprop(Y - 1)
        for (index, name), optimizer in optimizers.items():
            layer = model.layers[index]
            optimizer((layer.id, name), layer.get_param(name), layer.get_grad(name))
            optimizer.step_schedules()
    return model


@pytest.mark.parametrize("name", [*OPTIMIZERS, "fused"])
def test_groups_in_a_mixed_tree_equal_one_optimizer_for_each(name):
    make = OPTIMIZERS.get(name, lambda scale, L2: ts.RAdam(0.05 * scale, L2=L2))
    model = ts.param_group(mixed(), "0/*", lr_scale=0.2)
    ts.param_group(ts.param_group(model, "1/W", lr_scale=2), ["*bias", "*/b"], L2=0)
    apart = {
        (0, "W"): make(0.2, 0.3),
        (0, "b"): make(0.2, 0.0),
        (1, "W"): make(2, 0.3),
        (1, "b"): make(1, 0.0),
    }
    close(train(model, make(1, 0.3), 8).predict(X), train_apart(apart, 8).predict(X))


@pytest.mark.parametrize("make", [Adam, ts.Adam])
def test_a_frozen_layer_passes_gradients_on_and_loses_its_state(make):
    model, optimizer = train(mixed(), optimizer := make(0.1, L2=0.1), 2), optimizer
    before = ts.parameters(ts.freeze(model, "1/*"))
    after = ts.parameters(train(model, optimizer, 2))
    assert [path for path in before if (before[path] == after[path]).all()] == ["1/W", "1/b"]
    assert len(optimizer.mom1) == len(optimizer.averages) == len(optimizer.nr_update) == 2
    assert not model.layers[1].has_grad("W")
    assert (ts.parameters(train(ts.unfreeze(model), optimizer))["1/W"] != before["1/W"]).all()


@pytest.mark.parametrize("route", COPIES)
def test_a_copy_obeys_the_settings_even_for_its_pending_gradients(route):
    model = ts.freeze(ts.param_group(all_native(), "0/*", lr_scale=0.5), "1/b")
    Y, backprop = model.begin_update(random(8, 4))
    backprop(Y - 1)
    copied = COPIES[route](model)
    ts.param_group(ts.unfreeze(model), "*", lr_scale=9)
    copied.finish_update(SGD(0.1))
    apart = {(0, "W"): SGD(0.05), (0, "b"): SGD(0.05), (1, "W"): SGD(0.1)}
    close(copied.predict(X), train_apart(apart, 1).predict(X))


class Special(Model):
    def describe(self):
        return "special"


def test_a_subclass_of_model_keeps_its_methods():
    plain = Linear(3, 4).initialize()
    params = {name: plain.get_param(name) for name in "Wb"}
    model = ts.freeze(Special("special", plain._func, params=params, dims={"nO": 3}), "W")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each.describe() == "special" and isinstance(each, Special)
        assert (train(each, SGD(0.1)).get_param("W") == params["W"]).all()


def test_a_resized_layer_stays_frozen():
    model = resizable(Linear(3, 4), resize_linear_weighted).initialize()
    resize_model(ts.freeze(model, "*W"), 5)
    before = ts.parameters(model)
    after = ts.parameters(train(model, SGD(0.1)))
    assert (after["0/W"] == before["0/W"]).all() and (after["0/b"] != before["0/b"]).all()


def test_the_settings_are_not_in_the_bytes():
    model = ts.freeze(ts.param_group(all_native(), "0/*", lr_scale=0), "1/*")
    assert model.to_bytes() == all_native().to_bytes()
    before = ts.parameters(model.from_bytes(train(all_native(), SGD(0.1)).to_bytes()))
    assert same(ts.parameters(train(model, SGD(0.1))), before)


@pytest.mark.parametrize("make", [Adam, ts.Adam])
def test_a_sparse_embed_layer_steps_as_under_sparse_adam(make):
    model, optimizer = Embed(3, 12).initialize(), make(0.1, grad_clip=0.0)
    model.set_param("E", TABLE.copy())
    ts.param_group(model, "E", sparse=True)
    for ids in BATCHES:
        train(model, optimizer, X=ids.astype("int32"))
    table, average = with_sparse_adam([[ids] for ids in BATCHES])
    close(model.get_param("E"), table)
    with model.use_params(optimizer.averages):
        close(model.get_param("E"), average)


def test_clipping_a_mixed_tree_equals_torchs():
    twin = torch.nn.Sequential(*[torch_kit.dense(layer_weights(*x)) for x in ((4, 6), (6, 3))])
    twin(torch.tensor(X)).backward(torch.tensor(DY))
    (model := mixed()).begin_update(X)[1](DY)
    close(ts.clip_grad_norm(model, 0.3), torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3))
    for ours, theirs in zip(ts.gradients(model).values(), twin.parameters(), strict=True):
        close(ours, theirs.grad)
    close(norm_of(ts.gradients(model)), 0.3)


def test_a_non_finite_norm_keeps_thincs_own_optimizer_from_ruining_a_layer():
    before = ts.parameters(model := mixed())
    model.begin_update(X)[1](DY)
    model.layers[1].get_grad("b")[0] = numpy.inf
    with pytest.warns(RuntimeWarning, match="skips a step, because the gradient of '1/b'"):
        assert ts.clip_grad_norm(model, 1) == numpy.inf
    model.finish_update(Adam(0.1))
    assert same(ts.parameters(model), before)
    assert ts.clip_grad_norm(model, 1) == 0


def test_a_head_trains_behind_a_fixed_extractor_of_sequences():
    encoder = ts.wrap_sequences(torch_kit.Recurrent(), stop_gradient=True)
    model = chain(encoder, thinc.api.reduce_mean(), Linear(2, 3))
    batch = Ragged(X, numpy.array([2, 3], "int32"))
    before = ts.parameters(model.initialize(batch))
    dX = model.begin_update(batch)[1](random(2, 2))
    assert dX.data.shape == X.shape and not dX.data.any() and list(dX.lengths) == [2, 3]
    model.finish_update(Adam(0.1))
    after = ts.parameters(model)
    assert [path for path in before if (before[path] != after[path]).any()] == ["2/W", "2/b"]


def test_a_signature_and_a_host_see_what_is_frozen():
    model = chain(ts.wrap(torch.nn.Linear(4, 6), stop_gradient=True), Linear(3, 6)).initialize(X)
    found = ts.signature(ts.freeze(model, "1/b"), X)
    assert [x.path for x in found.input_specs if x.trainable] == ["1/W"]
    host = ts.as_torch(model)
    assert [name for name, x in host.named_parameters() if x.requires_grad] == ["1/W"]
    host(torch.tensor(X)).sum().backward()
    assert [name for name, x in host.named_parameters() if x.grad is not None] == ["1/W"]
    with pytest.raises(ts.ShimError, match="whose optimizer trains them"):
        model.layers[1].finish_update(SGD(0.1))
