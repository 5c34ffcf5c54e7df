"""What Keras models do beyond the conformance suite, on any of Keras's backends."""

import pickle
import warnings

import keras
import numpy
import pytest
from keras import layers, ops
from thinc.api import SGD, Adam

import thinc_shims as ts
from tests.reference import close, random, same, train

X, DY = random(5, 4), random(5, 3)


def two_inputs():
    first, second = keras.Input((4,), name="z"), keras.Input((4,), name="mask")
    shared = layers.Dense(3)
    return first, second, shared(first) + 2 * shared(second)


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_functional_model_takes_a_list_or_a_dict(as_dict):
    first, second, output = two_inputs()
    model = keras.Model({"z": first, "mask": second} if as_dict else [first, second], output)
    kernel, wrapper = model.get_weights()[0], ts.wrap(model)
    Y, backprop = wrapper.begin_update({"z": X, "mask": X[::-1]})
    close(Y, (X + 2 * X[::-1]) @ kernel)
    close(backprop(DY)["mask"], 2 * DY @ kernel.T)
    if not as_dict:
        close(wrapper.begin_update([X, X])[1](DY)[0], DY @ kernel.T)


def test_several_inputs_never_become_the_training_flag():
    class Sum(keras.Model):
        def call(self, inputs, training=None):
            return inputs[0] + 2 * inputs[1]

    close(ts.wrap(Sum()).predict((X, X)), 3 * X)


class Penalised(layers.Layer):
    def call(self, X):
        self.add_loss(0.1 * ops.sum(X**2))
        return X


def regularised():
    dense = layers.Dense(
        3,
        kernel_initializer=keras.initializers.RandomNormal(stddev=1, seed=1),
        kernel_regularizer=keras.regularizers.L2(0.3),
        activity_regularizer=keras.regularizers.L1(0.2),
        kernel_constraint=keras.constraints.MaxNorm(1.0),
        bias_constraint=keras.constraints.NonNeg(),
    )
    return keras.Sequential([keras.Input((4,)), dense, Penalised()])


def test_regularizers_added_losses_and_constraints_act_as_in_fit():
    reference, model, optimizer = regularised(), ts.wrap(regularised()), SGD(0.1, grad_clip=0.0)
    reference.compile(keras.optimizers.SGD(0.1), "mse")
    reference.fit(X, DY, epochs=3, shuffle=False, verbose=0)
    for _ in range(3):
        Y, backprop = model.begin_update(X)
        backprop(2 * (Y - DY) / Y.size)
        model.finish_update(optimizer)
    for ours, theirs in zip(ts.parameters(model).values(), reference.get_weights(), strict=True):
        close(ours, theirs)
    with model.use_params(optimizer.averages):
        assert numpy.linalg.norm(ts.parameters(model)["layers.0.kernel"], axis=0).max() < 1.0001


@pytest.mark.parametrize(("dtype", "large"), [("float32", 2**24 + 1), ("int32", 2**31)])
def test_an_id_that_the_input_cannot_hold_is_refused(dtype, large):
    ids = keras.Input((2,), dtype=dtype, name="ids")
    model = ts.wrap(keras.Model(ids, layers.Embedding(5, 3)(ids)))
    assert model.predict(numpy.array([[1, 4]])).shape == (1, 2, 3)
    with pytest.raises(ts.ShimError, match=rf"{large}.*range"):
        model.predict(numpy.array([[1, large]]))


def test_a_shape_that_the_model_declares_is_enforced():
    inputs = keras.Input((6, 4))
    model = ts.wrap(keras.Model(inputs, layers.Dense(3)(inputs))).initialize()
    assert (model.get_dim("nI"), model.get_dim("nO")) == (4, 3)
    with pytest.raises(ts.ShimError, match="expected shape"):
        model.predict(random(2, 7, 4))


def test_a_first_input_that_fails_leaves_the_model_unbuilt():
    model = ts.wrap(keras.Sequential([layers.Dense(3), layers.GlobalMaxPooling1D()]))
    with pytest.raises(ts.ShimError):
        model.predict(random(2, 9))
    assert model.predict(random(2, 5, 4)).shape == (2, 3)


def test_freezing_a_layer_after_it_has_run_takes_effect():
    model = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dense(3)])
    wrapper = train(ts.wrap(model), Adam(0.1))
    model.layers[1].trainable = False
    before = model.layers[1].get_weights()
    train(wrapper, Adam(0.1))
    assert all((a == b).all() for a, b in zip(before, model.layers[1].get_weights(), strict=True))
    assert not ts.wrap(None).from_bytes(wrapper.to_bytes()).shims[0].module.layers[1].trainable


def test_adapted_layers_load_into_a_model_that_has_run():
    def make(data):
        norm = layers.Normalization()
        norm.adapt(data)
        return ts.wrap(keras.Sequential([keras.Input((4,)), norm]))

    model = make(random(9, 4))
    model.predict(X)
    close(model.from_bytes(make(X).to_bytes()).predict(X), (X - X.mean(0)) / X.std(0))


MODELS = {
    "sequential": lambda: keras.Sequential([layers.Dense(5), layers.BatchNormalization()]),
    "functional": lambda: keras.Model(i := keras.Input((4,)), ops.tanh(layers.Dense(4)(i)) + i),
    "layer": lambda: layers.Dense(3, "tanh"),
}


@pytest.mark.parametrize("name", MODELS)
def test_stock_models_rebuild_without_registration(name):
    model = train(ts.wrap(MODELS[name]()), Adam(0.1))
    data = model.to_bytes()
    for target in (ts.wrap(None), ts.TensorFlowWrapper(None), ts.wrap(MODELS[name]())):
        close(target.from_bytes(data).predict(X), model.predict(X), 1e-6)
        assert target.to_bytes() == data


def test_a_lambda_or_custom_layer_copies_and_loads_only_into_an_instance():
    def make():
        stack = [layers.Dense(3), layers.Lambda(lambda X: X * 2), Penalised()]
        return ts.wrap(keras.Sequential([keras.Input((4,)), *stack]))

    model = make()
    for other in (
        model.copy(),
        pickle.loads(pickle.dumps(model)),
        make().from_bytes(model.to_bytes()),
    ):
        close(other.predict(X), model.predict(X))
    with pytest.raises(ts.LoadError, match="register"):
        ts.wrap(None).from_bytes(model.to_bytes())


@pytest.mark.costly
def test_a_copy_of_a_deep_compiled_model_is_a_whole_keras_model(tmp_path):
    hidden = inputs = keras.Input((4,))
    for _ in range(150):
        hidden = layers.Activation("tanh")(hidden)
    model = keras.Model(inputs, layers.Dense(3)(hidden))
    model.compile("adam", "mse")
    model.fit(X, DY, verbose=0)
    wrapper = ts.wrap(model)
    before, copied = ts.parameters(wrapper), wrapper.copy()
    copied.shims[0].module.fit(X, DY, verbose=0)
    copied.shims[0].module.save(tmp_path / "copy.keras")
    assert same(ts.parameters(wrapper), before) and not same(ts.parameters(copied), before)
    assert same(
        ts.parameters(ts.wrap(ts.load_keras(tmp_path / "copy.keras"))), ts.parameters(copied)
    )


def test_stacked_recurrent_layers_all_get_the_mask():
    stack = [layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True)), layers.SimpleRNN(3)]
    model = ts.wrap_sequences(keras.Sequential(stack))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        Y, backprop = model.begin_update([X[:2], X[:0], X])
    close(Y[0], ops.convert_to_numpy(stack[1](stack[0](X[None, :2])))[0])
    assert not Y[1].any() and [len(dX) for dX in backprop(Y)] == [2, 0, 5]


@ts.keras_subclass("tests.sized.v1", X=X, Y=DY, input_shape=(5, 4))
class Sized(keras.Model):
    def __init__(self, width=2, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(width)

    def call(self, X):
        return self.dense(X)


def test_keras_subclass_builds_compiles_and_rebuilds_with_its_arguments():
    module = ts.maybe_handshake_model(Sized(7))
    assert module.built and module.loss == "mse" and module.eg_args.args == (7,)
    assert ts.keras_model_fns.get("tests.sized.v1") is Sized
    model = ts.TensorFlowWrapper(module)
    close(ts.TensorFlowWrapper(None).from_bytes(model.to_bytes()).predict(X), model.predict(X))
    with pytest.raises(ts.ShimError, match="'width'"):
        Sized(object())


def test_copies_of_an_unbuilt_layer_build_their_own_weights_unless_it_was_seeded():
    for seed in (None, 1):
        model = ts.wrap(layers.Dense(3, kernel_initializer=keras.initializers.HeNormal(seed)))
        assert (model.copy().predict(X) == model.predict(X)).all() == bool(seed)


def test_a_layer_that_runs_only_in_training_loads_into_a_fresh_instance():
    class Auxiliary(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.extra = layers.BatchNormalization(), layers.Dense(4)

        def call(self, X, training=False):
            return self.extra(self.norm(X)) if training else self.norm(X)

    model = ts.wrap(Auxiliary()).initialize(X)
    assert not ops.convert_to_numpy(model.shims[0].module.norm.moving_mean).any()
    loaded = ts.wrap(Auxiliary()).from_bytes(train(model, Adam()).to_bytes())
    assert same(ts.parameters(loaded), ts.parameters(model))


def test_a_model_with_named_inputs_initializes_without_data():
    first, second, output = two_inputs()
    assert (
        ts.wrap(keras.Model({"z": first, "mask": second}, output)).initialize().get_dim("nO") == 3
    )


def test_a_preprocessing_layer_copies_and_pickles():
    model = ts.wrap(keras.Sequential([keras.Input((4,)), layers.Rescaling(2.0)]))
    close(pickle.loads(pickle.dumps(model.copy())).predict(X), 2 * X)
