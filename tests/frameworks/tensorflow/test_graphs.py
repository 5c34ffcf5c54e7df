import warnings

import keras
import numpy
import pytest
import tensorflow as tf
from keras import layers
from thinc.api import Adam, ArgsKwargs

import thinc_shims as ts
from tests.reference import close, random, train

X, DY = random(5, 4), random(5, 3)


class Around(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function, self.dense = function, layers.Dense(3)

    def call(self, X):
        return self.dense(self.function(X))


def check_against_a_tape(module, X):
    model = ts.wrap(module)
    Y, backprop = model.begin_update(X)
    dY, tensor = random(*Y.shape), tf.constant(X)
    dX = backprop(dY)
    with tf.GradientTape() as tape:
        tape.watch(tensor)
        expected = module(tensor, training=True)
    slopes = tape.gradient(expected, [tensor, *module.trainable_variables], tf.constant(dY))
    close(Y, expected.numpy())
    for ours, theirs in zip([dX, *ts.gradients(model).values()], slopes, strict=True):
        close(ours, tf.convert_to_tensor(theirs).numpy())


@tf.custom_gradient
def reversed_gradient(X):
    return X * 1, lambda dY: -dY


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: layers.Bidirectional(layers.LSTM(3, return_sequences=True)), (2, 5, 4)),
        (
            lambda: keras.Sequential([layers.Conv2D(2, 2), layers.Flatten(), layers.Dense(2)]),
            (2, 4, 4, 1),
        ),
        (lambda: Around(reversed_gradient), (5, 4)),
        (lambda: Around(tf.function(lambda X: tf.sin(X) * X)), (5, 4)),
        (lambda: Around(lambda X: tf.cond(X[0, 0] > 0, lambda: X * 2, lambda: X**2)), (5, 4)),
        (lambda: Around(lambda X: X / X.shape[0]), (5, 4)),
    ],
)
def test_the_two_graphs_give_the_gradients_of_a_tape(make, shape):
    check_against_a_tape(make(), random(*shape))


def test_new_batch_sizes_and_lengths_are_not_traced():
    calls = []
    model = ts.wrap(Around(lambda X: calls.append(None) or X))
    train(model, Adam(), X=random(2, 3, 4)).predict(random(2, 3, 4))
    count = len(calls)
    for size in range(1, 9):
        train(model, Adam(), X=random(size, 9 - size, 4)).predict(random(size, size, 4))
    assert len(calls) == count


@pytest.mark.parametrize(
    "function",
    [
        lambda X: X * float(numpy.sign(X.numpy().sum())),
        lambda X: tf.ensure_shape(tf.py_function(tf.sin, [X], X.dtype), X.shape),
    ],
)
def test_a_model_that_cannot_be_traced_runs_eagerly_with_one_warning(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = ts.wrap(Around(function))
        for size in (5, 6):
            train(model, Adam(), 2, X=random(size, 4)).predict(X)
    assert sum("eagerly" in str(each.message) for each in caught) == 1
    with pytest.warns(UserWarning, match="eagerly"):
        check_against_a_tape(model.shims[0].module, X)


def test_an_id_that_an_inner_model_would_round_is_refused():
    inner = keras.Sequential([keras.Input((1,)), layers.Embedding(5, 2)])
    model = ts.wrap(Around(inner))
    assert model.predict(numpy.array([[4]])).shape == (1, 1, 3)
    with pytest.raises(ts.ShimError, match="range"):
        model.predict(numpy.array([[2**24 + 1]]))
    with pytest.raises(ts.ShimError, match=r"not in \[0, 5\)"):
        model.predict(numpy.array([[5]]))


def test_converters_written_for_thinc_work_unchanged():
    def convert_inputs(model, X, is_train):
        tensor = ts.xp2tensorflow(X[::-1], requires_grad=is_train)
        return ArgsKwargs((tensor,), {}), lambda dX: ts.tensorflow2xp(dX.args[0])[::-1]

    def convert_outputs(model, Y, is_train):
        return ts.tensorflow2xp(Y)[::-1], lambda dY: ts.xp2tensorflow(dY[::-1])

    dense = layers.Dense(3)
    model = ts.TensorFlowWrapper(dense, convert_inputs, convert_outputs)
    Y, backprop = model.begin_update(X)
    close(Y, X @ dense.kernel.numpy())
    close(backprop(DY), DY @ dense.kernel.numpy().T)
    assert isinstance(model.shims[0](ArgsKwargs((tf.constant(X),), {}), False), tf.Tensor)


@pytest.mark.parametrize("first", [1, 3, 6])
def test_a_slice_by_a_static_length_is_right_at_every_length(first):
    table = random(6, 4)
    module = Around(lambda X: X + tf.constant(table)[: X.shape[1]])
    model = ts.wrap(module)
    for length in (first, 1, 2):
        X = random(2, length, 4)
        for Y in (model.predict(X), model.begin_update(X)[0]):
            close(Y, module.dense(X + table[:length]).numpy())


@pytest.mark.parametrize("make", [layers.IntegerLookup, lambda: layers.Discretization(num_bins=3)])
def test_an_adapted_layer_copies_and_loads_into_a_model_that_has_run(make):
    def adapted(data):
        layer = make()
        layer.adapt(numpy.array(data))
        return ts.wrap(keras.Sequential([keras.Input((3,), dtype="int64"), layer]))

    ids = numpy.array([[1, 5, 9]])
    saved, other = adapted([1, 1, 1, 5, 5, 9]), adapted([20, 9, 9, 9, 30, 30])
    expected = saved.shims[0].module(ids).numpy()
    assert (other.predict(ids) != expected).any()
    close(other.from_bytes(saved.to_bytes()).predict(ids), expected)
    close(saved.copy().predict(ids), expected)


def test_a_variable_that_keras_does_not_track_is_warned_of():
    module = Around(lambda X: X * module.scale)
    module.scale = tf.Variable(2.0)
    with pytest.warns(UserWarning, match=r"Around\.scale is a tf\.Variable"):
        ts.wrap(module).begin_update(X)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_unused_output_gives_no_nan(jit_compile):
    class Both(Around):
        def call(self, X):
            logits = self.dense(X)
            return logits, tf.math.log(tf.nn.softmax(logits * 1e4))

    model = ts.wrap(module := Both(None), jit_compile=jit_compile)
    for _ in range(2):
        (_, logs), backprop = model.begin_update(X)
        close(backprop((DY, None)), DY @ module.dense.kernel.numpy().T)
    assert numpy.isinf(logs).any()
    close(ts.gradients(model)["dense.kernel"], 2 * X.T @ DY)


def test_a_variable_that_replaces_another_is_never_taken_for_an_earlier_one():
    class Scale(tf.Module):
        def __call__(self, X):
            return X * self.factor

    module = Scale()
    module.factor = tf.Variable(0.0)
    model = ts.wrap(module)
    for factor in range(12):
        module.factor = tf.Variable(float(factor))
        close(model.predict(X), X * factor)
