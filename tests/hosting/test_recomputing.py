"""A pass that a host recomputes draws the numbers of its first run."""

import functools
import gc
import os
import weakref
from types import SimpleNamespace

import jax
import numpy
import paddle
import pytest
import tensorflow as tf
import torch
from paddle.distributed.fleet.utils import recompute
from thinc.api import Dropout, Linear, chain, set_dropout_rate
from torch.utils.checkpoint import checkpoint

from tests import kits
from tests.reference import close, in_new_process, random
from thinc_shims import as_jax, as_keras, as_paddle, as_torch, fix_random_seed, wrap
from thinc_shims.hosting.replay import PassId, ReplayLog

from .drivers import DRIVERS

X = random(12, 4)
GUESTS = ["thinc", "torch", "keras", "tf_module", "jax", "paddle"]

# Each has a driver, a function that recomputes, and how often that runs a layer at home.
WAYS = {
    "reentrant": ("torch", lambda f, x: checkpoint(f, x, use_reentrant=True), 2),
    "non-reentrant": ("torch", lambda f, x: checkpoint(f, x, use_reentrant=False), 2),
    "paddle": ("paddle", recompute, 2),
    "paddle non-reentrant": ("paddle", functools.partial(recompute, use_reentrant=False), 2),
    "recompute_grad": ("keras", lambda f, x: tf.recompute_grad(f)(x), 2),
    "traced recompute_grad": ("tf.function", lambda f, x: tf.recompute_grad(f)(x), 2),
    "jax.checkpoint": ("jax", lambda f, x: jax.checkpoint(f)(x), 1),
    "compiled jax.checkpoint": ("jax.jit", lambda f, x: jax.checkpoint(f)(x), 1),
}
QUICK = {("non-reentrant", guest) for guest in GUESTS} | {(way, "thinc") for way in WAYS}


def make(guest):
    if guest == "thinc":
        return chain(Linear(6, 4), Dropout(0.5), Linear(3, 6)).initialize(X)
    return wrap(kits.load(guest).Net(rate=0.5, squash=True)).initialize(X)


def directly(f, x):
    return f(x)


def two_steps(driver, hosted, run):
    """Train on two views of one batch, within a segment and in another one."""

    def function(f, x):
        return run(lambda x: f(x) * f(x), x) + run(lambda x: f(x) ** 2, x)

    fix_random_seed(3)
    steps = [driver.gradients(hosted, function, X) for _ in range(2)]
    return [[Y, *dX, *d_weights] for Y, dX, d_weights in steps]


@pytest.mark.parametrize(
    ("way", "guest"),
    [
        pytest.param(way, guest, marks=() if (way, guest) in QUICK else pytest.mark.slow)
        for way in WAYS
        for guest in GUESTS
    ],
)
def test_recomputing_changes_no_output_and_no_gradient(way, guest):
    name, run, _ = WAYS[way]
    driver = DRIVERS[name]
    hosted = driver.host(make(guest))
    found, wanted = two_steps(driver, hosted, run), two_steps(driver, hosted, directly)
    assert abs(wanted[0][0] - wanted[1][0]).max() > 1e-3
    for step, plain in zip(found, wanted, strict=True):
        for actual, value in zip(step, plain, strict=True):
            numpy.testing.assert_allclose(actual, value, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_statistics_move_as_often_as_at_home(way):
    name, run, times = WAYS[way]
    driver, net = DRIVERS[name], torch.nn.BatchNorm1d(4)
    hosted = driver.host(wrap(net).initialize(X))
    driver.gradients(hosted, lambda f, x: run(lambda x: f(x) ** 2, x), X)
    hosted.release()
    assert net.num_batches_tracked == times


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "recompute_grad"])
def test_nested_segments_and_a_rate_that_is_set_late(way):
    name, run, _ = WAYS[way]
    driver = DRIVERS[name]
    model = wrap(kits.load("keras").Net(rate=0.0), dropout=0.0).initialize(X)
    set_dropout_rate(model, 0.5)
    hosted = driver.host(model)

    def nested(f, x):
        return run(lambda x: run(lambda x: f(x) ** 2, x) * f(x), x)

    found = []
    for function in (nested, lambda f, x: f(x) ** 2 * f(x)):
        fix_random_seed(0)
        found.append(driver.gradients(hosted, function, X))
    numpy.testing.assert_allclose(found[0][1], found[1][1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("guest", ["thinc", "torch"])
def test_a_second_backward_pass_recomputes_the_same_again(guest):
    hosted, x = as_torch(make(guest)), torch.tensor(X, requires_grad=True)
    loss = checkpoint(lambda x: hosted(x) ** 2, x, use_reentrant=False).sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    close(first.numpy(), second.numpy())

    layer, x = as_keras(hosted.release()), tf.constant(X)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        Y = tf.recompute_grad(lambda x: layer(x, training=True) * layer(x, training=True))(x)
    close(tape.gradient(Y, x).numpy(), tape.gradient(Y, x).numpy())


@pytest.mark.parametrize("guest", ["torch", "keras", "jax", "paddle"])
def test_a_pass_can_be_differentiated_twice(guest):
    layer, x = as_keras(make(guest)), tf.constant(X)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        Y = layer(x, training=True)
    close(tape.gradient(Y, x).numpy(), tape.gradient(Y, x).numpy())

    function = as_jax(layer.release())
    Y, pullback = jax.vjp(functools.partial(function, training=True), X)
    close(numpy.array(pullback(Y)[0]), numpy.array(pullback(2 * Y)[0]) / 2)

    x = paddle.to_tensor(X, stop_gradient=False)
    hosted = as_paddle(function.release())
    loss, sources = hosted(x).sum(), [x, *hosted.parameters()]
    first, second = (paddle.grad(loss, sources, retain_graph=True)[0] for _ in range(2))
    close(first.numpy(), second.numpy())
    loss.backward(retain_graph=True)
    close(x.grad.numpy(), first.numpy())
    with pytest.raises(Exception, match="twice through"):  # Paddle itself would crash.
        loss.backward()


def test_a_guest_that_draws_only_from_the_host_leaves_its_generator_as_at_home():
    net = kits.load("torch").Net(rate=0.5)
    hosted, found = as_torch(chain(wrap(net), Linear(3, 3)).initialize(X)), []
    for function in (hosted, net):
        torch.manual_seed(0)
        function(torch.tensor(X))
        found.append(torch.rand(3).tolist())
    assert found[0] == found[1]


@pytest.mark.parametrize("lib", [torch, paddle])
def test_restoring_the_hosts_generator_repeats_the_dropout(lib):
    driver = DRIVERS[lib.__name__]
    hosted, state = driver.host(make("thinc")), lib.get_rng_state()
    first, second = (driver.call(hosted, X, training=True) for _ in range(2))
    lib.set_rng_state(state)
    close(driver.call(hosted, X, training=True), first)
    close(driver.call(hosted, X, training=True), second)
    assert abs(first - second).max() > 1e-3


def test_a_generator_whose_state_is_hidden_is_replaced_for_the_pass():
    """CuPy's is such a generator. A mock stands in for it, so that no GPU is needed."""
    current = [own := numpy.random.RandomState(0)]
    hidden = SimpleNamespace(
        RandomState=numpy.random.RandomState,
        get_random_state=lambda: current[-1],
        set_random_state=current.append,
    )
    model = Dropout(0.5)
    model.ops = SimpleNamespace(xp=SimpleNamespace(random=hidden))
    log, drawn = ReplayLog(model), []
    for key in (1, 2, 1):
        with log.running(PassId(key)):
            drawn.append(current[-1].rand())
    assert drawn[0] == drawn[2] != drawn[1]
    assert current[-1] is own


def test_a_checkpoint_frees_what_a_torch_guest_has_saved():
    net, seen = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), []
    hosted = as_torch(wrap(net).initialize(X))
    net.register_forward_hook(lambda _net, _args, output: seen.append(weakref.ref(output)))
    Y = checkpoint(hosted, torch.tensor(X), use_reentrant=False)
    gc.collect()
    assert seen[0]() is None
    Y.sum().backward()
    assert len(seen) == 2


CODE = """
import keras, numpy, tensorflow as tf
from thinc.api import Dropout, Linear, chain
from thinc_shims import as_keras, fix_random_seed, wrap

X = numpy.random.default_rng(0).normal(size=(8, 4)).astype("float32")

class Block(keras.Layer):
    def __init__(self, hosted, remat):
        super().__init__()
        self.hosted, self.remat = hosted, remat

    def call(self, x):
        function = lambda x: self.hosted(x, training=True) ** 2
        return (keras.remat(function) if self.remat else function)(x)

def trained(remat):
    fix_random_seed(0)
    model = chain(Linear(4), Dropout(0.5)).initialize(X)
    host = keras.Sequential([keras.Input((4,)), Block(as_keras(model), remat)])
    host.compile("sgd", "mse")
    host.train_on_batch(0 * X, 0 * X)
    fix_random_seed(0)
    for _ in range(2):
        host.train_on_batch(X, X)
    return host.get_weights()[0]

numpy.testing.assert_allclose(trained(True), trained(False), atol=1e-5)

class Net(tf.Module):
    def __init__(self):
        self.W = tf.Variable(tf.ones((4, 3)), constraint=lambda w: tf.clip_by_value(w, 0.5, 2))

    def __call__(self, x):
        return x @ self.W

for module, least in [(Net(), 0.5), (keras.layers.Dense(3, kernel_constraint="non_neg"), 0)]:
    host = keras.Sequential([keras.Input((4,)), as_keras(wrap(module).initialize(X))])
    host.compile(keras.optimizers.SGD(1.0), "mse")
    host.fit(abs(X), -9 * abs(X[:, :3]), verbose=0)
    assert host.get_weights()[0].min() == least
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_remat_and_constraints_on_each_backend_of_keras(backend):
    in_new_process(CODE, env={**os.environ, "KERAS_BACKEND": backend})
