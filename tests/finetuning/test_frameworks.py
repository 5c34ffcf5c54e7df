"""What freezing and sparse steps mean in each framework."""

import tracemalloc

import jax
import keras
import numpy
import paddle
import pytest
import tensorflow as tf
import torch
from thinc.api import SGD, Adam

import thinc_shims as ts
from tests.conformance.test_sparse import TABLE, table_of
from tests.kits import keras_kit, paddle_kit, tf_module_kit, torch_kit
from tests.reference import close, random, train

X = random(8, 4)


def moved_by(model, steps=1):
    before = ts.parameters(model)
    after = ts.parameters(train(model, SGD(0.1), steps))
    return [path for path in before if (before[path] != after[path]).any()]


def test_torch_computes_no_gradient_for_a_frozen_weight():
    module, calls = torch_kit.Net(), []
    module.first.weight.register_hook(calls.append)
    train(ts.freeze(ts.wrap(module), "first.*"), SGD(0.1))
    assert not calls and not module.first.weight.requires_grad


def test_unfreezing_all_skips_integer_parameters():
    module = torch.nn.Linear(4, 2).requires_grad_(False)
    module.codes = torch.nn.Parameter(torch.zeros(2, dtype=torch.int8), requires_grad=False)
    model = ts.unfreeze(ts.wrap(module))
    assert moved_by(model) == ["weight", "bias"]
    with pytest.raises(ts.ShimError, match="'codes': it holds no floats"):
        ts.unfreeze(model, "codes")


def test_one_weight_of_a_frozen_keras_model_can_be_unfrozen():
    inner = keras.Sequential([keras.layers.Dense(3), keras.layers.BatchNormalization()])
    module = keras.Sequential([keras.Input((4,)), inner, keras.layers.Dense(2)])
    module.trainable = False
    model = ts.unfreeze(ts.wrap(module), "layers.0.layers.0.bias")
    assert moved_by(model) == ["layers.0.layers.0.bias"]
    assert list(map(id, module.trainable_weights)) == [id(inner.layers[0].bias)]
    assert not inner.layers[1].moving_mean.numpy().any()
    assert len(moved_by(ts.unfreeze(model), 2)) >= 5 and inner.layers[1].moving_mean.numpy().any()


def test_a_keras_batch_normalization_stops_with_its_last_weight():
    model = ts.wrap(net := keras_kit.Net()).initialize(X)
    train(ts.freeze(model, "*gamma"), SGD(0.1))
    assert (mean := keras_kit.statistics(net)).any()
    train(ts.freeze(model, "*beta"), SGD(0.1))
    assert (keras_kit.statistics(net) == mean).all()


def test_keras_layers_in_a_tf_module_freeze_beside_its_variables():
    class Both(tf.Module):
        def __init__(self):
            self.dense, self.scale = keras.layers.Dense(2), tf.Variable(2.0)

        def __call__(self, X):
            return self.dense(X) * self.scale

    model = ts.wrap(module := Both())
    with pytest.raises(ts.ShimError, match="initialize"):
        ts.freeze(model)
    assert moved_by(ts.freeze(model.initialize(X), ["scale", "*kernel"])) == ["dense.bias"]
    assert not module.dense.kernel.trainable
    assert len(moved_by(ts.unfreeze(model))) == 3


def test_a_part_of_a_frozen_prefix_of_jax_params_can_be_unfrozen():
    params = {"encoder": {"W": random(4, 2), "b": random(2)}, "scale": random(2)}
    model = ts.JaxWrapper(
        lambda p, X: jax.numpy.tanh(X @ p["encoder"]["W"] + p["encoder"]["b"]) * p["scale"], params
    )
    model.shims[0].module.frozen = {"encoder"}
    assert moved_by(ts.freeze(ts.unfreeze(model, "*.b"), "scale")) == ["encoder.b"]


SPARSE_KITS = {"torch": torch_kit, "keras": keras_kit, "paddle": paddle_kit, "tf": tf_module_kit}


@pytest.mark.parametrize("name", SPARSE_KITS)
def test_a_touched_row_with_a_zero_gradient_moves_by_its_momentum(name):
    model = ts.param_group(ts.wrap(SPARSE_KITS[name].embedding(TABLE)), "*", sparse=True)
    optimizer, ids, tables = Adam(0.1), numpy.array([3]), []
    for size in (1, 0):
        model.begin_update(ids)[1](numpy.full((1, 3), size, "float32"))
        model.finish_update(optimizer)
        tables.append(table_of(model))
    assert (tables[1][3] < tables[0][3] - 0.01).all()


@pytest.mark.parametrize("name", SPARSE_KITS)
def test_a_sparse_step_makes_no_array_of_the_tables_size(name):
    table = numpy.zeros((50_000, 16), "float32")
    model = ts.param_group(ts.wrap(SPARSE_KITS[name].embedding(table)), "*", sparse=True)
    optimizer, ids = Adam(0.1, use_averages=True), numpy.array([5, 70, 5])

    def step():
        model.begin_update(ids)[1](random(3, 16))
        ts.clip_grad_norm(model, 0.1)
        model.finish_update(optimizer)

    step()
    tracemalloc.start()
    try:
        step()
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("padding", [0, -1])
def test_paddles_padding_row_stays_zero(padding):
    layer = paddle.nn.Embedding(5, 3, padding_idx=padding, sparse=True)
    model = ts.param_group(ts.wrap(layer), "*", sparse=True)
    before = table_of(model)
    after = table_of(train(model, Adam(0.1), 2, numpy.array([[0, 2, 4]])))
    assert not after[padding].any() and (after[2] != before[2]).all()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_sparse_keras_table_trains_beside_dense_layers(jit_compile):
    def trained(sparse):
        dense = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(0.3))
        module = keras.Sequential([keras_kit.embedding(TABLE), dense])
        model = ts.wrap(module, jit_compile=jit_compile).initialize(ids := numpy.array([[1, 4, 4]]))
        ts.param_group(model, "*embeddings", sparse=sparse)
        return ts.parameters(train(model, Adam(0.1), 3, ids)).values()

    for sparse, dense in zip(trained(True), trained(False), strict=True):
        close(sparse, dense)


def test_a_bfloat16_table_adds_up_steps_that_it_would_round_away():
    table = torch.nn.Embedding.from_pretrained(torch.ones(4, 2), freeze=False, sparse=True)
    model, optimizer = ts.param_group(ts.wrap(table.bfloat16()), "*", sparse=True), SGD(1e-3)
    for _ in range(50):
        model.begin_update(numpy.array([2]))[1](numpy.full((1, 2), 0.5, "float32"))
        model.finish_update(optimizer)
    close(table_of(model)[:, 0], [1, 1, 0.975, 1], 3e-3)
