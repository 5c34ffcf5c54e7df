"""Keras without each of the private names that we use, on any of Keras's backends."""

import contextlib
import pickle
import re
import warnings
from pathlib import Path

import keras
import numpy
import pytest
from keras import layers, ops
from thinc.api import SGD, Linear, set_dropout_rate

import thinc_shims as ts
from tests.kits import keras_kit
from tests.private_api import declared, removed
from tests.reference import close, in_new_process, layer_weights, native, random, same, train
from thinc_shims.frameworks.keras import _compat, pickling
from thinc_shims.frameworks.keras.contents import Contents
from thinc_shims.frameworks.keras.from_config import from_config
from thinc_shims.frameworks.keras.rng import RNG
from thinc_shims.frameworks.keras.to_config import to_config

DECLARED = declared(_compat)
FIXTURES = Path(__file__).parent / "fixtures"
BACKEND = keras.backend.backend()
X = random(5, 4)


def use_an_ordinary_model():
    pairs = layer_weights(4, 3)
    model, reference = ts.wrap(keras_kit.dense(pairs)), native(pairs)
    for each in (model, reference):
        train(each, SGD(0.1, grad_clip=0.0, use_averages=False), steps=2)
    loaded = ts.wrap(keras_kit.dense(layer_weights(4, 3, seed=1))).from_bytes(model.to_bytes())
    close(ts.parameters(loaded)["layers.0.kernel"], reference.get_param("W").T)
    close(ts.parameters(loaded)["layers.0.bias"], reference.get_param("b"))


def functional(function, shape=(4,)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, function(inputs))


def graph():
    return functional(lambda x: layers.Dense(4)(x) + x)


# Features. Each checks its own result.


def freeze_a_layer():
    module = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.Dropout(0.1)])
    backend = ts.wrap(module).shims[0].backend
    assert [kind for _, _, kind in backend.variables()] == ["trainable", "trainable", "rng"]
    module.layers[0].trainable = False
    assert [kind for _, _, kind in backend.variables()] == ["frozen", "frozen", "rng"]
    module.add(layers.Dense(2, use_bias=False))
    assert backend.variables()[-1][0] == "layers.2.kernel"


def read_and_assign():
    variable = keras.Variable(X)
    _compat.assign(variable, ops.convert_to_tensor(-X))
    close(ops.convert_to_numpy(_compat.stored_value(variable)), -X)


def reallocate():
    _compat.reallocate(keras.Variable(X), ops.convert_to_tensor(X))


def update_statistics():
    if BACKEND != "jax":
        assert _compat.scope_values(keras.StatelessScope()) is None
        return
    norm = layers.BatchNormalization(momentum=0.9)
    ts.wrap(norm).initialize(X).begin_update(X)
    close(norm.moving_mean.numpy(), X.mean(0) / 10)


def give_two_inputs():
    class Difference(keras.Layer):
        def call(self, first, second):
            return first - second

    close(ts.wrap(Difference()).predict((3 * X, X)), 2 * X)


def clear_losses():
    module = keras.Sequential([layers.ActivityRegularization(l1=1.0)])
    module(X)
    assert module.losses
    ts.wrap(module).shims[0].backend.clear_losses()
    assert not module.losses


def refuse_a_wrong_length():
    model = ts.wrap(functional(layers.Dense(3), (6, 4)))
    assert model.predict(random(2, 6, 4)).shape == (2, 6, 3)
    with pytest.raises(ts.ShimError, match="expected shape"):
        model.predict(random(2, 7, 4))
    if BACKEND != "tensorflow":
        assert _compat.input_checker(keras.Layer()) is None


def mask_padding():
    means = ts.wrap_sequences(layers.GlobalAveragePooling1D()).predict([X[:2], X])
    close(numpy.array(means), [X[:2].mean(0), X.mean(0)])


def set_a_cells_rate():
    module = layers.GRU(2)
    ts.wrap(module).shims[0].backend.set_dropout(0.25)
    assert module.cell.dropout == 0.25


def set_an_attention_rate():
    backend = ts.wrap(layers.MultiHeadAttention(1, 2)).shims[0].backend
    backend.settings()
    backend.set_dropout(0.25)


def start_dropout():
    set_dropout_rate(ts.wrap(layers.Dropout(0.0), dropout=0.0), 0.5).begin_update(X)


def seed_and_restore():
    def draw():
        ts.fix_random_seed(1)
        return ops.convert_to_numpy(keras.random.normal((3,)))

    close(draw(), draw())
    RNG.set_state(RNG.get_state())
    keras.utils.set_random_seed(0)  # Keras then has no generator, until its next use.
    with contextlib.ExitStack() as stack:
        RNG.preserve(stack)


def save_a_graph():
    model = ts.wrap(graph())
    assert same(ts.parameters(ts.wrap(graph()).from_bytes(model.to_bytes())), ts.parameters(model))


def rebuild_a_graph():
    config = to_config(graph())
    assert to_config(from_config(config)) == config
    code = {"class_name": "__lambda__", "config": {}}
    with pytest.raises(ts.LoadError, match="run code"):
        from_config({"class_name": "Activation", "config": {"name": "a", "activation": code}})


def open_file(name):
    return lambda: ts.load_keras(FIXTURES / name)


def open_assets():
    _compat.assets_store(None)


def load_statistics():
    model = ts.wrap(functional(layers.Normalization()))
    model.from_bytes(model.to_bytes())


def load_a_vocabulary(saved):
    def wrapped(tokens):
        return ts.wrap(layers.StringLookup(vocabulary=tokens))

    return lambda: wrapped(["b"]).from_bytes(wrapped(saved).to_bytes())


def rebuild_for_keras2(name):
    return lambda: from_config(
        {"class_name": name, "registered_name": f"thinc_shims>{name}", "config": {"name": "a"}}
    )


def mask_through_a_nested_model():
    kind = keras.saving.get_registered_object("thinc_shims>TimeDistributed")
    kind(graph()).compute_mask(None, None)


def copy_a_graph():
    ts.wrap(graph()).copy()


def copy_a_compiled_model():
    module = graph()
    module.compile("adam", "mse")
    ts.wrap(module).copy()


def unpickle_a_functional_subclass():
    class Residual(keras.Model):
        pass

    pickling._new_operation(Residual, True)


def host():
    model = Linear(3, 4).initialize()
    expected = model.predict(X)
    close(ops.convert_to_numpy(ts.as_keras(model)(X)), expected)


def table(*rows):
    return {name: feature for feature, names in rows for name in names.split()}


LISTS = "_LAYERS _TRAINABLE _NON_TRAINABLE _SEEDS"
WITH_A_WARNING = table(
    (freeze_a_layer, f"{LISTS} _FLATTEN _FLAG"),
    (read_and_assign, "_VALUE _ASSIGN"),
    (update_statistics, "_SCOPE_VALUES"),
    (give_two_inputs, "_SIGNATURE"),
    (clear_losses, "_CLEAR_LOSSES"),
    (refuse_a_wrong_length, "_CHECK_INPUT"),
    (mask_padding, "_SET_MASK"),
    (set_a_cells_rate, "_CELL"),
    (seed_and_restore, "_GET_GLOBAL _SET_GLOBAL _GENERATOR"),
    (save_a_graph, "_NODES"),
    (rebuild_a_graph, "_HISTORY _INBOUND _NODE_INPUTS _SAFE_MODE"),
    (host, "_PLAIN_ARGUMENTS"),
)
REFUSED = table(
    (open_file("nested.h5"), LISTS),
    (host, "_VALUE _ASSIGN _TRACK"),
    (reallocate, "_INITIALIZE"),
    (set_an_attention_rate, "_ATTENTION_RATE"),
    (start_dropout, "_TRACKER _UNLOCK _LOCK"),
    (open_file("attention.keras"), "_WEIGHTS_STORE _LOAD_STATE _OPERATIONS"),
    (open_assets, "_ASSETS_STORE"),
    (load_statistics, "_FINALIZE"),
    (load_a_vocabulary(None), "_EMPTY_TABLE"),
    (load_a_vocabulary(["a"]), "_GIVEN_TOKENS"),
    (mask_through_a_nested_model, "_GET_MASK"),
    (rebuild_for_keras2("Add"), "_MERGE"),
    (rebuild_for_keras2("MultiHeadAttention"), "_ATTEND _SOFTMAX"),
    (copy_a_graph, "_SAVEABLE _TRACKER_CLASS _TRACKER_STORES _TRACKER_IDS _MAP_GRAPH _NODE_KEYS"),
    (copy_a_compiled_model, "_OPTIMIZED _INDICES _VARIABLE_KEY"),
    (unpickle_a_functional_subclass, "_MAKE_FUNCTIONAL"),
)


def test_each_name_has_a_feature():
    assert WITH_A_WARNING.keys() | REFUSED.keys() == DECLARED.keys()


@pytest.mark.parametrize("name", DECLARED)
def test_a_missing_name_costs_speed_or_one_feature(name):
    private = DECLARED[name]
    with removed(private), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        use_an_ordinary_model()
        if name in WITH_A_WARNING:
            WITH_A_WARNING[name]()
        if name in REFUSED:
            with pytest.raises(ts.ShimError, match=re.escape(f"has no {private}")):
                REFUSED[name]()
    messages = [str(x.message) for x in caught if "This version of keras" in str(x.message)]
    assert len(messages) == (name in WITH_A_WARNING)
    assert all(f"{private}_is_gone" in message for message in messages)


# Paths


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.stack = [layers.Dense(4), {"norm": layers.BatchNormalization()}]
        self._seeds = keras.random.SeedGenerator(1)
        self.scale = self.add_weight((4,), "ones")
        self.add_weight((), trainable=False)
        self.add_weight(())

    def call(self, X):
        return self.stack[1]["norm"](self.stack[0](X)) * self.scale


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.block, self.first = Block(), layers.Dense(4)
        self.first.build((None, 4))
        self.again, self.kernel = self.first, self.first.kernel

    def call(self, X):
        return self.again(self.block(self.first(X)))


def frozen_in_parts():
    norm = layers.BatchNormalization(trainable=False)
    model = keras.Sequential([keras.Input((4,)), Block(), norm, layers.Dropout(0.1)])
    model.layers[0].scale.trainable = False
    return model


def sequences(x):
    shared = layers.Dense(4)
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(shared(x[:, None]))
    return shared(layers.MultiHeadAttention(1, 2, dropout=0.1)(x, x))


@pytest.fixture(
    scope="module",
    params=[keras_kit.Unregistered, Tied, frozen_in_parts, lambda: functional(sequences)],
)
def built(request):
    module = request.param()
    module(X)
    return module


def described(module):
    contents = Contents(module)
    called = [x for x in contents.layers if not isinstance(x, layers.InputLayer)]
    variables = [(path, id(variable), kind) for path, variable, kind in contents.variables()]
    return variables, [(id(layer), layer.trainable) for layer in called]


@contextlib.contextmanager
def renamed(names, monkeypatch):
    """Also forget the old names, so that Keras's lists look like any other attribute."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.warns(UserWarning, match="This version of keras"))
        gone = {DECLARED[name].name for name in names}
        monkeypatch.setattr(_compat, "_BOOKKEEPING", _compat._BOOKKEEPING - gone)
        for name in names:
            stack.enter_context(removed(DECLARED[name]))
        yield


@pytest.mark.parametrize("names", [*LISTS.split(), "_FLATTEN", f"{LISTS} _FLATTEN _FLAG"])
def test_the_public_walk_finds_the_same_paths_and_kinds(built, names, monkeypatch):
    expected = described(built)
    with renamed(names.split(), monkeypatch):
        assert described(built) == expected


class Reordered(keras.Model):
    def __init__(self):
        self.parts = [layers.Dense(4), layers.Dense(4)]
        inputs = keras.Input((4,))
        super().__init__(inputs, self.parts[0](self.parts[1](inputs)))


def holding(**attributes):
    layer = keras.Layer()
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        Reordered,
        lambda: holding(hidden={graph()}),
        lambda: holding(first=layers.Discretization([0.0]), second=layers.Discretization([1.0])),
    ],
)
def test_a_model_whose_paths_the_public_walk_could_mistake_is_refused(make, monkeypatch):
    module = make()
    with renamed(["_LAYERS"], monkeypatch), pytest.raises(ts.ShimError, match="_layers_is"):
        Contents(module)


def test_a_tracked_container_is_still_tracked_after_pickling():
    copied = pickle.loads(pickle.dumps(ts.wrap(Block()))).shims[0].module
    copied.stack.append(added := layers.Dense(1))
    assert added in Contents(copied).layers


@pytest.mark.processes
def test_a_new_process_works_without_the_names_that_keras_can_spare():
    code = """
        import importlib, sys, keras, pytest

        for module, names in {
            "backend.common.masking": "set_keras_mask get_keras_mask",
            "layers.rnn.dropout_rnn_cell": "DropoutRNNCell",
            "models.model": "inject_functional_model_class",
            "random.seed_generator": "global_seed_generator",
            "saving.keras_saveable": "KerasSaveable",
            "saving.saving_lib": "H5IOStore DiskIOStore _load_state",
            "utils.backend_utils": "DynamicBackend",
        }.items():
            for name in names.split():
                delattr(importlib.import_module(f"keras.src.{module}"), name)
        assert "thinc_shims.frameworks.keras._compat" not in sys.modules

        from tests.frameworks.keras import test_compat as features
        features.use_an_ordinary_model()
        features.mask_padding()
        for refused in (features.copy_a_graph, features.open_file("attention.keras")):
            with pytest.raises(features.ts.ShimError, match="This version of keras has no"):
                refused()
    """
    in_new_process(code)
