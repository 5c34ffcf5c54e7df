"""Plain TensorFlow modules and saved programs, against their frameworks' own gradients."""

import copy
import gc
import pickle

import keras
import numpy
import pytest
import tensorflow as tf
import torch
from thinc.api import SGD, Adam, chain, set_dropout_rate

from tests.kits import torch_kit
from tests.kits.exported_kit import exported
from tests.kits.saved_model_kit import reloaded
from tests.reference import close, random, same, train
from thinc_shims import ShimError, gradients, parameters, wrap

X, W, DY = random(5, 4), random(4, 4), random(5, 4, seed=1)
ROWS = tf.TensorSpec((None, 4))


def pickled(obj):
    return pickle.loads(pickle.dumps(obj))


def check_step(model, function, variables, penalty=lambda: 0.0):
    """One step of the wrapper is a step along the gradients of TensorFlow's own tape."""
    given = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(given)
        loss = tf.reduce_sum(function(given) * DY) + penalty()
    dX, *slopes = tape.gradient(loss, [given, *variables])
    expected = [each.numpy() - 0.1 * slope for each, slope in zip(variables, slopes, strict=True)]
    close(model.begin_update(X)[1](DY), dX)
    model.finish_update(SGD(0.1, grad_clip=0.0))
    for variable, value in zip(variables, expected, strict=True):
        close(variable.numpy(), value)


def module(function=None, *signature, **attributes):
    made = tf.Module()
    made.W = tf.Variable(W)
    for name, value in attributes.items():
        setattr(made, name, value)
    if function is not None:
        compiled = tf.function(lambda X: function(made, X), signature or [ROWS], autograph=False)
        made.__call__ = compiled
    return made


# tf.Module


class WithKeras(tf.Module):
    def __init__(self):
        super().__init__()
        self.blocks = [keras.layers.Dense(4, kernel_regularizer="l2"), keras.layers.Dropout(0.0)]
        self.scale = tf.Variable(2.0)
        self.scaled = tf.function(lambda X: X * self.scale, autograph=False)

    def __call__(self, X, is_training):
        return self.scaled(self.blocks[1](self.blocks[0](X), training=is_training))


def test_keras_layers_inside_a_module_train_and_load():
    net = WithKeras()
    model = wrap(net, dropout=0.0).initialize(X)
    assert list(parameters(model)) == ["blocks.0.kernel", "blocks.0.bias", "scale"]
    dense = net.blocks[0]
    variables = [dense.kernel.value, dense.bias.value, net.scale]
    check_step(model, lambda X: net(X, False), variables, lambda: dense.losses[0])
    close(wrap(WithKeras(), dropout=0.0).from_bytes(model.to_bytes()).predict(X), model.predict(X))
    assert (set_dropout_rate(model, 0.5).begin_update(X)[0] == 0).any()


@pytest.mark.parametrize("copier", [copy.deepcopy, pickled])
def test_a_copied_tf_function_uses_the_variables_of_the_copy(copier):
    model = wrap(WithKeras()).initialize(X)
    before, copied = model.predict(X), copier(model)
    net = copied.shims[0].module
    net.scale.assign(4.0)
    close(copied.predict(X), 2 * before)
    close(model.predict(X), before)
    assert tf.train.TrackableView.children(net)["scale"] is net.scale


class Counting(tf.Module):
    def __init__(self):
        super().__init__()
        self.W = tf.Variable(W, constraint=tf.nn.relu)
        self.fixed, self.calls = (tf.Variable(x, trainable=False) for x in (2.0, 0.0))
        self.noise = tf.random.Generator.from_seed(1)

    def __call__(self, X):
        self.calls.assign_add(1)
        return X @ self.W * self.fixed + self.noise.normal(())


def test_a_module_keeps_its_buffers_constraints_and_streams():
    net = Counting()
    model = train(wrap(net), Adam(0.1, L2=0.1), 2)
    assert list(parameters(model)) == ["W"] and net.W.numpy().min() == 0
    assert (net.fixed.numpy(), net.calls.numpy()) == (2, 2)
    assert (model.copy().begin_update(X)[0] != model.begin_update(X)[0]).all()
    with pytest.raises(ShimError, match="Remove `dropout`"):
        wrap(net, dropout=0.1).begin_update(X)


# SavedModel


def keras_export(folder):
    layers = [keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(4)]
    keras.Sequential([keras.Input((4,)), *layers]).export(str(folder), verbose=False)
    return tf.saved_model.load(str(folder))


def test_a_keras_export_fine_tunes_and_loads_into_another(tmp_path):
    loaded, other = keras_export(tmp_path / "a"), keras_export(tmp_path / "b")
    model = wrap(loaded)
    check_step(model, loaded.serve, loaded.trainable_variables)
    close(wrap(other).from_bytes(model.to_bytes()).predict(X), loaded.serve(X))
    close(wrap(loaded.signatures["serving_default"]).predict(X), loaded.serve(X))
    with pytest.raises(ShimError, match=r"float32 \(5, 1\).*float32 \(None, 4\)"):
        model.predict(X[:, :1])


def test_a_keras_export_takes_several_inputs_and_its_copy_can_be_copied(tmp_path):
    ids, rows = keras.Input(()), keras.Input((4,))
    net = keras.Model([ids, rows], keras.layers.Embedding(4, 4, weights=W)(ids) * rows)
    net.export(str(tmp_path), verbose=False)
    model, ids = pickled(wrap(tf.saved_model.load(str(tmp_path))).copy()), numpy.arange(5) % 4
    close(model.begin_update((ids, X))[1](DY)[1], W[ids] * DY)
    close(*gradients(model).values(), numpy.eye(4)[ids].T @ (X * DY))


def test_a_signature_takes_named_inputs_in_its_own_types():
    made = module()
    specs = [tf.TensorSpec((None,), tf.int32, "ids"), tf.TensorSpec((None, 4), name="X")]
    function = tf.function(lambda ids, X: tf.gather(made.W, ids) * X, specs, autograph=False)
    model, ids = wrap(reloaded(made, signatures=function)), numpy.array([0, 1, 1, 3, 3])
    close(model.begin_update({"ids": ids, "X": X})[1](DY)["X"], W[ids] * DY)
    close(gradients(model)["W"], numpy.eye(4)[ids].T @ (X * DY))
    with pytest.raises(ShimError, match="dict with the keys"):
        model.predict((ids, X))
    with pytest.raises(ShimError, match="range"):
        model.predict({"ids": ids + 2**40, "X": X})


def test_two_endpoints_share_their_weights_in_a_copy_too():
    made = module()
    made.encode = tf.function(lambda X: tf.tanh(X @ made.W), [ROWS], autograph=False)
    made.decode = tf.function(lambda X: X @ tf.transpose(made.W), [ROWS], autograph=False)
    loaded = reloaded(made)
    with pytest.raises(ShimError, match=r"loaded\.decode"):
        wrap(loaded)
    model = chain(wrap(loaded.encode), wrap(loaded.decode.concrete_functions[0]))
    copied = pickled(model)
    check_step(model, lambda X: loaded.decode(loaded.encode(X)), [loaded.W])
    loaded = None
    gc.collect()
    close(*parameters(copied).values(), W)
    copied.begin_update(X)[1](DY)
    copied.finish_update(SGD(0.1, grad_clip=0.0))
    close(copied.predict(X), model.predict(X))


def test_each_shape_runs_the_trace_that_was_saved_for_it():
    made = module()
    made.__call__ = tf.function(lambda X: X @ made.W / X.shape[0], autograph=False)
    for rows in (2, 5):
        made.__call__(X[:rows])
    model = wrap(reloaded(made))
    for rows in (2, 5):
        close(model.predict(X[:rows]), X[:rows] @ W / rows)
    with pytest.raises(ShimError, match="saved for"):
        model.predict(X[:3])


@pytest.mark.parametrize(
    "block", [tf.stop_gradient, lambda Y: tf.raw_ops.PreventGradient(input=Y)], ids=["cut", "none"]
)
def test_a_saved_graph_without_a_gradient_predicts_and_refuses_to_train(block):
    model = wrap(reloaded(module(lambda made, X: block(X @ made.W))))
    close(model.predict(X), X @ W)
    with pytest.raises(ShimError, match="has no gradient"):
        model.begin_update(X)[1](DY)


def test_a_graph_saved_in_training_mode_gives_a_warning():
    with pytest.warns(UserWarning, match="RandomUniform.*training=False"):
        wrap(reloaded(module(lambda made, X: tf.nn.dropout(X @ made.W, 0.5))))


# torch.export


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.register_buffer("scale", torch.full((4,), 2.0), persistent=False)
        self.shift = torch.ones(4)

    def forward(self, X):
        with torch.no_grad():
            offset = self.shift * X.shape[0]
        return self.last(torch.tanh(self.first(X))) * self.scale + offset


@pytest.mark.parametrize("as_module", [False, True])
def test_a_loaded_program_fine_tunes_with_its_weights_tied(as_module):
    net = Tied()
    program = exported(net)
    model, twin = wrap(program.module() if as_module else program), wrap(net)
    assert len(parameters(model)) == 3
    copies = [copy.deepcopy(model), pickled(model)]
    for each in (model, twin, *copies):
        train(each, Adam(0.1), 2)
        close(each.predict(X[:1]), model.predict(X[:1]))
    close(program.module()(torch.tensor(X)).detach(), twin.predict(X))
    assert all(each.shims[0].to_bytes() == model.shims[0].to_bytes() for each in copies)
    assert same(parameters(wrap(exported(Tied())).from_bytes(model.to_bytes())), parameters(model))
    for each in (model, *copies):
        for wrong in (X[:, :3], X[None, :4]):
            with pytest.raises(ShimError, match=r"'x' has shape.*exported for \(None, 4\)"):
                each.predict(wrong)


@pytest.mark.filterwarnings("error:The program runs")
@pytest.mark.parametrize("functional", [False, True])
def test_a_program_exported_in_training_mode_predicts_as_in_eval_mode(functional):
    net = torch_kit.Unregistered(rate=0.5)
    program = exported(net)
    model = train(wrap(program.run_decompositions({}) if functional else program), Adam(0.1), 2)
    before = model.to_bytes()
    close(model.predict(X), wrap(net).from_bytes(before).predict(X))
    assert model.to_bytes() == before


def test_randomness_that_cannot_be_switched_off_gives_a_warning():
    class Noisy(torch.nn.Linear):
        def forward(self, X):
            return super().forward(X + torch.randn_like(X) if self.training else X)

    with pytest.warns(UserWarning, match=r"randn_like.*eval\(\)"):
        wrap(exported(Noisy(4, 4)))


# Keras on torch
