"""The same facts in every framework. The reference is what a real training pass does."""

import random

import numpy
import pytest
from thinc.api import Dropout, Linear, chain

from tests import kits
from tests.signatures.helpers import floats, gradient_paths, shapes
from thinc_shims import fix_random_seed, gradients, parameters, signature, wrap, wrap_sequences

FRAMEWORKS = ("torch", "keras", "jax", "paddle")


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return kits.load(request.param)


def buffers(model):
    weights = model.shims[0].weights
    return {weights.slots[x]: weights.read(x).copy() for x in weights.of_kind("buffer")}


def test_training_mutates_statistics_and_describing_changes_nothing(framework):
    X = floats(4, 4)
    model = chain(wrap(framework.Net(rate=0.5)), Dropout(0.5), Linear(2, 3))
    model.layers[2].initialize()
    model.layers[2].set_param("W", floats(2, 3))
    model.begin_update(X)[1](floats(4, 2))
    twin = model.copy()

    def go_on(model, describe):
        fix_random_seed(1)
        _, pending = model.begin_update(X)
        found = describe(model)
        pending(floats(4, 2))
        Y, _ = model.begin_update(X)
        return found, (Y, random.random(), gradients(model), parameters(model), model.to_bytes())

    def note_changes(model):
        return buffers(model.layers[0])

    found, after = go_on(model, lambda model: signature(model, X, dims=False, training=True))
    before, expected = go_on(twin, note_changes)
    numpy.testing.assert_equal(after, expected)

    changed = [f"0/{x}" for x, now in buffers(twin.layers[0]).items() if (now != before[x]).any()]
    assert list(found.buffers_to_mutate.values()) == changed == list(found.buffers)
    assert len(changed) >= 2
    assert found.parameters == tuple(parameters(model))
    assert shapes(map(found.__getitem__, found.inputs_to_parameters)) == [
        array.shape for array in parameters(model).values()
    ]
    assert gradient_paths(found) == (list(found.parameters), ["input"])
    assert found.backward_signature.loss_output is None
    assert "<numpy>" in found.rng_states
    assert len(found.rng_states) > 1
    assert not found.constants and not found.parameters_to_mutate


def test_inference_mutates_nothing_and_a_batch_of_one_is_dynamic(framework):
    module = framework.lazy() or framework.Net()
    model = wrap(module)
    was_lazy = model.shims[0].backend.is_lazy()
    found = signature(model, floats(1, 4))
    assert [spec.kind.value for spec in found.output_specs] == ["user_output"]
    assert shapes(found.user_input_specs + found.user_output_specs) == [("batch", 4), ("batch", 3)]
    assert (len(found.parameters), found.rng_states) == (6, ())
    assert model.shims[0].backend.is_lazy() == was_lazy


def test_only_what_the_loss_depends_on_gets_a_gradient(framework):
    def function(F, w, x, y, z):
        return F.total((x @ w.zero) @ w.frozen), y @ w.aside + z

    square = floats(2, 2)
    module = framework.custom(function, zero=square * 0, frozen=square, aside=square, idle=square)
    framework.freeze(module, "frozen")
    X = (floats(3, 2),) * 3
    found = signature(module, X, dims=False, loss=0)
    assert gradient_paths(found) == (["zero"], [found.user_inputs[0]])
    assert found[found.backward_signature.loss_output].shape == ()
    assert [x.path for x in found.input_specs if x.trainable is False] == ["frozen"]
    assert found.dimensions == ()


def test_weights_that_two_layers_share_are_listed_once(framework):
    first = framework.custom(lambda F, w, x: x @ w.W, W=floats(2, 2))
    second = framework.custom(lambda F, w, x: x @ w.V, V=framework.variable(first, "W"))
    found = signature(chain(wrap(first), wrap(second)), floats(3, 2), dims=False)
    assert (found.parameters, found.tied) == (("0/W",), (("0/W", "1/V"),))


@pytest.mark.parametrize(
    "name",
    ["torch", "paddle", *(pytest.param(x, marks=pytest.mark.slow) for x in ("keras", "jax"))],
)
def test_sequences_are_a_padded_array_and_a_mask(name):
    found = signature(wrap_sequences(kits.load(name).Recurrent()), [floats(1, 4)])
    assert [(x.name, x.dtype, x.shape) for x in found.user_input_specs] == [
        ("input", "float32", ("batch", "sequence", 4)),
        ("mask", "bool", ("batch", "sequence")),
    ]
    assert shapes(found.user_output_specs) == [("batch", "sequence", 3)]


def test_a_loss_that_keras_adds_is_an_output_and_reaches_its_weight():
    import keras

    class Penalised(keras.Layer):
        def __init__(self):
            super().__init__()
            self.aside = self.add_weight(shape=(2,), regularizer="l2")
            self.table = numpy.ones(4, "float32")

        def call(self, x):
            return x * self.table

    module = keras.Sequential([keras.Input((4,)), Penalised()])
    found = signature(module, floats(2, 4), training=True)
    loss = found[found.backward_signature.loss_output]
    assert (loss.path, loss.shape, found.user_outputs) == ("losses", (), ("output",))
    assert gradient_paths(found) == (["layers.0.aside"], ["input"])
    assert found.constants == ("layers.0.table",)
    assert type(found).from_json(found.to_json()) == found


def test_writes_that_change_no_value_are_seen_in_paddle():
    import paddle

    class Writing(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("same", paddle.ones([2]), persistable=False)
            self.register_buffer("idle", paddle.ones([2]))

        def forward(self, x, y):
            self.same.scale_(1.0)
            return x + y.scale_(1.0) + self.idle

    found = signature(Writing(), (floats(3, 2),) * 2)
    assert list(found.user_inputs_to_mutate.values()) == ["y"]
    assert tuple(found.buffers_to_mutate.values()) == found.non_persistent_buffers == ("same",)


def test_a_buffer_that_the_example_leaves_at_rest_is_still_mutated():
    import jax.numpy as jnp
    import tensorflow as tf
    from flax import nnx

    class OnJax(nnx.Module):
        def __init__(self):
            self.most, self.idle = nnx.Variable(jnp.array(1e6)), nnx.Variable(jnp.array(1.0))
            self.scale = jnp.ones(2)

        def __call__(self, x):
            self.most[...] = jnp.maximum(self.most[...], abs(x).max())
            return x * self.idle[...] * self.scale

    class OnTensorFlow(tf.Module):
        def __init__(self):
            self.most, self.idle = (tf.Variable(x, trainable=False) for x in (1e6, 1.0))
            self.scale = tf.ones(2)

        def __call__(self, x):
            self.most.assign(tf.maximum(self.most, tf.reduce_max(abs(x))))
            return x * self.idle * self.scale

    for module in (OnJax(), OnTensorFlow()):
        found = signature(module, floats(3, 2), dims=False)
        assert (list(found.buffers_to_mutate.values()), found.constants) == (["most"], ("scale",))
        assert float(module.most[...]) == 1e6


def test_the_global_streams_of_keras_and_tensorflow_go_on_as_before():
    import keras
    import tensorflow as tf

    class Noisy(keras.Layer):
        def call(self, x):
            return x + keras.random.normal((2,)) + tf.random.normal((2,))

    def draws():
        return [x.numpy() for x in (keras.random.normal((2,)), tf.random.normal((2,)))]

    module = Noisy()
    fix_random_seed(3)
    expected = draws()
    fix_random_seed(3)
    tf.config.run_functions_eagerly(True)
    try:
        assert signature(module, floats(3, 2)).rng_states == ("<keras>",)
    finally:
        tf.config.run_functions_eagerly(False)
    numpy.testing.assert_equal(draws(), expected)
