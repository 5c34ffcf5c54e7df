import json
import sys

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from thinc_shims.errors import LoadError
from thinc_shims.frameworks.keras.from_config import from_config
from thinc_shims.frameworks.keras.to_config import to_config
from thinc_shims.registry.recipes import register

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")


class Unregistered(keras.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor


@keras.saving.register_keras_serializable("test_config")
class KnownToKeras(Unregistered):
    pass


@register("test_config.recipe.v1")
class WithRecipe(Unregistered):
    pass


@keras.saving.register_keras_serializable("test_config")
class Subclassed(keras.Model):
    def __init__(self, width=1):
        super().__init__()
        self.dense = L.Dense(width)

    def call(self, x):
        return self.dense(x)


@keras.saving.register_keras_serializable("test_config")
def double(x):
    return 2 * x


def functional(function):
    x = keras.Input((3, 4))
    return keras.Model(x, function(x))


def shared_between_models(x):
    dense = L.Dense(4)
    inner = functional(lambda y: dense(dense(y)))
    return keras.Sequential([dense, L.Dense(4)])(inner(dense(inner(x))))


def with_ops(x):
    y = L.Add()([x + 1, x * np.arange(4, dtype="float32")])
    y = ops.softmax(ops.where(y > -9, y, -np.inf))
    return {"b": ops.mean(y[:, 1:, None, ...], axis=(1, 2)), "a": (x, ops.split(y, 2, -1)[1])}


def with_states(x):
    _, h, c = L.LSTM(2, return_state=True)(L.Masking()(x))
    return L.LSTM(2)(L.MultiHeadAttention(1, 2)(x, x), initial_state=[h, c])


MODELS = {
    "lazy": lambda: keras.Sequential([L.Dense(2), L.BatchNormalization(), L.SpatialDropout1D(0.1)]),
    "layer": lambda: L.Dense(4, double, kernel_initializer="identity", kernel_regularizer="l2"),
    "bidirectional": lambda: L.Bidirectional(L.GRU(2)),
    "wrapped": lambda: L.TimeDistributed(keras.Sequential([L.Dense(2), WithRecipe(3.0)])),
    "registered": lambda: functional(lambda x: KnownToKeras(2.0)(WithRecipe(3.0)(x))),
    "shared": lambda: functional(shared_between_models),
    "ops": lambda: functional(with_ops),
    "states": lambda: functional(with_states),
    "frozen": lambda: keras.Sequential([L.Dense(2, trainable=False), L.Dense(2, dtype="float16")]),
}


def built(name, batch=X):
    model = MODELS[name]()
    model(batch)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_rebuilt_model_computes_the_same(name):
    model = built(name)
    config = to_config(model)
    copy = from_config(json.loads(json.dumps(config, allow_nan=False, sort_keys=True)))
    assert to_config(copy) == config
    assert [w.trainable for w in copy.weights] == [w.trainable for w in model.weights]
    copy.set_weights(model.get_weights())
    keras.tree.map_structure(
        lambda a, b: np.testing.assert_array_equal(*map(ops.convert_to_numpy, (a, b))),
        copy(X),
        model(X),
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_same_code_gives_the_same_json(name):
    assert json.dumps(to_config(built(name))) == json.dumps(to_config(built(name, X[:1])))


def test_chosen_names_and_dict_inputs_are_kept():
    inputs = {"ids": keras.Input((2,), dtype="int32", name="ids"), "x": keras.Input((4,), name="x")}
    y = L.Dense(1)(L.Dense(2, name="head")(inputs["x"]))
    model = keras.Model(inputs, [y, L.Embedding(3, 2, name="dense")(inputs["ids"])], name="mine")
    model.compile("adam", "mse")
    copy = from_config(to_config(model))
    assert copy.name == "mine" and not copy.compiled
    assert {x.name for x in copy.layers} == {"ids", "x", "head", "dense", "dense_1"}
    assert copy.input["ids"].dtype == "int32"


def test_a_stateful_model_keeps_its_batch_size():
    model = keras.Sequential([keras.Input((3, 4), batch_size=2), L.GRU(2, stateful=True)])
    assert from_config(to_config(model)).input_shape == (2, 3, 4)


class Dense(L.Dense):
    """Has a built-in's name, and isn't it."""


@pytest.mark.parametrize(
    "make",
    [
        lambda: Subclassed(5),
        lambda: Unregistered(),
        lambda: Dense(2),
        lambda: L.Lambda(lambda x: x),
        lambda: L.TimeDistributed(Unregistered()),
        lambda: L.Dense(2, activation=lambda x: x),
        lambda: L.Dense(2, activation=functional),
        lambda: L.Dense(2, kernel_regularizer=ops.sum),
        lambda: KnownToKeras(object()),
    ],
)
def test_what_a_config_could_not_rebuild_has_none(make):
    assert to_config(make()) is None
    assert to_config(keras.Sequential([make()])) is None


def function(module, name):
    return {"module": module, "class_name": "function", "config": name, "registered_name": name}


@pytest.mark.parametrize(
    "kind, module, options, message",
    [
        ("Lambda", "keras.layers", {}, "run code"),
        ("TFSMLayer", "keras.layers", {"filepath": "absent"}, "read files"),
        ("TorchModuleWrapper", "keras.layers", {}, "run code"),
        ("StringLookup", "keras.layers", {"vocabulary": "words.txt"}, "another file"),
        ("Dense", "this", {"units": 1}, "register_keras_serializable"),
        ("Activation", "keras.layers", {"activation": function("this", "s")}, "'s'"),
        ("Activation", "keras.layers", {"activation": function("keras", "version")}, "'version'"),
        ("Activation", "keras.layers", {"activation": function("builtins", "get")}, "'get'"),
        ("Activation", "keras", {"activation": {"class_name": "__lambda__", "config": {}}}, "code"),
        ("Dense", "keras.layers", {"units": -1}, "units"),
    ],
)
def test_a_refusal_names_the_layer(kind, module, options, message):
    layer = {"class_name": kind, "module": module, "config": {"name": "odd", **options}}
    with pytest.raises(LoadError, match=f"(?s)layer 'odd'.*{message}"):
        from_config({"class_name": "Sequential", "config": {"layers": [layer]}})
    assert "this" not in sys.modules


def test_an_unknown_recipe_is_named():
    text = json.dumps(to_config(built("registered"))).replace("recipe.v1", "recipe.v2")
    with pytest.raises(LoadError, match=r"test_config\.recipe\.v2"):
        from_config(json.loads(text))


@pytest.mark.parametrize("config", [{}, [], {"class_name": "Zeros", "config": {}}])
def test_a_malformed_config_is_a_load_error(config):
    with pytest.raises(LoadError):
        from_config(config)
