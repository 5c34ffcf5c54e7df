"""Text and tabular models: strings as inputs, and what `adapt` has learned."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers as L
from thinc.api import Adam, Softmax, chain

import thinc_shims as ts
from tests.exporting.artifacts import load
from tests.reference import close
from tests.routes import every_route, without_record
from thinc_shims.storage import container

CORPUS = ["größe 日本 tea", "tea tea 🙂", "", "日本 nan"]
OTHER = ["nan nan nan 🙂 größe", "größe 日本 🙂", "tea"]
TEXTS = np.array([["日本 tea"], [""], ["unknown 🙂 größe"]])


def classifier(corpus=CORPUS, mode="int", **options):
    words = L.TextVectorization(output_mode=mode, **options)
    if corpus:
        words.adapt(corpus)
    pooled = [L.Embedding(9, 4), L.GlobalAveragePooling1D()] if mode == "int" else []
    return keras.Sequential([keras.Input((1,), dtype="string"), words, *pooled, L.Dense(2)])


def tabular(cities=("Zürich", "Zürich", "", "Oslo"), ages=(20, 30, 70), plans=(7, 7, 9)):
    columns = {"age": "float32", "city": "string", "plan": "int64"}
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in columns.items()}
    features = []
    for layer, name, values in (
        (L.Normalization(), "age", np.array(ages, "float32")[:, None]),
        (L.Discretization(num_bins=3, output_mode="one_hot"), "age", np.array(ages, "float32")),
        (L.StringLookup(output_mode="one_hot"), "city", list(cities)),
        (L.IntegerLookup(output_mode="tf_idf"), "plan", np.array(plans)[:, None]),
    ):
        layer.adapt(values)
        features.append(L.Flatten()(keras.ops.cast(layer(inputs[name]), "float32")))
    return keras.Model(inputs, L.Dense(2)(L.Concatenate()(features)))


ROWS = {
    "age": np.array([[25.0], [65], [40]], "float32"),
    "city": np.array([["Oslo"], [""], ["Zürich"]]),
    "plan": np.array([[9], [7], [1]]),
}
PADDED = {"max_tokens": 9, "pad_to_max_tokens": True}
CASES = {
    "ids": (classifier, lambda: classifier(OTHER), TEXTS),
    "not adapted": (classifier, lambda: classifier([]), TEXTS),
    "tf-idf": (lambda: classifier(mode="tf_idf"), lambda: classifier(OTHER, "tf_idf"), TEXTS),
    "padded tf-idf": (
        lambda: classifier(mode="tf_idf", **PADDED),
        lambda: classifier(OTHER[:1], "tf_idf", **PADDED),
        TEXTS,
    ),
    "columns": (tabular, lambda: tabular(("Oslo", "Oslo", "", "Rome"), (1, 2, 3), (9, 9, 4)), ROWS),
}


def native(model, X):
    return model(keras.tree.map_structure(tf.constant, X)).numpy()


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.astype(object),
        lambda x: x.astype(np.dtypes.StringDType()),
        lambda x: np.char.encode(x, "utf-8"),
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.tolist(),
        lambda x: x[:, 0].tolist(),
    ],
)
def test_each_form_of_strings_is_one_batch(form):
    model = classifier()
    close(ts.wrap(model).predict(form(TEXTS)), native(model, TEXTS))


def test_no_texts_give_no_rows():
    assert ts.wrap(classifier()).predict([]).shape == (0, 2)


@pytest.mark.parametrize("case", ["ids", "columns"])
def test_gradients_are_those_of_keras(case):
    make, _, X = CASES[case]
    model = make()
    with tf.GradientTape() as tape:
        loss = (
            tf.reduce_sum(model(keras.tree.map_structure(tf.constant, X), training=True) ** 2) / 2
        )
    layer = ts.wrap(model).initialize(X)
    Y, backprop = layer.begin_update(X)
    assert keras.tree.flatten(backprop(Y))[-1].shape == (3, 1)
    pairs = zip(
        ts.gradients(layer).values(), tape.gradient(loss, model.trainable_weights), strict=True
    )
    for found, wanted in pairs:
        close(found, tf.convert_to_tensor(wanted).numpy())


def test_a_list_is_a_column_among_others_and_elsewhere_the_arguments():
    model = tabular()
    close(ts.wrap(model).predict({**ROWS, "city": ["Oslo", "", "Zürich"]}), native(model, ROWS))

    class Sizes(tf.Module):
        def __call__(self, first, second):
            return tf.constant([[len(first), len(second)]], "float32")

    assert ts.wrap(Sizes()).predict(["abc", "d"]).tolist() == [[3, 1]]


@pytest.mark.parametrize(
    ("make", "X", "message"),
    [
        (classifier, ["tea", None], r"X\[1, 0\] is None"),
        (classifier, np.array([["tea"], [np.nan]], object), r"X\[1, 0\] is nan"),
        (classifier, np.array([[1], [2]]), "takes string, but got int64"),
        (tabular, {**ROWS, "age": TEXTS}, "'age' takes float32, but got string"),
        (lambda: torch.nn.Linear(1, 1), TEXTS, "run on TensorFlow"),
    ],
)
def test_strings_in_a_wrong_place_are_refused(make, X, message):
    with pytest.raises(ts.ShimError, match=message):
        ts.wrap(make()).predict(X)


@every_route
@pytest.mark.parametrize("case", CASES)
def test_what_was_adapted_replaces_that_of_the_instance(case, route):
    make, make_other, X = CASES[case]
    model, target = make(), ts.wrap(make_other())
    if case != "not adapted":
        target.predict(X)  # Its graph has the old tables.
    close(route(ts.wrap(model), target).predict(X), native(model, X))


@pytest.mark.parametrize("case", ["ids", "tf-idf", "padded tf-idf", "columns"])
def test_it_is_in_copies_pickles_and_empty_slots_and_keras_can_save_it(case, tmp_path):
    make, _, X = CASES[case]
    model = make()
    layer, data = ts.wrap(model), ts.wrap(model).to_bytes()
    filled = ts.wrap(None).from_bytes(data)
    for other in (layer.copy(), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), filled):
        close(other.predict(X), native(model, X))
    if case in ("ids", "tf-idf"):  # Keras's own files lose the padding, and a last word of "".
        filled.shims[0].module.save(tmp_path / "m.keras")
        close(native(ts.load_keras(tmp_path / "m.keras"), X), native(model, X))


def test_keras_saves_the_loaded_vocabulary_and_not_the_constructors(tmp_path):
    model, target = classifier(), classifier([], vocabulary=["a", "b"])
    ts.wrap(target).from_bytes(ts.wrap(model).to_bytes())
    target.save(tmp_path / "m.keras")
    close(native(keras.saving.load_model(tmp_path / "m.keras"), TEXTS), native(model, TEXTS))


def test_bytes_of_the_first_release_keep_the_instances_vocabulary_and_say_so():
    model, target = classifier(), ts.wrap(classifier())
    data = without_record(ts.wrap(model), extra=None)
    with pytest.warns(UserWarning, match="kept its own 'vocabulary.0'"):
        target.shims[0].from_bytes(data)
    close(target.predict(TEXTS), native(model, TEXTS))


def test_a_saved_vocabulary_is_never_taken_for_a_path(tmp_path):
    (tmp_path / "words").write_text("secret\n")
    layer = ts.wrap(classifier())
    assert "vocabulary.0" in container.loads(layer.shims[0].to_bytes(), "shim").meta["extra"]
    data = without_record(layer, extra={"vocabulary.0": str(tmp_path / "words")})
    with pytest.raises(ts.LoadError, match="not a list"):
        layer.shims[0].from_bytes(data)


def test_a_pipeline_of_texts_trains_exports_and_is_wrapped_again(tmp_path):
    texts = TEXTS[:, 0].tolist()
    model = chain(ts.wrap(classifier(output_sequence_length=4)), Softmax(2)).initialize(texts)
    model.begin_update(texts)[1](np.ones((3, 2), "float32"))
    model.finish_update(Adam())
    signature = ts.export(model, tmp_path / "saved", texts)
    assert [(x.dtype, x.shape) for x in signature.user_input_specs] == [("string", ("batch", 1))]
    (found,) = load(tmp_path / "saved")(
        {signature.user_inputs[0]: np.array(OTHER)[:, None]}
    ).values()
    close(found, model.predict(OTHER))
    close(ts.wrap(tf.saved_model.load(tmp_path / "saved")).predict(OTHER), model.predict(OTHER))


@pytest.mark.parametrize("format", ["onnx", "saved_model"])
def test_lookups_and_statistics_of_columns_export(format, tmp_path):
    inputs = {"city": keras.Input((1,), dtype="string"), "age": keras.Input((1,))}
    cities = L.StringLookup(vocabulary=["Zürich", "", "Oslo"])(inputs["city"])
    ages = L.Normalization(mean=30, variance=9)(inputs["age"])
    model = keras.Model(inputs, L.Flatten()(L.Embedding(4, 2)(cities)) * ages)
    X = {"city": ["Oslo", "Rome", "", "Zürich"], "age": np.arange(4.0)[:, None]}
    ts.export(model, path := tmp_path / ("m.onnx" if format == "onnx" else "m"), X)
    loaded = ts.wrap(path if format == "onnx" else tf.saved_model.load(path))
    X = {name: column[::-1][:3] for name, column in X.items()}
    close(loaded.predict(X), ts.wrap(model).predict(X))
