"""Keras's files besides the plain archive and the whole-model h5, and what is converted in them."""

import json
import shutil

import keras
import numpy as np
import pytest
from keras import layers as L

from tests.reference import close, random
from thinc_shims import LoadError, load_keras, wrap

from .test_files import FIXTURES, assert_recorded, cube, run

X = random(2, 3)


def dense(*first):
    return keras.Sequential([keras.Input((3,)), *first, L.BatchNormalization(), L.Dense(2)])


@pytest.mark.parametrize(
    "name", ["sizes.h5", "more_operations.h5", "keras341_base.keras", "keras341_aug.keras"]
)
def test_a_file_gives_its_outputs_and_can_be_saved_again(name, tmp_path):
    model = load_keras(FIXTURES / name)
    assert_recorded(model, FIXTURES / name)
    model.save(tmp_path / "again.keras")
    assert_recorded(load_keras(tmp_path / "again.keras"), FIXTURES / name)
    assert_recorded(wrap(None).from_bytes(wrap(model).to_bytes()).shims[0].module, FIXTURES / name)


def test_sizes_from_tf_shape_follow_the_input_when_traced():
    model = load_keras(FIXTURES / "sizes.h5")
    layer = wrap(model)
    for shape in [(3, 4, 6, 2), (1, 6, 8, 2)]:
        Y, backprop = layer.begin_update(x := random(*shape))
        close(Y, run(model, x))
        assert Y.shape[1] == shape[1] * shape[2] // 4 + shape[1] - 1 and backprop(Y).any()


def test_added_losses_are_left_out_with_their_layers_and_inputs():
    with pytest.warns(UserWarning, match="without the loss.*without its input 'target'"):
        model = load_keras(FIXTURES / "loss.h5")
    assert [layer.name for layer in model.layers] == ["x", "hidden", "head"]
    assert_recorded(model, FIXTURES / "loss.h5")


def test_a_shared_layer_loses_only_the_call_that_the_loss_made():
    with pytest.warns(UserWarning, match="without its input 'a'"):
        model = load_keras(FIXTURES / "shared_loss.h5")
    assert [x.name for x in model.inputs] == ["b"]
    assert_recorded(model, FIXTURES / "shared_loss.h5")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_opens_with_its_weights_and_cudnn_layers_become_plain_ones(tmp_path, encoding):
    text = json.dumps(json.loads((FIXTURES / "cudnn.json").read_text()), indent=2)
    (tmp_path / "model.txt").write_text(f"\n{text}", encoding, newline="\r\n")
    model = load_keras(tmp_path / "model.txt", weights=FIXTURES / "cudnn_weights.h5")
    assert_recorded(model, FIXTURES / "cudnn.json")


@pytest.mark.parametrize("weights", ["m.weights.h5", "m.keras", "m.h5"])
@pytest.mark.parametrize("architecture", ["m.json", "other.keras"])
def test_weights_come_from_any_file_that_has_them(tmp_path, architecture, weights):
    model = dense(L.Dense(3))
    (tmp_path / "m.json").write_text(model.to_json())
    dense(L.Dense(3)).save(tmp_path / "other.keras")
    (model.save_weights if "weights" in weights else model.save)(tmp_path / weights)
    close(run(load_keras(tmp_path / architecture, weights=tmp_path / weights), X), run(model, X))


@pytest.mark.parametrize(
    ("text", "weights", "message"),
    [
        (None, None, "JSON has no weights.*weights="),
        (None, "missing.h5", "missing.h5: Can't open"),
        (None, "cudnn.json", "holds no weights"),
        (None, "custom.h5", "custom.h5: Can't load layer"),
        ('{"a": 1}', "cudnn_weights.h5", "describes no Keras model"),
        ('{"class_name": ', "cudnn_weights.h5", "saved architecture"),
        ('{"class_name": "Sequential", "config": []}', "cudnn_weights.h5", "Keras 1.*Keras 2"),
    ],
)
def test_a_wrong_pair_of_files_is_refused(tmp_path, text, weights, message):
    (path := tmp_path / "m.json").write_text(text or (FIXTURES / "cudnn.json").read_text())
    with pytest.raises(LoadError, match=message):
        load_keras(path, weights=weights and FIXTURES / weights)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="lookups need TensorFlow")
def test_a_folder_opens_with_its_vocabulary_and_weights_alone_lack_that(tmp_path):
    lookup, ids = L.IntegerLookup(), np.array([[5, 9, 7]])
    lookup.adapt([9, 9, 5])
    model = keras.Sequential([keras.Input((3,), dtype="int64"), lookup, L.Embedding(3, 2)])
    model.save(tmp_path / "m", zipped=False)
    close(run(load_keras(tmp_path / "m"), ids), run(model, ids))
    with pytest.raises(LoadError, match="vocabulary of layer"):
        load_keras(tmp_path / "m/config.json", weights=tmp_path / "m/model.weights.h5")
    shutil.rmtree(tmp_path / "m/assets")
    with pytest.raises(LoadError, match="vocabulary of layer"):
        load_keras(tmp_path / "m")
    (tmp_path / "m/config.json").unlink()
    with pytest.raises(LoadError, match=r"folder without 'config\.json'"):
        load_keras(tmp_path / "m")


def test_a_lambda_takes_only_a_function_that_the_caller_supplies(tmp_path):
    model = dense(L.Lambda(cube, output_shape=(3,)))
    model.save(path := tmp_path / "m.keras")
    close(run(load_keras(path, custom_objects={"cube": cube}), X), run(model, X))
    with pytest.raises(LoadError, match=r"'cube' is neither.*custom_objects"):
        load_keras(path)
    with pytest.raises(LoadError, match=r"'cubed'.*run code.*under the layer's name"):
        load_keras(FIXTURES / "lambda.h5", custom_objects={"cube": cube})
    loaded = load_keras(FIXTURES / "lambda.h5", custom_objects={"cubed": cube})
    assert_recorded(loaded, FIXTURES / "lambda.h5")


def test_an_empty_slot_names_the_layer_that_cannot_be_made():
    data = wrap(dense(L.Lambda(cube, name="cubed"))).to_bytes()
    with pytest.raises(LoadError, match=r"its layer 'cubed' \(Lambda\).*register"):
        wrap(None).from_bytes(data)


FAMILIES = {
    **dict.fromkeys(("InceptionResNetV2", "InceptionV3", "Xception"), 75),
    **dict.fromkeys(("ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0"), 32),
    **dict.fromkeys(("MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile"), 32),
    **dict.fromkeys(("ResNet50", "ResNet50V2", "VGG16"), 32),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_of_applications_fills_an_empty_slot(name):
    x = 100 * random(1, FAMILIES[name], FAMILIES[name], 3)
    model = getattr(keras.applications, name)(
        include_top=False, weights=None, input_shape=x.shape[1:]
    )
    loaded = wrap(None).from_bytes(wrap(model).to_bytes()).shims[0].module
    assert run(model, x).any() and (run(loaded, x) == run(model, x)).all()
