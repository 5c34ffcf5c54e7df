"""Every guest in every host, against float64 NumPy and finite differences."""

import numpy
import pytest
from thinc.api import Dropout, Linear, chain

from tests import kits, reference
from tests.reference import close, layer_weights, native, random, slope
from thinc_shims import gradients, parameters, wrap

from .drivers import DRIVERS, RATE, cotangent, once

GUESTS = ["torch", "keras", "jax", "paddle"]
X = random(5, 3)
WEIGHTS = {"W": random(3, 3) / 2, "b": random(3)}


def layer(F, w, X):
    return F.tanh(X @ w.W + w.b)


def twice(f, X):
    f(X * 3)  # Its backward pass never comes.
    return f(f(X)) + f(X * 2)


def expected(model, use, weights, *X):
    """The output, and the gradients of the float inputs and of the weights."""

    def run(weights, *X):
        return use(lambda *X: reference.evaluate(model, weights, *X), *X)

    def loss(weights, *X):
        Y = run(weights, *X)
        return (Y * cotangent(Y)).sum()

    dX = [
        slope(lambda x, i=i: loss(weights, *X[:i], x, *X[i + 1 :]), given)
        for i, given in enumerate(X)
        if given.dtype.kind == "f"
    ]
    d_weights = [slope(lambda w, k=k: loss({**weights, k: w}, *X), weights[k]) for k in weights]
    return run(weights, *X), dX, d_weights


def check(actual, wanted):
    close(actual[0], wanted[0])
    for found, value in zip([*actual[1], *actual[2]], [*wanted[1], *wanted[2]], strict=True):
        close(found, value)


@pytest.mark.parametrize("guest", GUESTS)
def test_gradients_match_and_the_hosts_optimizer_lowers_the_loss(driver, guest):
    kit = kits.load(guest)
    module = kit.custom(layer, **WEIGHTS)
    model = wrap(module).initialize(X)
    hosted = driver.host(model)
    check(driver.gradients(hosted, twice, X), expected(layer, twice, WEIGHTS, X))
    assert not any(x.any() for x in gradients(model).values())

    truth, weights = numpy.tanh(random(5, 3, seed=1)), dict(WEIGHTS)

    def loss(weights):
        return ((reference.evaluate(layer, weights, X) - truth) ** 2).mean()

    driver.train(hosted, X, truth, steps=3)
    for _ in range(3):
        weights = {
            k: w - RATE * slope(lambda w, k=k, rest=weights: loss({**rest, k: w}), w)
            for k, w in weights.items()
        }
    for name, value in weights.items():  # The user's own object, before anything else is touched.
        close(kit.weight(module, name), value)
    assert ((model.predict(X) - truth) ** 2).mean() < loss(WEIGHTS) - 0.01


def test_a_mixed_model_matches_thincs_own_layers(driver):
    first, last = layer_weights(3, 6, 4), layer_weights(4, 2)
    model = chain(wrap(kits.load("torch").dense(first)), native(last))
    Y, backprop = (plain := chain(native(first), native(last))).begin_update(X)
    wanted = Y, [backprop(cotangent(Y))], gradients(plain).values()
    check(driver.gradients(driver.host(model), once, X), wanted)


def test_integer_and_boolean_inputs_beside_floats(driver):
    def lookup(F, w, ids, mask, X):
        return F.where(mask, F.take(w.W, ids) * X)

    inputs, weights = (numpy.array([2, 0, 2, 1, 2], "int32"), X > 0, X), {"W": WEIGHTS["W"]}
    hosted = driver.host(wrap(kits.load("torch").custom(lookup, **weights)))
    check(driver.gradients(hosted, once, *inputs), expected(lookup, once, weights, *inputs))


def test_dropout_follows_the_mode_and_is_the_same_in_both_passes(driver):
    linear = Linear(3, 3).initialize()
    linear.set_param("W", numpy.eye(3, dtype="float32"))
    hosted, ones = driver.host(chain(linear, Dropout(0.5))), numpy.ones((20, 3), "float32")
    Y, (dX,), _ = driver.gradients(hosted, once, ones)
    assert set(Y.ravel()) == {0, 2}
    close(dX, Y * cotangent(Y))
    close(driver.call(hosted, ones), ones)
    assert set(driver.call(hosted, ones, training=True).ravel()) == {0, 2}


@pytest.mark.parametrize(
    ("host", "guest"),
    [
        ("torch", "keras"),
        ("paddle", "jax"),
        ("keras", "paddle"),
        ("tf.function", "torch"),
        ("jax.jit", "torch"),
    ],
)
def test_statistics_move_once_in_training_and_inference_has_a_gradient(host, guest):
    driver, kit, X = DRIVERS[host], kits.load(guest), random(6, 4)
    model = wrap(net := kit.Net(rate=0.5, squash=True)).initialize(X)
    twin = model.copy()
    hosted = driver.host(model)
    driver.gradients(hosted, once, X)
    twin.begin_update(X)
    moved = kit.statistics(twin.shims[0].module)
    assert abs(moved).max() > 1e-3
    close(kit.statistics(net), moved)
    if driver.name != "jax":
        assert any(
            x.shape == moved.shape and numpy.allclose(x, moved) for x in driver.weights(hosted)
        )

    Y, (dX,), _ = driver.gradients(hosted, once, X, training=False)
    close(Y, twin.predict(X))
    close(kit.statistics(net), moved)
    step = random(6, 4, seed=3) / 300
    change = ((twin.predict(X + step) - twin.predict(X - step)) * cotangent(Y)).sum() / 2
    numpy.testing.assert_allclose((dX * step).sum(), change, rtol=0.01, atol=1e-5)
    assert parameters(model).keys() == parameters(twin).keys()
