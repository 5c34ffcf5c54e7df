"""A Keras model that hosts one of ours, as one `.keras` file."""

import keras
import numpy
import pytest
from thinc.api import Linear, chain

import thinc_shims as ts
from tests.kits import keras_kit, torch_kit
from tests.manual import ROOT
from tests.reference import close, in_new_process, random

X = random(8, 4)
GOLDEN = ROOT / "tests/golden/keras_host_1.keras"


def fitted(inner, **options):
    model = keras.Sequential(
        [keras.Input((4,)), ts.as_keras(inner, **options), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    model.fit(X, X[:, :1], verbose=0)
    return model


def normalizing():
    norm = keras.layers.Normalization()
    norm.adapt(3 * X + 1)
    return keras.Sequential([keras.Input((4,)), norm, keras.layers.Dense(3)])


@pytest.mark.parametrize("make", [torch_kit.Net, keras_kit.Net, normalizing])
@pytest.mark.parametrize("owner", ["host", "thinc"])
def test_the_file_holds_the_hosted_model_and_training_goes_on_alike(make, owner, tmp_path):
    model = fitted(ts.wrap(make()).initialize(X), owner=owner)
    model.save(tmp_path / "m.keras")
    close(ts.load_keras(tmp_path / "m.keras").predict(X, verbose=0), model.predict(X, verbose=0))
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for each in (model, loaded):
        each.fit(X, X[:, :1], verbose=0, shuffle=False)
    close(loaded.predict(X, verbose=0), model.predict(X, verbose=0))


def test_the_weights_are_not_in_the_config_and_a_clone_has_new_ones():
    model = fitted(ts.wrap(torch_kit.Net(width=2000), dropout=0.25).initialize(X))
    assert len(model.to_json()) < 20_000
    inner = keras.models.clone_model(model).layers[0].thinc_model
    new, old = ts.parameters(inner), ts.parameters(model.layers[0].thinc_model)
    assert new["first.weight"].any() and (new["first.weight"] != old["first.weight"]).any()
    assert inner.attrs["dropout_rate"] == 0.25


@pytest.mark.parametrize(
    "inner", [lambda: ts.wrap(torch_kit.Unregistered()), lambda: chain(Linear(4), Linear(3))]
)
def test_a_model_that_fills_no_empty_slot_must_be_given(inner, tmp_path):
    model = fitted(inner().initialize(X), name="guest")
    model.save(tmp_path / "m.keras")
    with pytest.raises(ts.LoadError, match=r"can't fill an empty slot.*custom_objects"):
        ts.load_keras(tmp_path / "m.keras")
    given = {"guest": ts.as_keras(inner().initialize(X))}
    loaded = ts.load_keras(tmp_path / "m.keras", custom_objects=given)
    close(loaded.predict(X, verbose=0), model.predict(X, verbose=0))


@pytest.mark.processes
def test_a_new_process_opens_the_golden_file_with_keras_itself():
    code = f"""
        import keras, numpy, thinc_shims

        model = keras.saving.load_model({str(GOLDEN)!r})
        X, Y = numpy.load({str(GOLDEN.with_suffix(".npz"))!r}).values()
        numpy.testing.assert_allclose(model.predict(X, verbose=0), Y, atol=1e-5)
    """
    in_new_process(code)
    assert numpy.load(GOLDEN.with_suffix(".npz"))["Y"].any()
