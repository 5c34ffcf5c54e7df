import keras
import numpy
import pytest
from keras import layers
from thinc.api import Adam, PyTorchGradScaler

from tests.kits import keras_kit, tf_module_kit, torch_kit
from tests.reference import close, layer_weights, native, random, train
from thinc_shims import ShimError, gradients, wrap

X = random(8, 4)


def test_it_learns_as_thincs_layers_do_and_a_late_backprop_keeps_its_weights():
    pairs = layer_weights(4, 8, 3)
    model, twin = wrap(keras_kit.dense(pairs), jit_compile=True), native(pairs)
    late, expected = model.begin_update(X)[1], twin.begin_update(X)[1](random(8, 3))
    twin = train(native(pairs), Adam(0.05), 5)
    close(train(model, Adam(0.05), 5).predict(X), twin.predict(X))
    close(late(random(8, 3)), expected)


def test_the_model_really_runs_under_xla():
    import tensorflow as tf

    def uncompilable(X):
        return tf.strings.to_number(tf.strings.as_string(X))

    layer = layers.Lambda(uncompilable)
    close(wrap(layer).predict(X), X)
    with pytest.raises(ShimError, match="XLA"):
        wrap(layer, jit_compile=True).copy().predict(X)


def test_statistics_move_once_and_dropout_is_the_same_in_both_passes():
    net = keras.Sequential([layers.Dropout(0.5), layers.BatchNormalization(momentum=0.0)])
    wrap(net, jit_compile=True).initialize(X)
    Y, backprop = wrap(net.layers[0], jit_compile=True).begin_update(X)
    close(backprop(X), Y)
    wrap(net.layers[1], jit_compile=True).begin_update(X)
    close(net.layers[1].moving_mean.numpy(), X.mean(0))


@pytest.mark.parametrize("is_train", [False, True])
def test_an_id_out_of_range_is_refused(is_train):
    table = random(5, 3)
    model = wrap(keras_kit.embedding(table), jit_compile=True)
    close(model(numpy.array([[4, 0]]), is_train)[0], table[None, [4, 0]])
    with pytest.raises(ShimError, match="range 0 to 4"):
        model(numpy.array([[5, 0]]), is_train)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_module_that_gathers_from_a_variable_compiles_and_checks_its_ids():
    table = random(5, 3)
    module = tf_module_kit.custom(lambda ops, own, ids: ops.take(own.table, ids), table=table)
    model = wrap(module, jit_compile=True)
    Y, backprop = model.begin_update(numpy.array([4, 0]))
    backprop(Y)
    close(gradients(model)["table"], table * [[1], [0], [0], [0], [1]])
    with pytest.raises(ShimError, match="range 0 to 4"):
        model.predict(numpy.array([5, 0]))


def test_a_loop_trains_without_xla_and_says_so():
    rnn, X = layers.SimpleRNN(2), random(2, 3, 4)
    expected = wrap(rnn).begin_update(X)[1](random(2, 2))
    with pytest.warns(UserWarning, match="XLA"):
        close(wrap(rnn, jit_compile=True).begin_update(X)[1](random(2, 2)), expected)


def test_an_option_of_another_framework_is_refused():
    with pytest.raises(ShimError, match="no jit_compile"):
        wrap(torch_kit.Net(), jit_compile=True)
    with pytest.raises(ShimError, match="dtype policy"):
        wrap(keras_kit.Net(), mixed_precision=True)


def test_a_mixed_policy_trains_under_a_loss_scale_with_its_regularizer():
    def gradient(policy, **options):
        penalty = keras.regularizers.L2(1e-8)
        dense = layers.Dense(3, kernel_initializer="ones", kernel_regularizer=penalty, dtype=policy)
        model = wrap(dense, **options)
        model.begin_update(X)[1](random(8, 3) * 1e-8)
        return gradients(model)["kernel"] * 1e8

    expected = X.T @ random(8, 3) + 2
    close(gradient("mixed_float16", grad_scaler=PyTorchGradScaler(True)), expected, 0.02)
    close(gradient("mixed_bfloat16"), expected, 0.05)
