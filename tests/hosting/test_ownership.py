"""Who holds the weights, and what each side sees of the other's changes."""

import copy
import gc
import pickle

import keras
import numpy
import pytest
import torch
from thinc.api import SGD, Linear, PyTorchWrapper, chain

from tests import kits
from tests.reference import close, layer_weights, native, random, same, train
from thinc_shims import ShimError, as_keras, as_torch, gradients, parameters, wrap

from .drivers import DRIVERS, RATE, cotangent, once

X, TRUTH = random(8, 4), random(8, 2)


def mixed(seed=0):
    first = kits.load("torch").dense(layer_weights(4, 3, seed=seed))
    return chain(wrap(first), native(layer_weights(3, 2, seed=seed)))


def test_the_thinc_model_shows_saves_and_copies_the_trained_weights(driver):
    model, plain = mixed(), mixed()
    hosted = driver.host(model)
    driver.train(hosted, X, TRUTH, steps=2)
    for _ in range(2):
        Y, backprop = plain.begin_update(X)
        backprop(2 * (Y - TRUTH) / Y.size)
        plain.finish_update(SGD(RATE, grad_clip=0, use_averages=False))
    for each in (model, mixed(1).from_bytes(model.to_bytes()), model.copy(), copy.deepcopy(model)):
        close(each.predict(X), plain.predict(X))
    train(pickle.loads(pickle.dumps(model)), SGD(0.1))  # A copy has no host.
    close(driver.call(hosted, X), plain.predict(X))


def test_assigning_on_either_side_reaches_the_other(driver):
    model = mixed()
    hosted = driver.host(model)
    driver.call(hosted, X)
    driver.assign(hosted, list(parameters(mixed(1)).values()))
    assert same(parameters(model), parameters(mixed(1)))
    close(driver.call(hosted, X), mixed(1).predict(X))

    model.from_bytes(mixed(2).to_bytes())
    for found, value in zip(driver.weights(hosted), parameters(mixed(2)).values(), strict=True):
        close(found, value)
    close(driver.call(hosted, X), mixed(2).predict(X))


def test_a_value_assigned_to_the_wrapped_module_is_the_next_one_used(driver):
    kit = kits.load("torch")
    module = kit.custom(lambda F, w, X: X * w.scale, scale=numpy.ones(4, "float32"))
    hosted = driver.host(wrap(module))
    driver.call(hosted, X)
    kit.assign(module, "scale", numpy.full(4, 3, "float32"))
    close(driver.call(hosted, X), 3 * X)
    close(driver.weights(hosted)[0], numpy.full(4, 3))


@pytest.mark.parametrize("make", [mixed, lambda: Linear(2, 4).initialize()])
def test_a_weight_has_one_owner_until_it_is_released(eager, make):
    model = make()
    hosted, before = eager.host(model), parameters(model)
    with pytest.raises(ShimError, match='owner="thinc"'):
        model.finish_update(SGD(0.1))
    with pytest.raises(ShimError, match="belong to"):
        train(model, SGD(0.1))
    with pytest.raises(ShimError, match="two owners"):
        as_torch(chain(model, Linear(2, 2).initialize()))
    assert same(parameters(model), before)

    eager.train(hosted, X, TRUTH, steps=1)
    trained = eager.weights(hosted)
    assert hosted.release() is model
    close(next(iter(parameters(model).values())), trained[0])
    assert not same(parameters(train(model, SGD(0.1))), dict(zip(before, trained, strict=True)))
    with pytest.raises(ShimError, match="released"):
        eager.call(hosted, X)


def test_a_host_that_is_dropped_leaves_its_weights_to_the_next(eager):
    model = mixed()
    hosted = eager.host(model)
    eager.assign(hosted, list(parameters(mixed(1)).values()))
    del hosted
    close(eager.call(eager.host(model), X), mixed(1).predict(X))
    gc.collect()
    assert not same(parameters(train(model, SGD(0.1))), parameters(mixed(1)))


def test_a_thinc_optimizer_can_keep_the_weights(driver):
    model, plain = mixed(), mixed()
    hosted = driver.host(model, owner="thinc")
    assert sum(x.size for x in driver.weights(hosted)) <= 1
    for _ in range(2):
        if driver.name in ("keras", "jax"):
            driver.train(hosted, X, TRUTH, steps=1)
        else:
            _backward(driver, hosted)
    assert same(parameters(model), parameters(plain))
    for _ in range(2):
        Y, backprop = plain.begin_update(X)
        backprop(2 * (Y - TRUTH) / Y.size)
    for each in (model, plain):
        each.finish_update(SGD(0.1))
    close(driver.call(hosted, X), plain.predict(X))
    assert not same(parameters(model), parameters(mixed()))


def _backward(driver, hosted):
    """These optimizers refuse a model without parameters."""
    tensor = getattr(driver.lib, "to_tensor", driver.lib.tensor)
    ((driver.callable(hosted, True)(tensor(X)) - tensor(TRUTH)) ** 2).mean().backward()


def test_the_users_own_gradients_and_the_hosts_stay_apart(eager):
    model = mixed()
    hosted = eager.host(model)
    Y, backprop = model.begin_update(X)
    backprop(3 * cotangent(Y))
    own = gradients(model)
    for found, value in zip(eager.gradients(hosted, once, X)[2], own.values(), strict=True):
        close(3 * found, value)
    assert same(gradients(model), own)


@pytest.mark.parametrize("guest", ["torch", "keras", "jax", "paddle"])
def test_wide_weights_are_lent_and_their_gradients_add_up(guest):
    kit, W, X = kits.load(guest), random(200, 200), random(2, 200)
    model = wrap(kit.custom(lambda F, w, X: X @ w.W + X @ w.V, W=W, V=W)).initialize(X)
    hosted = as_torch(model)
    for _ in range(2):
        hosted(torch.tensor(X)).sum().backward()
    weights = model.shims[0].weights
    for name, parameter in hosted.named_parameters():
        close(parameter.grad, numpy.tile(2 * X.sum(0)[:, None], 200))
        assert numpy.shares_memory(weights.read(weights.paths[name]), parameter.detach().numpy())


def test_freezing_in_the_host_or_in_the_model():
    model = mixed()
    model.layers[0].shims[0].module[0].bias.requires_grad_(False)
    hosted, before = as_torch(model), parameters(model)
    assert [x.requires_grad for x in hosted.parameters()] == [True, False, True, True]
    hosted.get_parameter("1/W").requires_grad_(False)
    DRIVERS["torch"].train(hosted, X, TRUTH, steps=1)
    moved = [path for path, x in parameters(model).items() if (x != before[path]).any()]
    assert moved == ["0/0.weight", "1/b"]
    with pytest.raises(ShimError, match=r"0/0\.bias.*frozen"):
        hosted.requires_grad_(True)(torch.tensor(X))


@pytest.mark.parametrize("name", ["torch", "jax", "paddle"])
def test_a_copy_of_the_host_is_equal_and_learns_alone(name):
    driver = DRIVERS[name]
    hosted = driver.host(mixed())
    driver.train(hosted, X, TRUTH, steps=1)
    before = driver.call(hosted, X)
    copied = copy.deepcopy(hosted) if name == "paddle" else pickle.loads(pickle.dumps(hosted))
    close(driver.call(copied, X), before)
    driver.train(copied, X, TRUTH, steps=1)
    assert abs(copied.thinc_model.predict(X) - before).max() > 1e-3
    close(hosted.thinc_model.predict(X), before)


@pytest.mark.parametrize("name", ["torch", "keras", "paddle"])
def test_a_host_can_be_wrapped_again_trained_and_copied(name):
    inner, plain = mixed(), mixed()
    outer = wrap(DRIVERS[name].host(inner)).initialize(X)
    copied = outer.copy()
    for each in (outer, plain):
        train(each, SGD(0.1), steps=2)
    close(inner.predict(X), plain.predict(X))
    close(copied.predict(X), mixed().predict(X))
    close(train(copied, SGD(0.1), steps=2).predict(X), plain.predict(X))


def test_keras_saves_the_weights_and_asks_for_the_model_when_loading(tmp_path):
    whole = keras.Sequential([keras.Input((4,)), as_keras(mixed(), name="thinc")])
    whole.save(path := tmp_path / "model.keras")
    with pytest.raises((ShimError, TypeError), match="custom_objects"):
        keras.saving.load_model(path)
    other = mixed(1)
    loaded = keras.saving.load_model(path, custom_objects={"thinc": as_keras(other)})
    close(loaded(X), mixed().predict(X))
    close(other.predict(X), mixed().predict(X))


def test_keras_constraints_act_in_keras_and_are_reported_elsewhere():
    model = wrap(keras.layers.Dense(2, kernel_constraint="non_neg")).initialize(X)
    with pytest.warns(UserWarning, match="constraint"):
        as_torch(model).release()
    DRIVERS["keras"].train(hosted := as_keras(model), X, TRUTH, steps=1)
    assert parameters(hosted.thinc_model)["kernel"].min() == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "through wrap"),
        (Linear, "initialize"),
        (lambda: wrap(torch.nn.LazyLinear(2)), "initialize"),
        (lambda: wrap(None), "no model yet"),
        (lambda: PyTorchWrapper(torch.nn.Linear(2, 2)), "can't reach"),
    ],
)
def test_what_cannot_be_hosted_is_refused(make, message):
    with pytest.raises(ShimError, match=message):
        as_torch(make())
