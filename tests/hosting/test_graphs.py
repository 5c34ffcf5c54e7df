"""Structures, shapes, the life of a pass, and what a host can't do with one."""

import functools
import gc
import weakref

import jax
import keras
import numpy
import paddle
import pytest
import tensorflow as tf
import torch
from thinc.api import Model, list2ragged, noop

from tests import kits
from tests.reference import close, random
from thinc_shims import ShimError, as_jax, as_keras, as_paddle, as_torch, wrap
from thinc_shims.hosting import residuals

from .drivers import DRIVERS, cotangent, once

X = random(3, 4)
# A compiled host passes an error on in a type of its own.
FAILURES = (ShimError, tf.errors.OpError, jax.errors.JaxRuntimeError)


def square(kept=None):
    def forward(model, X, is_train):
        def backprop(dY):
            dY *= 2 * X
            return dY

        if kept is not None:
            kept.add(backprop)
        return X * X, backprop

    return Model("square", forward)


def positive_rows():
    def forward(model, X, is_train):
        return X[X[:, 0] > 0], None

    return Model("positive", forward)


def test_keyword_inputs_and_nested_outputs_of_which_one_is_unused(driver):
    def several(F, w, A, B):
        return {"product": (A * B * w.scale, A > 0), "unused": A + B}

    def use(f, A, B):
        return f(A, B=B)["product"][0]

    hosted = driver.host(wrap(kits.load("torch").custom(several, scale=numpy.float32(2))))
    B = random(3, 4, seed=1)
    Y, (dA, dB), (d_scale,) = driver.gradients(hosted, use, X, B)
    close(Y, 2 * X * B)
    close(dA, 2 * B * cotangent(Y))
    close(dB, 2 * X * cotangent(Y))
    close(d_scale, (X * B * cotangent(Y)).sum())


def test_an_input_without_a_gradient_is_an_error_and_not_zeros(eager):
    broken = Model("broken", lambda model, X, is_train: (X, lambda dY: None))
    with pytest.raises((ShimError, OSError), match="needs a gradient"):
        eager.gradients(eager.host(broken), once, X)


def test_sequences_are_refused_by_name():
    with pytest.raises(ShimError, match="not a Ragged"):
        as_torch(list2ragged())([torch.tensor(X)])


def test_shapes_are_inferred_with_open_axes():
    pooled = Model("pool", lambda model, X, is_train: ([X.sum(1), X[:, ::2].argmax(2)], None))
    total, best = as_keras(pooled)(keras.Input((None, 4)))
    assert (total.shape, best.shape, best.dtype) == ((None, 4), (None, None), "int64")


@pytest.mark.parametrize("name", ["tf.function", "jax.jit"])
def test_shapes_that_depend_on_the_data_are_declared(name):
    driver, X = DRIVERS[name], numpy.float32([[1, 2], [-1, 3], [4, 5]])
    with pytest.raises(FAILURES, match="output_shape"):
        driver.call(driver.host(positive_rows()), X)
    hosted = driver.host(positive_rows(), output_shape=lambda shape: (shape[0] - 1, 2))
    close(driver.call(hosted, X), X[::2])
    close(driver.call(driver.host(square(), output_shape=(None, 2)), X), X * X)
    with pytest.raises(ShimError, match="Pass a shape"):
        driver.host(square(), output_shape="wide")


def test_no_pass_is_kept_after_its_backward_or_without_one(driver):
    hosted = driver.host(square(kept := weakref.WeakSet()))
    driver.gradients(hosted, lambda f, X: f(f(X)), X)
    driver.call(hosted, X, training=True)
    gc.collect()
    assert not kept


def test_a_graph_that_drops_its_backward_pass_frees_the_forward():
    layer = as_keras(square(kept := weakref.WeakSet()))
    staged, x = tf.function(lambda x: layer(x, training=True), autograph=False), tf.constant(X)
    for _ in range(3):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            Y = staged(x)
    assert len(kept) == 1
    for _ in range(2):
        close(tape.gradient(Y, x), 2 * X)


def test_jit_forgets_passes_that_were_abandoned_steps_ago():
    hosted = as_jax(square(kept := weakref.WeakSet()))
    forward, backward = jax.jit(functools.partial(jax.vjp, hosted)), jax.jit(lambda f, x: f(x))
    _, first = forward(X)
    for _ in range(2 * residuals.MAX_ROUNDS):
        forward(X)
        close(backward(forward(X)[1], X)[0], 2 * X * X)
    assert len(kept) <= residuals.MAX_ROUNDS
    with pytest.raises(FAILURES, match="is gone"):
        backward(first, X)[0].block_until_ready()


def test_loops_in_a_graph_pair_each_backward_pass_with_its_forward():
    hosted, layer, x = as_jax(square()), as_keras(square()), numpy.float32([1.01, 0.9])
    scanned = jax.grad(lambda x: jax.lax.scan(lambda x, _: (hosted(x), 0), x, length=3)[0].sum())
    close(scanned(x), 8 * x**7)

    @tf.function(autograph=False)
    def looped(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            _, Y = tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, layer(x)), (0, x))
        return tape.gradient(Y, x)

    close(looped(x), 8 * x**7)


def test_torch_repeats_a_backward_pass_on_request_and_notices_a_step_before_it():
    hosted = as_torch(wrap(linear := torch.nn.Linear(4, 2)))
    jacobian = torch.autograd.functional.jacobian(hosted, torch.tensor(X[:1]))
    close(jacobian[0, :, 0], linear.weight.detach())
    Y = hosted(torch.tensor(X)).sum()
    with torch.no_grad():
        hosted.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        Y.backward()
    with torch.inference_mode():
        close(hosted.double()(torch.tensor(X)), linear(torch.tensor(X)))


def torch_second():
    x = torch.tensor(X, requires_grad=True)
    (dx,) = torch.autograd.grad(as_torch(square())(x).sum(), x, create_graph=True)
    close(dx.detach(), 2 * X)
    (dx.sum() + x.sum()).backward()


def paddle_second():
    x = paddle.to_tensor(X, stop_gradient=False)
    (dx,) = paddle.grad(as_paddle(square())(x).sum(), x, create_graph=True)
    (dx.sum() + x.sum()).backward()


def tensorflow_second(stage=lambda function: function):
    layer = as_keras(square())

    def second(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                Y = layer(x)
            penalty = inner.gradient(Y, x) + x
        return outer.gradient(penalty, x)

    stage(second)(tf.constant(X))


def saved_model(path):
    module = tf.Module()
    module.layer = layer = as_keras(square())
    module.run = tf.function(lambda x: layer(x), input_signature=[tf.TensorSpec([None, 4])])
    module.run(X)
    tf.saved_model.save(module, str(path))


def jax_sum():
    hosted = as_jax(square())
    return lambda x: hosted(x).sum()


def torch_forward_mode():
    with torch.autograd.forward_ad.dual_level():
        as_torch(noop())(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))


IMPOSSIBLE = {
    "second derivative": {
        "torch": lambda _: torch_second(),
        "paddle": lambda _: paddle_second(),
        "tape": lambda _: tensorflow_second(),
        "tf.function": lambda _: tensorflow_second(tf.function(autograph=False)),
        "jax": lambda _: jax.grad(lambda x: jax.grad(jax_sum())(x).sum())(X),
    },
    "forward-mode": {
        "torch": lambda _: torch_forward_mode(),
        "jax": lambda _: jax.jvp(jax_sum(), (X,), (X,)),
    },
    "vmap": {
        "torch": lambda _: torch.vmap(as_torch(square()))(torch.tensor(X)),
        "jax": lambda _: jax.vmap(jax.jit(jax_sum()))(X),
    },
    "XLA": {"tf": lambda _: tf.function(as_keras(square()), jit_compile=True, autograph=False)(X)},
    "Python callback": {
        "torch.export": lambda _: torch.export.export(as_torch(square()), (torch.tensor(X),)),
        "torch.jit": lambda _: torch.jit.trace(as_torch(square()), torch.tensor(X)),
        "saved_model": saved_model,
        "jax.export": lambda _: jax.export.export(jax.jit(jax_sum()))(X),
        "paddle.jit": lambda _: paddle.jit.to_static(as_paddle(square()), full_graph=True)(
            paddle.to_tensor(X)
        ),
    },
}


@pytest.mark.parametrize(
    ("reason", "way"), [(reason, way) for reason, ways in IMPOSSIBLE.items() for way in ways]
)
def test_what_cannot_work_says_why(reason, way, tmp_path):
    with pytest.raises(Exception, match=reason):
        IMPOSSIBLE[reason][way](tmp_path)
