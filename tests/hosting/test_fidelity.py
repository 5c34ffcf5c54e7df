"""A host gives the answer that the guest's own framework gives."""

import functools
import gc
import signal
import sys
import threading
import time

import keras
import numpy
import paddle
import pytest
import tensorflow as tf
import torch
from thinc.api import Linear, Model, chain, noop

import thinc_shims
from tests import kits
from tests.interrupting import first_runs, interrupt, lines_of
from tests.reference import close, random
from thinc_shims import as_paddle, as_torch, parameters, wrap

from .drivers import DRIVERS, RATE, cotangent, once

X, TRUTH = abs(random(6, 4)), -9 * abs(random(6, 3, seed=1))
W = abs(random(4, 3, seed=2))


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
    with pytest.warns(UserWarning, match="left evaluation mode"):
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


class PaddleAdapted(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.base, self.delta = self.create_parameter([4, 3]), self.create_parameter([4, 3])
        self.set_state_dict({"base": W, "delta": random(4, 3, seed=5)})
        self.base.stop_gradient = True

    def train(self):
        if not self.training:
            self.base.set_value(self.base - self.delta)
        super().train()

    def eval(self):
        if self.training:
            self.base.set_value(self.base + self.delta)
        super().eval()

    def forward(self, x):
        return x @ (self.base + self.delta if self.training else self.base)


def test_a_paddle_adapter_that_merges_trains_as_at_home(eager):
    home, net = Adapted(), PaddleAdapted()
    hosted = eager.host(wrap(net).initialize(X))
    for _ in range(2):
        DRIVERS["torch"].train(home, X, TRUTH, 2)
        eager.train(hosted, X, TRUTH, 2)
        close(eager.call(hosted, X), home.eval()(torch.tensor(X)).numpy())
    close(net.base.numpy(), W)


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


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_a_graph_reports_running_out_of_memory_as_tensorflow_does(error):
    driver = DRIVERS["tf.function"]
    hosted = driver.host(failing(error("no room"), False), output_shape=(None, 4))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="no room"):
        driver.call(hosted, X)


def check_interrupts(driver, name, choose):
    """Interrupt an operation, and check that the model is as before it or as after it."""
    net = Adapted().eval()
    model, made = chain(wrap(net), Linear(3, 3)).initialize(X), []
    start, data = model.predict(X), model.to_bytes()
    action = {
        "hosting": lambda: made.append(driver.host(model)),
        "call": lambda: driver.call(made[0], X),
        "gradients": lambda: driver.gradients(made[0], once, X),
        "release": lambda: made[0].release(),
        "params": lambda: driver.assign(made[0], [2 * x for x in driver.weights(made[0])]),
    }[name]

    def run(how):
        if name != "hosting":
            made.append(driver.host(model))
        gc.disable()  # Python ignores a Ctrl-C in the callback of a weak reference.
        try:
            result = how(action)
        finally:
            gc.enable()
        Y = model.predict(X)
        while made:
            made.pop().release()
        close(model.predict(X), Y)
        assert not net.training and net.merged
        model.finish_update(lambda _key, weights, gradient: (weights, gradient))  # It has no host.
        model.from_bytes(data)
        return result, Y

    run(lines_of)
    lines, end = run(lines_of)
    for position in choose(first_runs(lines)):
        line, Y = run(functools.partial(interrupt, position=position))
        assert any(numpy.allclose(Y, x, atol=1e-4) for x in (start, end)), line


def as_interrupt(function):
    """Undo Paddle's habit of putting any error of a backward pass into one of its own."""

    def call(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if "KeyboardInterrupt" not in str(error):
                raise
        raise KeyboardInterrupt

    return call


OPERATIONS = ["hosting", "call", "gradients", "release"]
INTERRUPTED = [
    *[(host, name) for host in ["torch", "paddle", "keras", "jax"] for name in OPERATIONS],
    ("jax", "params"),
]


def sample(positions, count):
    return numpy.random.default_rng(0).permutation(positions)[:count]


@pytest.mark.filterwarnings("ignore:.*left evaluation mode")
@pytest.mark.parametrize("count", [4, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("host", "name"), INTERRUPTED)
def test_ctrl_c_leaves_ownership_weights_and_modes_whole(host, name, count, monkeypatch):
    monkeypatch.setattr(DRIVERS["paddle"], "gradients", as_interrupt(DRIVERS["paddle"].gradients))
    check_interrupts(DRIVERS[host], name, lambda x: sample(x, count))


def test_ctrl_c_waits_for_a_guest_that_runs_in_its_own_thread():
    ended = []

    def forward(_model, X, is_train):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        ended.append(True)
        return X, None

    hosted = DRIVERS["keras"].host(chain(wrap(dense()), Model("slow", forward)))
    with pytest.raises(KeyboardInterrupt):
        hosted(X)
    assert ended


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


GROWTH_CASES = [
    *[("torch", shape, 10) for shape in GROWING],
    *[pytest.param("torch", shape, 200, marks=pytest.mark.slow) for shape in GROWING],
    *[
        pytest.param(host, "one shim", 200, marks=pytest.mark.slow)
        for host in ["paddle", "keras", "tf.function", "jax"]
    ],
]


@pytest.mark.parametrize(("host", "shape", "size"), GROWTH_CASES)
def test_ten_times_the_tensors_take_ten_times_the_calls(host, shape, size):
    def counts(tensors):
        model, made = GROWING[shape](tensors // 2).initialize(X), []
        return [
            calls(lambda: made.append(driver.host(model))),
            calls(lambda: driver.train(made[0], X, X, 1)),
            calls(lambda: model.predict(X)),
            calls(lambda: made[0].release()),
        ]

    driver = DRIVERS[host]
    counts(4)
    ratios = numpy.array(counts(10 * size)) / counts(size)
    assert ratios.max() < 11, ratios
