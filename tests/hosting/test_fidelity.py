"""A host gives the answer that the guest's own framework gives."""

import gc
import signal
import sys
from pathlib import Path

import keras
import numpy
import paddle
import pytest
import tensorflow as tf
import torch
from thinc.api import Linear, Model, chain, noop

import thinc_shims
from tests import kits
from tests.reference import close, random
from thinc_shims import as_paddle, as_torch, parameters, wrap

from .drivers import DRIVERS, RATE, cotangent, once

X, TRUTH = abs(random(6, 4)), -9 * abs(random(6, 3, seed=1))
W = abs(random(4, 3, seed=2))
SLOW_HOSTS = [pytest.param(x, marks=pytest.mark.slow) for x in ["paddle", "keras", "jax"]]


# Constraints


def halfway(w):
    """A constraint that shows how often it has been applied."""
    return (w + abs(w) * 0.5) / 1.5


class WithVariable(tf.Module):
    def __init__(self):
        self.W = tf.Variable(W, constraint=halfway)

    def __call__(self, x):
        return x @ self.W


class Halfway(keras.constraints.Constraint):
    def __call__(self, w):
        return halfway(keras.ops.convert_to_tensor(w))


def dense():
    layer = keras.layers.Dense(3, use_bias=False, kernel_constraint=Halfway())
    layer.build(X.shape)
    layer.set_weights([W])
    return layer


class WithLayer(tf.Module):
    def __init__(self):
        self.dense = dense()

    def __call__(self, x):
        return self.dense(x)


def constrained_steps(count):
    w = W
    for _ in range(count):
        w = halfway(w - RATE * 2 * X.T @ (X @ w - TRUTH) / TRUTH.size)
    assert w.min() < 0
    return w


@pytest.mark.filterwarnings("ignore:.*has a constraint")
@pytest.mark.parametrize("make", [dense, WithVariable, WithLayer])
@pytest.mark.parametrize("host", ["torch", "paddle", "keras", "tf.function", "jax"])
def test_a_constraint_is_applied_once_after_each_step(host, make):
    driver = DRIVERS[host]
    hosted = driver.host(wrap(make()).initialize(X))
    for steps in [1] * 4 if host == "jax" else [4]:
        driver.train(hosted, X, TRUTH, steps)
    if host == "torch":  # This comes before anything that could make up for it.
        close(next(hosted.parameters()).detach().numpy(), constrained_steps(4))
    close(driver.weights(hosted)[0], constrained_steps(4))
    close(hosted.release().predict(X), X @ constrained_steps(4))


@pytest.mark.filterwarnings("ignore:.*has a constraint")
def test_a_constraint_follows_steps_that_no_optimizer_makes():
    hosted = as_torch(wrap(dense()))
    (weight,) = hosted.parameters()
    for _ in range(4):
        ((hosted(torch.tensor(X)) - torch.tensor(TRUTH)) ** 2).mean().backward()
        weight.data -= RATE * weight.grad
        weight.grad = None
    close(parameters(hosted.thinc_model)["kernel"], constrained_steps(4))


# Modes with side effects


class Adapted(torch.nn.Module):
    def __init__(self, scale=1.0, in_place=True):
        super().__init__()
        self.base = torch.nn.Parameter(torch.tensor(W), requires_grad=False)
        self.delta = torch.nn.Parameter(scale * torch.tensor(random(4, 3, seed=5)))
        self.merged, self.in_place = False, in_place

    def train(self, mode=True):
        if self.merged == mode:
            change = -self.delta.data if mode else self.delta.data
            self.base.data = self.base.data.add_(change) if self.in_place else self.base + change
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ (self.base if self.merged else self.base + self.delta)


@pytest.mark.parametrize(("scale", "in_place"), [(1, True), (1, False), (0, True)])
@pytest.mark.parametrize("host", ["torch", "paddle", "keras", "tf.function", "jax", "jax.jit"])
def test_an_adapter_that_merges_in_evaluation_mode_trains_as_at_home(host, scale, in_place):
    driver, home, net = DRIVERS[host], Adapted(scale), Adapted(scale, in_place).eval()
    hosted = driver.host(wrap(net).initialize(X))
    for _ in range(2):
        DRIVERS["torch"].train(home, X, TRUTH, 2)
        driver.train(hosted, X, TRUTH, 2)
        close(driver.call(hosted, X), home.eval()(torch.tensor(X)).numpy())
        net.eval()
    hosted.release()
    assert net.merged and not net.training
    close(net.train().base.numpy(), W)
    close(net.delta.detach().numpy(), home.delta.detach().numpy())


def test_a_train_method_that_changes_no_weight_leaves_the_mode_alone():
    class Plain(torch.nn.Linear):
        def train(self, mode=True):
            return super().train(mode)

    net = Plain(4, 3).eval()
    DRIVERS["torch"].train(hosted := as_torch(wrap(net)), X, TRUTH, 1)
    assert hosted.training and not net.training


# Flags, and tensors that come twice


@pytest.mark.parametrize("owner", ["host", "thinc"])
def test_an_output_needs_a_gradient_only_if_something_before_it_does(owner):
    def flags(frozen, needed):
        def model():
            net = kits.load("torch").custom(lambda F, w, x: (x @ w.W, x.argmax(1)), W=W)
            return wrap(net.requires_grad_(not frozen))

        first = as_torch(model(), owner=owner)(torch.tensor(X, requires_grad=needed))
        second = as_paddle(model(), owner=owner)(paddle.to_tensor(X, stop_gradient=not needed))
        return [*(x.requires_grad for x in first), *(not x.stop_gradient for x in second)]

    assert flags(True, False) == [False] * 4
    assert flags(True, True) == flags(False, False) == [True, False] * 2
    with torch.no_grad(), paddle.no_grad():
        assert flags(False, True) == [False] * 4


def aliased(F, w, a, b):
    hidden = a @ w.W
    return hidden, [hidden], a, b, a, w.W * 1


@pytest.mark.parametrize("guest", ["torch", "keras", "tf_module", "jax", "paddle"])
def test_a_wrapped_model_adds_the_gradients_of_what_it_returns_twice(guest):
    model = wrap(kits.load(guest).custom(aliased, W=W))
    _, backprop = model.begin_update((X, X))
    d = [random(*shape, seed=i) for i, shape in enumerate([(6, 3)] * 2 + [(6, 4)] * 3 + [(4, 3)])]
    dA, dB = backprop((d[0], [d[1]], *d[2:]))
    close(dA, (d[0] + d[1]) @ W.T + d[2] + d[4])
    close(dB, d[3])
    (dW,) = thinc_shims.gradients(model).values()
    close(dW, X.T @ (d[0] + d[1]) + d[5])


def test_a_host_adds_the_gradients_of_what_comes_twice(driver):
    def function(f, x):
        first, (second,), a, b, again, _ = f(x, x)
        return first * 2 + second * 3 + (a + b * 5 + again * 7)[:, :3]

    hosted = driver.host(wrap(kits.load("paddle").custom(aliased, W=W)))
    Y, (dX,), (dW,) = driver.gradients(hosted, function, X)
    close(dX, 5 * cotangent(Y) @ W.T + 13 * numpy.pad(cotangent(Y), [(0, 0), (0, 1)]))
    close(dW, 5 * X.T @ cotangent(Y))
    Y, (dX,), _ = driver.gradients(driver.host(noop()), lambda f, x: sum(f(x, x)), X)
    close(dX, 2 * cotangent(Y))


# Errors and Ctrl-C


def failing(error, in_backward):
    def fail(*_):
        raise error

    return Model("failing", lambda _model, X, is_train: (X, fail) if in_backward else fail())


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError, KeyboardInterrupt])
def test_errors_that_programs_catch_come_out_as_themselves(eager, error, in_backward):
    model = chain(Linear(4, 4).initialize(), failing(error("no room"), in_backward))
    # Paddle puts the text of any error of a backward pass into one of its own.
    is_wrapped = in_backward and eager.name == "paddle"
    with pytest.raises(OSError if is_wrapped else error, match="no room"):
        eager.gradients(eager.host(model), once, X)


def interrupted(function, line):
    """Run `function` with a Ctrl-C at that line of the package, and tell if it got so far."""
    folder, count = str(Path(thinc_shims.__file__).parent), 0

    def trace(frame, event, _argument):
        nonlocal count
        if not frame.f_code.co_filename.startswith(folder):
            return None
        count += event == "line"
        if event == "line" and count == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except (KeyboardInterrupt, OSError) as error:
        assert "KeyboardInterrupt" in repr(error)
        return error
    finally:
        sys.settrace(before)
    assert count < line, "Ctrl-C was lost."
    return None


@pytest.mark.parametrize("action", ["hosting", "pass", "release"])
@pytest.mark.parametrize("host", ["torch", *SLOW_HOSTS])
def test_ctrl_c_leaves_weights_and_modes_whole(host, action):
    driver, net = DRIVERS[host], Adapted().eval()
    model = chain(wrap(net), Linear(3, 3)).initialize(X)
    wanted, line, steps = model.predict(X), 0, numpy.random.default_rng(0)
    while True:
        line += int(steps.integers(1, 2 + line // 3))
        made = [] if action == "hosting" else [driver.host(model)]
        error = interrupted(
            {
                "hosting": lambda made=made: made.append(driver.host(model)),
                "pass": lambda made=made: driver.train(made[0], X, wanted, 1),
                "release": lambda made=made: made[0].release(),
            }[action],
            line,
        )
        close(model.predict(X), wanted)
        for hosted in made:
            hosted.release()
        assert net.merged and not net.training
        close(model.predict(X), wanted)
        model.finish_update(lambda _key, weights, gradient: (weights, gradient))
        if error is None:
            break


def test_ctrl_c_stops_the_models_own_code(eager):
    def forward(_model, X, is_train):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The model went on.")

    with pytest.raises(KeyboardInterrupt):
        eager.call(eager.host(Model("slow", forward)), X)


# Growth


def calls(function):
    count = 0

    def profile(_frame, event, _argument):
        nonlocal count
        count += event in ("call", "c_call")

    gc.collect()
    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


GROWING = {
    "layers": lambda n: chain(*[Linear(4, 4) for _ in range(n)]),
    "shims": lambda n: chain(*[wrap(torch.nn.Linear(4, 4)) for _ in range(n)]),
    "one shim": lambda n: wrap(torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(n)])),
}


@pytest.mark.parametrize("shape", GROWING)
@pytest.mark.parametrize("host", ["torch", *SLOW_HOSTS])
def test_work_grows_linearly_with_the_number_of_tensors(host, shape):
    def counts(n):
        model, made = GROWING[shape](n).initialize(X), []
        return [
            calls(lambda: made.append(driver.host(model))),
            calls(lambda: driver.train(made[0], X, X, 2)),
            calls(lambda: model.predict(X)),
            calls(lambda: made[0].release()),
        ]

    driver = DRIVERS[host]
    counts(2)
    ratios = numpy.array(counts(120)) / counts(20)
    assert ratios.max() < 6.6, ratios
