"""A step changes only what the model's own framework would train."""

import pickle

import jax.numpy as jnp
import keras
import numpy
import paddle
import pytest
import tensorflow as tf
import torch
from flax import linen, nnx
from thinc.api import Adam

import thinc_shims as ts
from tests.kits.exported_kit import exported
from tests.kits.saved_model_kit import reloaded
from tests.reference import close, random

X = random(5, 4)


def stepped(model):
    """Name what a step with weight decay changes, and check that only that has state."""
    optimizer = Adam(0.1, L2=0.1)
    Y, backprop = model.begin_update(X)
    backprop(Y + 1)
    before = ts.parameters(model)
    model.finish_update(optimizer)
    moved = {path for path, x in ts.parameters(model).items() if (x != before[path]).any()}
    assert len(optimizer.averages) == len(optimizer.mom1) == len(moved)
    return moved


@pytest.fixture(scope="module")
def loaded():
    """A SavedModel as Keras 2 writes one: each variable is flagged, and only one is listed."""
    root = tf.__internal__.tracking.AutoTrackable()
    root.W, root.frozen, root.state = (tf.Variable(random(4, seed=seed)) for seed in range(3))
    root.variables, root.trainable_variables = [root.W, root.frozen], [root.W]

    def call(x):
        return x * root.W * root.frozen + root.state

    root.__call__ = tf.function(call, [tf.TensorSpec((None, 4))], autograph=False)
    return reloaded(root, signatures=root.__call__)


class Holder(tf.Module):
    def __init__(self, base):
        self.base, self.scale = base, tf.Variable(2.0)

    def __call__(self, x):
        return self.base(x) * self.scale


def test_a_saved_model_trains_what_it_lists(loaded):
    model = ts.wrap(loaded)
    assert stepped(model) == stepped(model.copy()) == {"W"}
    assert stepped(ts.wrap(Holder(loaded))) == {"base.W", "scale"}
    assert len(ts.as_torch(model).state_dict()) == 3


def test_a_loaded_function_trains_what_its_model_lists():
    root = tf.__internal__.tracking.AutoTrackable()
    root.W, root.state = tf.Variable(X[0]), tf.Variable(X[1])
    root.trainable_variables = [root.W]
    root.run = tf.function(lambda x: x * root.W + root.state, [tf.TensorSpec((None, 4))], False)
    loaded = reloaded(root, signatures=root.run)
    for function in (loaded.run, loaded.signatures["serving_default"]):
        model = ts.wrap(function)
        assert len(stepped(model)) == len(stepped(pickle.loads(pickle.dumps(model)))) == 1
    close(loaded.state.numpy(), X[1], 0)


class Choosing(tf.Module):
    def __init__(self):
        self.W, self.b, self.calls = tf.Variable(X[0]), tf.Variable(X[1]), tf.Variable(0)
        self.chosen = "W"

    @property
    def trainable_variables(self):
        return [getattr(self, self.chosen)]

    def __call__(self, x):
        return x * self.W + self.b


def test_a_module_may_choose_its_trainable_variables():
    model = ts.wrap(module := Choosing())
    assert stepped(model) == {"W"}
    module.chosen = "b"
    assert stepped(model) == {"b"}


class ChoosingLayers(tf.Module):
    def __call__(self, x):
        if not hasattr(self, "head"):
            self.base, self.head = keras.layers.Dense(3), keras.layers.Dense(2)
        return self.head(self.base(x))

    @property
    def trainable_variables(self):
        return [self.head.kernel, self.head.bias.value]


def test_a_lazy_module_may_choose_among_its_keras_layers():
    assert stepped(ts.wrap(ChoosingLayers())) == {"head.kernel", "head.bias"}


class Counting(tf.Module):
    def __init__(self):
        self.W, self.calls = tf.Variable(X[0]), tf.Variable(0)

    def __call__(self, x):
        self.calls.assign_add(1)
        return x * self.W


def test_an_integer_variable_is_no_weight():
    model = ts.wrap(module := Counting())
    assert stepped(model) == {"W"}
    assert int(module.calls) == 1  # The trial runs are undone.
    assert sum(x.requires_grad for x in ts.as_torch(model).parameters()) == 1


def test_a_keras_export_keeps_its_frozen_layers(tmp_path):
    layers = [keras.layers.Dense(3, trainable=False), keras.layers.BatchNormalization()]
    keras.Sequential([keras.Input((4,)), *layers]).export(str(tmp_path), verbose=False)
    assert len(stepped(ts.wrap(tf.saved_model.load(str(tmp_path))))) == 2


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.W = torch.nn.Parameter(torch.ones(4))
        self.frozen = torch.nn.Parameter(torch.ones(4), False)
        self.order = torch.nn.Parameter(torch.arange(4), False)
        self.register_buffer("shift", torch.ones(4, requires_grad=True))
        self.constant = torch.ones(4)

    def forward(self, x):
        return x[:, self.order] * self.W * self.frozen * self.constant + self.shift


def test_torch_steps_only_parameters_that_require_a_gradient():
    model = ts.wrap(Mixed())
    assert stepped(model) == stepped(model.copy()) == stepped(ts.wrap(exported(Mixed()))) == {"W"}


def test_a_paddle_program_keeps_its_statistics_and_frozen_weights(tmp_path):
    net = paddle.nn.Sequential(paddle.nn.Linear(4, 3), paddle.nn.BatchNorm1D(3))
    net[0].weight.stop_gradient = True
    paddle.jit.save(net, str(tmp_path / "net"), [paddle.static.InputSpec([None, 4])])
    loaded = paddle.jit.load(str(tmp_path / "net"))
    trainable = [x for x in loaded.parameters() if not x.stop_gradient]
    assert len(stepped(ts.wrap(loaded))) == len(trainable) == 3


class Cached(linen.Module):
    @linen.compact
    def __call__(self, x):
        return x * self.param("W", linen.initializers.ones, 4) + self.get_variable("cache", "last")


def test_linens_other_collections_are_not_trained_behind_a_function():
    variables = {"params": {"W": jnp.ones(4)}, "cache": {"last": jnp.ones(4)}}
    for apply in (Cached().apply, lambda given, x: Cached().apply(given, x)):
        assert stepped(ts.JaxWrapper(apply, variables)) == {"params.W"}


class Variables(nnx.Module):
    def __init__(self):
        self.W, self.order = nnx.LoRAParam(jnp.ones(4)), nnx.Param(numpy.arange(4))
        self.frozen, self.state = nnx.Param(jnp.ones(4), trainable=False), nnx.Cache(jnp.ones(4))

    def __call__(self, x):
        return x[:, self.order[...]] * self.W * self.frozen + self.state


def test_nnx_steps_only_float_params():
    model = ts.wrap(Variables())
    assert stepped(model) == stepped(model.copy()) == {"W"}
