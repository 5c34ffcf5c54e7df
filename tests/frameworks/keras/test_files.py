import io
import json
import shutil
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import srsly
from keras import layers as L

from tests.data import SHARED_DATA, needs_shared_data
from thinc_shims import wrap
from thinc_shims.errors import LoadError
from thinc_shims.frameworks.keras.files import h5_weights, load_h5, load_keras
from thinc_shims.frameworks.keras.from_config import from_config
from thinc_shims.frameworks.keras.to_config import to_config

FIXTURES = Path(__file__).parent / "fixtures"
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")


class Scale(keras.Layer):
    def build(self, shape):
        self.shift = self.add_weight(shape=shape[-1:], name="shift", trainable=False)
        self.factor = self.add_weight(shape=shape[-1:], name="factor")

    def call(self, x):
        return x * self.factor + self.shift


def cube(x):
    return x**3


def run(model, x):
    return keras.ops.convert_to_numpy(model(x, training=False))


def assert_recorded(model, path):
    with np.load(path.with_suffix(".npz")) as data:
        x = data["x" if "x" in data else "arr_0"]
        np.testing.assert_allclose(run(model, x), data["y"], atol=1e-4)


def edited(tmp_path, name, old, new):
    path = shutil.copy(FIXTURES / name, tmp_path)
    with h5py.File(path, "r+") as file:
        assert old in file.attrs["model_config"]
        file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)
    return path


@pytest.mark.parametrize(
    "name",
    [
        "recurrent.h5",
        "masked.h5",
        "attention.keras",
        "convolutions.h5",
        "operations.h5",
        "nested.h5",
    ],
)
def test_keras_2_files_give_keras_2_outputs(name):
    model = load_keras(FIXTURES / name)
    assert_recorded(model, FIXTURES / name)
    copy = from_config(json.loads(json.dumps(to_config(model))))
    copy.set_weights(model.get_weights())
    assert_recorded(copy, FIXTURES / name)


@pytest.mark.parametrize("name", ["recurrent.h5", "masked.h5"])
def test_a_converted_model_keeps_its_meaning_when_keras_saves_it(name, tmp_path):
    load_keras(FIXTURES / name).save(tmp_path / "again.keras")
    assert_recorded(load_keras(tmp_path / "again.keras"), FIXTURES / name)


@needs_shared_data
@pytest.mark.parametrize(
    "name",
    [
        "embedding_lstm.h5",
        "fer2013_mini_XCEPTION.102-0.66.hdf5",
        "keypoint_classifier.hdf5",
        "point_history_classifier.hdf5",
    ],
)
def test_published_models_give_their_recorded_outputs(name):
    model = load_keras(SHARED_DATA / "keras2" / name)
    assert_recorded(model, SHARED_DATA / "keras2" / name)
    assert to_config(model) is not None


@needs_shared_data
def test_the_payload_of_thincs_shim_loads():
    path = SHARED_DATA / "keras2" / "thinc_sequential.bin"
    [[payload]] = srsly.msgpack_loads(path.read_bytes())["shims"]
    assert_recorded(load_h5(payload), path)
    layers = [keras.Input((4,)), L.Dense(6), L.BatchNormalization(), L.ReLU(), L.Dense(3)]
    model = keras.Sequential(layers)
    model.set_weights(h5_weights(payload, model))
    assert_recorded(model, path)


def test_a_sequential_of_keras_2_0_loads(tmp_path):
    options = {"name": "gru", "units": 1, "batch_input_shape": [None, 1, 1], "implementation": 0}
    layer = {"class_name": "GRU", "config": {**options, "recurrent_activation": "hard_sigmoid"}}
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["keras_version"] = np.bytes_("2.0.5")
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": [layer]})
        group = file.create_group("model_weights/gru")
        group.parent.attrs["layer_names"] = [b"gru"]
        group.attrs["weight_names"] = [b"kernel", b"recurrent_kernel", b"bias"]
        group.update(kernel=np.ones((1, 3)), recurrent_kernel=np.ones((1, 3)), bias=np.zeros(3))
    y = run(load_keras(tmp_path / "old.h5"), np.ones((1, 1, 1), "float32"))
    np.testing.assert_allclose(y, [[(1 - 0.7) * np.tanh(1)]], atol=1e-6)


def keras_3_model():
    x = keras.Input((3, 4))
    inner = keras.Model(x, L.Dense(4)(L.BatchNormalization()(L.Dense(4, trainable=False)(x))))
    normalize = L.Normalization()
    normalize.adapt(X)
    x = keras.Input((3, 4))
    y = L.Add()([inner(normalize(x)) + 1, L.Dense(4, "hard_sigmoid")(x)])
    return keras.Model(x, L.Bidirectional(L.GRU(2))(y))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras_3_files_open_under_any_name(suffix, tmp_path):
    model = keras_3_model()
    model.save(tmp_path / f"model{suffix}")
    path = (tmp_path / f"model{suffix}").rename(tmp_path / "model.bin")
    np.testing.assert_allclose(run(load_keras(path), X), run(model, X), atol=1e-6)


def test_an_adapted_vocabulary_comes_from_the_archive(tmp_path):
    pytest.importorskip("tensorflow")
    ids = np.array([[7, 7, 9]])
    lookup = L.IntegerLookup()
    lookup.adapt(ids)
    x = keras.Input((3,), dtype="int64")
    keras.Model(x, lookup(x)).save(tmp_path / "model.keras")
    model = load_keras(tmp_path / "model.keras")
    assert run(model, ids).tolist() == [[1, 1, 2]]
    assert wrap(None).from_bytes(wrap(model).to_bytes()).predict(ids).tolist() == [[1, 1, 2]]


def test_custom_objects_are_asked_for_and_used():
    with pytest.raises(LoadError, match=r"layer 'scale'.*custom_objects"):
        load_keras(FIXTURES / "custom.h5")
    model = load_keras(FIXTURES / "custom.h5", custom_objects={"Scale": Scale, "cube": cube})
    assert_recorded(model, FIXTURES / "custom.h5")


def test_weights_load_into_an_instance_with_custom_layers():
    model = keras.Sequential([keras.Input((3,)), Scale(), L.Dense(2, cube)])
    model.set_weights(h5_weights((FIXTURES / "custom.h5").read_bytes(), model))
    assert_recorded(model, FIXTURES / "custom.h5")


@pytest.mark.parametrize("frozen", [(), (0,), (2,), (0, 1, 2)])
def test_weights_load_whichever_layers_are_frozen_now(frozen):
    inner = keras.Sequential([L.Dense(3), L.BatchNormalization(), L.Dense(3)])
    x = keras.Input((3,))
    model = keras.Model(x, inner(inner(x)))
    for index in frozen:
        inner.layers[index].trainable = False
    model.set_weights(h5_weights((FIXTURES / "nested.h5").read_bytes(), model))
    assert_recorded(model, FIXTURES / "nested.h5")


def test_weights_that_do_not_fit_are_named():
    data = (FIXTURES / "custom.h5").read_bytes()
    with pytest.raises(LoadError, match=r"kernel.*\(3, 2\).*\(3, 5\)"):
        h5_weights(data, keras.Sequential([keras.Input((3,)), Scale(), L.Dense(5)]))
    with pytest.raises(LoadError, match=r"2 layers with weights.*has 1"):
        h5_weights(data, keras.Sequential([keras.Input((3,)), Scale()]))


@pytest.mark.parametrize(
    "name, old, new, message",
    [
        ("recurrent.h5", '"time_major": false', '"time_major": true', "layer '.*time_major"),
        ("convolutions.h5", '"axis": [3]', '"axis": [2, 3]', "'block/norm.*one axis"),
        ("convolutions.h5", '"LeakyReLU"', '"Lambda"', "'leaky_re_lu.*run code"),
        ("operations.h5", '"nn.gelu"', '"io.read_file"', "'tf.nn.gelu.*no conversion"),
        ("operations.h5", '"layers"', "", "saved architecture"),
    ],
)
def test_what_cannot_be_converted_is_named(name, old, new, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        load_keras(edited(tmp_path, name, old, new))


def test_what_is_not_a_model_file_is_explained(tmp_path):
    keras.Sequential([keras.Input((1,)), L.Dense(1)]).save_weights(tmp_path / "only.weights.h5")
    (tmp_path / "saved_model.pb").touch()
    (tmp_path / "page.h5").write_text("<html></html>")
    for name in ("nested.h5", "attention.keras"):
        (tmp_path / name).write_bytes((FIXTURES / name).read_bytes()[:-200])
    for name, message in {
        "only.weights.h5": "save_weights",
        ".": "SavedModel",
        "absent.h5": "No such file",
        "saved_model.pb": "is empty",
        "page.h5": "<html>",
        "nested.h5": "truncated",
        "attention.keras": "truncated",
    }.items():
        with pytest.raises(LoadError, match=message):
            load_keras(tmp_path / name)


def zipped_again(source, path, name, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for each in old.namelist():
            new.writestr(each, change(old.read(each)) if each == name else old.read(each))
    return path


@pytest.mark.parametrize("name", ["config.json", "metadata.json"])
def test_json_that_unpacks_to_too_much_is_refused(name, tmp_path):
    source, path = FIXTURES / "attention.keras", tmp_path / "padded.keras"
    load_keras(zipped_again(source, path, name, lambda text: text + b" " * 2**20))
    with pytest.raises(LoadError, match=f"'{name}' of .* declares"):
        load_keras(zipped_again(source, path, name, lambda text: text + b" " * 2**24))


@pytest.mark.parametrize("shape", ["1000000000", "100000, 100000", "-7", "1, " * 99 + "1"])
@pytest.mark.parametrize("kind", ["Sequential", "Functional", "layer"])
def test_a_saved_input_shape_cannot_ask_for_great_work(kind, shape, tmp_path):
    x = keras.Input((77,))
    if kind == "layer":
        model = L.Dense(2) if "," not in shape else keras.Sequential([L.Flatten(), L.Dense(2)])
        model.build((None, 77))
    elif kind == "Sequential":
        model = keras.Sequential([x, L.Flatten(), L.Dense(2)])
    else:
        model = keras.Model(x, L.Dense(2)(L.Flatten()(x)))
    with pytest.raises(LoadError, match="saved input shape"):
        from_config(json.loads(json.dumps(to_config(model)).replace(" 77]", f" {shape}]")))
    if kind != "layer":
        model.save(source := tmp_path / "model.keras")
        path = zipped_again(
            source,
            tmp_path / "edited.keras",
            "config.json",
            lambda text: text.replace(b" 77]", f" {shape}]".encode()),
        )
        with pytest.raises(LoadError, match="saved input shape"):
            load_keras(path)


def test_an_archive_that_declares_too_much_is_refused(tmp_path):
    path = shutil.copy(FIXTURES / "attention.keras", tmp_path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("assets/large", b"")
        archive.getinfo("assets/large").file_size = 2**40
    with pytest.raises(LoadError, match="declares"):
        load_keras(path)


def test_hdf5_that_points_outside_itself_is_refused(tmp_path):
    with zipfile.ZipFile(FIXTURES / "attention.keras") as archive:
        members = {name: io.BytesIO(archive.read(name)) for name in archive.namelist()}
    plain = io.BytesIO((FIXTURES / "nested.h5").read_bytes())
    for stream in (plain, members["model.weights.h5"]):
        with h5py.File(stream, "r+") as file:
            file["link"] = h5py.ExternalLink(tmp_path / "other.h5", "/")
    (tmp_path / "model.h5").write_bytes(plain.getvalue())
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        for name, stream in members.items():
            archive.writestr(name, stream.getvalue())
    for name in ("model.h5", "model.keras"):
        with pytest.raises(LoadError, match="external link"):
            load_keras(tmp_path / name)
