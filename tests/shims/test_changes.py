"""Backends remember what a model holds. A change to it between two steps must still be seen."""

import keras
import numpy
import paddle
import pytest
import torch
from flax import nnx
from thinc.api import SGD

from tests.reference import close, random
from thinc_shims import parameters, wrap

X = random(5, 4)


def keras_dense():
    layer = keras.layers.Dense(4)
    layer.build((None, 4))
    return layer


def nnx_dense():
    return nnx.Linear(4, 4, rngs=nnx.Rngs(numpy.random.randint(999)))


def stack_methods(layers):
    return lambda x, new: layers(x).append(new), lambda x, new: layers(x).__setitem__(0, new)


# A dense layer, a stack of one, and how to append to it and to replace its layer.
FRAMEWORKS = {
    "torch": (lambda: torch.nn.Linear(4, 4), torch.nn.Sequential, *stack_methods(lambda x: x)),
    "paddle": (lambda: paddle.nn.Linear(4, 4), paddle.nn.Sequential, *stack_methods(lambda x: x)),
    "jax": (nnx_dense, nnx.Sequential, *stack_methods(lambda x: x.layers)),
    "keras": (
        keras_dense,
        lambda layer: keras.Sequential([keras.Input((4,)), layer]),
        keras.Sequential.add,
        lambda x, new: (x.pop(), x.add(new)),
    ),
}


def step(model):
    Y, backprop = model.begin_update(X)
    backprop(Y - 1)
    model.finish_update(SGD(0.1))
    return Y


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.parametrize("change", ["replace", "append"])
def test_a_new_layer_runs_and_trains(name, change):
    dense, stack, append, replace = FRAMEWORKS[name]
    model = wrap(module := stack(dense()))
    step(model)
    given, alone = model.predict(X), wrap(new := dense())
    before = parameters(alone)
    if change == "append":
        append(module, new)
    else:
        replace(module, new)
        given = X
    expected = alone.predict(given)
    close(model.predict(X), expected)
    close(step(model), expected)
    assert all((before[path] != value).any() for path, value in parameters(alone).items())
