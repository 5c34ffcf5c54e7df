"""A layer's own saving and loading code runs as it does under Keras's own files."""

import copy
from pathlib import Path

import keras
import numpy
import pytest
from thinc.api import Adam

import thinc_shims as ts
from tests.reference import close, random, same, train
from tests.routes import (
    both_routes,
    every_route,
    load_arrays,
    restore,
    through_bytes,
    without_record,
)

X = random(8, 4)


def output(model):
    return keras.ops.convert_to_numpy(model(X))


class Cached(keras.layers.Dense):
    """It computes with a sum of its kernel, which loading refreshes."""

    total, loads, error = 0.0, 0, None

    def load_own_variables(self, store):
        super().load_own_variables(store)
        self.total, self.loads = float(self.kernel.numpy().sum()), self.loads + 1
        if self.error:
            raise self.error

    def call(self, X):
        return super().call(X) + self.total


class Stored(keras.Layer):
    """It saves its weight doubled and under its own key, with a setting and a file."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = self.shift = gain

    def build(self, shape):
        self.w = self.add_weight(shape=shape[-1:], initializer="normal")

    def save_own_variables(self, store):
        store["doubled"], store["gain"] = 2 * self.w.numpy(), self.gain

    def load_own_variables(self, store):
        self.w.assign(store["doubled"][...] / 2)
        self.gain = float(store["gain"][()])

    def save_assets(self, folder):
        Path(folder, "shift").write_text(str(self.shift))

    def load_assets(self, folder):
        self.shift = float(Path(folder, "shift").read_text())

    def call(self, X):
        return X * self.w * self.gain + self.shift


def sequential(*layers, is_built=True):
    return keras.Sequential([*[keras.Input((4,))] * is_built, *layers])


@ts.register("tests.keras_hooked.v1")
def hooked(gain=1.0, is_built=True):
    return sequential(keras.layers.Dense(4), Stored(gain), Cached(4), is_built=is_built)


@every_route
@pytest.mark.parametrize("kind", ["built", "lazy", "empty"])
def test_a_load_gives_what_keras_gives_and_runs_each_method_once(route, kind, tmp_path):
    source, expected = hooked(), hooked()
    source.layers[1].gain, source.layers[1].shift = 3.0, 2.0
    source.save_weights(tmp_path / "model.weights.h5")
    expected.load_weights(tmp_path / "model.weights.h5")
    expected.layers[1].shift = 2.0
    model = ts.wrap(None if kind == "empty" else hooked(is_built=kind == "built"))
    if kind == "built":
        model.predict(X)  # This compiles the old attributes into a graph.
    route(ts.wrap(source).initialize(X), model)
    close(model.predict(X), output(expected))
    assert model.shims[0].module.layers[2].loads == 1


def test_a_stock_layers_variables_are_given_by_position():
    source, target = sequential(keras.layers.Dense(4)), sequential(Cached(4))
    through_bytes(ts.wrap(source), ts.wrap(target))
    close(output(target), output(source) + source.layers[0].kernel.numpy().sum())


def test_a_layer_may_make_the_sublayer_that_is_loaded_next():
    class Head(keras.Model):
        def __init__(self, width):
            super().__init__()
            self.width, self.parts = width, [keras.layers.Dense(width)]

        def save_own_variables(self, store):
            store["width"] = self.width

        def load_own_variables(self, store):
            self._tracker.unlock()
            self.parts.clear()
            self.parts.append(keras.layers.Dense(int(store["width"])))
            self.parts[0].build((None, 4))

        def call(self, X):
            return self.parts[0](X)

    source, target, longer = (ts.wrap(Head(n)) for n in (3, 2, 3))
    for model in (source, target, longer):
        model.predict(X)
    longer.shims[0].module._tracker.unlock()
    longer.shims[0].module.unknown = sequential(keras.layers.Dense(1))
    before = target.to_bytes(), target.predict(X)
    with pytest.raises(ts.LoadError, match="Not in the model: 'unknown"):
        through_bytes(longer, target)
    assert target.to_bytes() == before[0]
    close(output(target.shims[0].module), before[1])
    close(through_bytes(source, target).predict(X), source.predict(X))


def test_data_without_the_layers_stores_still_loads():
    source, target = hooked(2.0), hooked(2.0)
    ts.wrap(target).shims[0].from_bytes(without_record(ts.wrap(source)))
    close(output(target), output(source) + source.layers[2].kernel.numpy().sum())


def test_a_layer_that_only_adds_to_what_it_saves_loads():
    class Noted(keras.layers.Dense):
        def save_own_variables(self, store):
            super().save_own_variables(store)
            store["note"] = b"for another reader"

    source, target = sequential(Noted(3)), sequential(Noted(3))
    close(through_bytes(ts.wrap(source), ts.wrap(target)).predict(X), output(source))


def test_an_unbuilt_model_saves_and_loads():
    through_bytes(ts.wrap(hooked(is_built=False)), ts.wrap(hooked(is_built=False)))


def test_state_that_no_layer_takes_is_refused():
    source, target = sequential(Stored()), sequential(keras.layers.Identity())
    with pytest.raises(ts.LoadError, match=r"layers\.0\.<gain>"):
        through_bytes(ts.wrap(source), ts.wrap(target))


@both_routes
@pytest.mark.parametrize("is_built", [True, False])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_method_that_fails_changes_nothing(error, is_built, route):
    model = ts.wrap(module := hooked(is_built=is_built))
    if is_built:
        model.begin_update(X)[1](X)
    module.layers[2].error = error
    before, gradients = model.shims[0].to_bytes(), copy.deepcopy(ts.gradients(model))
    with pytest.raises(ts.LoadError if error is KeyError else error):
        route(ts.wrap(hooked(3.0)).initialize(X), model)
    assert model.shims[0].to_bytes() == before and same(ts.gradients(model), gradients)
    assert (module.built, module.layers[1].gain, module.layers[2].total) == (is_built, 1, 0)
    close(model.predict(X), output(module))


def test_a_pending_backprop_keeps_the_weights_of_its_pass():
    model = ts.wrap(hooked())
    expected, pending = model.begin_update(X)[1](X), model.begin_update(X)[1]
    through_bytes(ts.wrap(hooked()), model)
    close(pending(X), expected)


def test_a_run_resumes():
    runs = [{"model": ts.wrap(sequential(Stored(x))), "optimizer": Adam(0.1)} for x in (3.0, 1.0)]
    train(*runs[0].values(), 2, X=X)
    restore(*runs)
    close(*[train(*run.values(), 2, X=X).predict(X) for run in runs])


def test_a_restore_that_waits_for_the_first_input_runs_the_methods():
    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = Cached(4)

        def call(self, X):
            return self.inner(X["a"])

    source, target = Lazy(), Lazy()
    expected = keras.ops.convert_to_numpy(source({"a": X})) + source.inner.kernel.numpy().sum()
    model = ts.wrap(target)
    assert restore({"model": ts.wrap(source)}, {"model": model}).deferred
    close(model.predict(({"a": X},)), expected)
    assert target.inner.loads == 1


if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    class Holder(tf.Module):
        def __init__(self, gain):
            self.layers, self.bias = [Stored(gain), Cached(4)], tf.Variable(numpy.float32(gain))

        def __call__(self, X):
            return self.layers[1](self.layers[0](X)) + self.bias

    @both_routes
    @pytest.mark.parametrize("is_built", [True, False])
    def test_the_layers_of_a_tensorflow_module_load_themselves(is_built, route):
        source, model = ts.wrap(Holder(3.0)).initialize(X), ts.wrap(module := Holder(1.0))
        if is_built:
            model.predict(X)
        module.layers[1].error, before = KeyError, model.shims[0].to_bytes()
        with pytest.raises(ts.LoadError, match="KeyError"):
            route(source, model)
        assert model.shims[0].to_bytes() == before
        module.layers[1].error = None
        total = source.shims[0].module.layers[1].kernel.numpy().sum()
        close(route(source, model).predict(X), source.predict(X) + total)


if keras.backend.backend() == "torch":
    import torch

    def test_a_torch_module_inside_keeps_its_buffers():
        def make():
            return sequential(keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4)))

        source, target = make(), make()
        source.layers[0].module.running_mean += 5
        expected = keras.ops.convert_to_numpy(source(X, training=False))
        close(through_bytes(ts.wrap(source), ts.wrap(target)).predict(X), expected)


def test_plain_arrays_go_through_the_methods_and_leave_the_layers_other_state():
    source, model = hooked(2.0), ts.wrap(target := hooked(2.0))
    assert not load_arrays(model, ts.parameters(ts.wrap(source)))
    close(model.predict(X), output(source) + source.layers[2].kernel.numpy().sum())
    before, given = ts.parameters(model), {"layers.2.bias": random(4)}
    with pytest.raises(ts.LoadError, match="Not in the data"):
        load_arrays(model, given)
    assert set(load_arrays(model, given, strict=False)) == before.keys() - given.keys()
    assert same(ts.parameters(model), before | given) and target.layers[2].loads == 2
