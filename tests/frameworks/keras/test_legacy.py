"""What Thinc's TensorFlow wrapper wrote under Keras 2."""

import keras
import numpy
import pytest
from keras import layers

import thinc_shims as ts
from tests.data import SHARED_DATA, needs_shared_data
from tests.reference import close, random

FOLDER = SHARED_DATA / "keras2"


@ts.keras_subclass("two_dense.v1", X=random(1, 4), Y=random(1, 3), input_shape=(1, 4))
class TwoDense(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = layers.Dense(6, "tanh"), layers.Dense(3)

    def call(self, X):
        return self.second(self.first(X))


def sequential():
    stack = [layers.Dense(6), layers.BatchNormalization(), layers.ReLU(), layers.Dense(3)]
    return keras.Sequential([keras.Input((4,)), *stack])


@needs_shared_data
@pytest.mark.parametrize(("name", "make"), [("sequential", sequential), ("subclass", TwoDense)])
def test_thincs_files_give_their_recorded_outputs(name, make):
    recorded = numpy.load(FOLDER / f"thinc_{name}.npz")
    for model in (ts.wrap(None), ts.wrap(make()), ts.TensorFlowWrapper(make())):
        model.from_disk(FOLDER / f"thinc_{name}.bin")
        close(model.predict(recorded["x"]), recorded["y"])
        close(ts.wrap(None).from_bytes(model.to_bytes()).predict(recorded["x"]), recorded["y"])


@needs_shared_data
@pytest.mark.parametrize("name", ["embedding_lstm.h5", "keypoint_classifier.hdf5"])
def test_a_keras_2_file_wraps_and_saves_again(name):
    recorded = numpy.load((FOLDER / name).with_suffix(".npz"))
    data = ts.wrap(ts.load_keras(FOLDER / name)).to_bytes()
    close(ts.wrap(None).from_bytes(data).predict(recorded["x"]), recorded["y"])


def test_a_name_and_weights_load_in_order_or_not_at_all():
    weights, X = [random(4, 6), random(6), random(6, 3), random(3)], random(2, 4)
    model = ts.wrap(None)
    model.shims[0].from_bytes(("two_dense.v1", weights))
    expected = numpy.tanh(X @ weights[0] + weights[1]) @ weights[2] + weights[3]
    close(model.predict(X), expected)
    with pytest.raises(ts.LoadError, match="3 weights were saved"):
        model.shims[0].from_bytes(("two_dense.v1", [-each for each in weights[:3]]))
    close(model.predict(X), expected)
