import sys

import keras
import numpy
import pytest
import tensorflow as tf
import torch
from thinc.api import Linear, Model, chain, noop

from thinc_shims import (
    ExportArchive,
    MissingFrameworkError,
    ShimError,
    export,
    registry,
    signature,
    wrap,
)
from thinc_shims.exporting import onnx_file

from .artifacts import FORMATS, assert_exports
from .covered import floats, rows, steps

X = rows(3, 0)


def layer(name, function):
    return Model(name, lambda _, X, is_train: (function(X), None))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_layer_without_a_rule_is_refused_with_its_path_whatever_its_name(tmp_path):
    model = chain(noop(), chain(noop(), layer("relu", numpy.sin)))
    with pytest.raises(ShimError, match=r"'relu' at path '1/1'.*export_rules.register\('relu'\)"):
        export(model, tmp_path / "new" / "m.onnx", X)
    assert not contents(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_that_is_wrong_only_for_one_row_leaves_the_earlier_export(format, tmp_path):
    registry.export_rules.register("odd")(lambda graph, layer, X: X)
    export(Linear(2, 4).initialize(), tmp_path / "m", X, format)
    before = contents(tmp_path)
    for path in (tmp_path / "m", tmp_path / "new" / "m"):
        with pytest.raises(ShimError, match=r"shape \(1, 4\).*differs"):
            export(layer("odd", lambda X: X + (len(X) == 1)), path, X, format)
    assert contents(tmp_path) == before
    export(Linear(3, 4).initialize(), tmp_path / "m", X, format)
    assert contents(tmp_path) != before and contents(tmp_path).keys() == before.keys()


@pytest.mark.parametrize(
    ("format", "function", "named"),
    [
        ("onnx", tf.math.lgamma, "Lgamma"),
        ("saved_model", lambda X: tf.numpy_function(numpy.sin, [X], "float32"), "calls Python"),
    ],
)
def test_an_operator_that_the_format_lacks_is_refused(format, function, named, tmp_path):
    model = chain(noop(), wrap(keras.layers.Lambda(function, output_shape=(4,))))
    with pytest.raises(ShimError, match=f"at path '1'.*{named}"):
        export(model.initialize(X), tmp_path / "m", abs(X), format)


def test_a_branch_on_a_length_far_from_the_examples_is_refused(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, X):
            return X * 2 if X.shape[1] > 300 else X + 1

    with pytest.raises(ShimError, match=r"Branching.*301"):
        export(Branching(), tmp_path / "m.onnx", steps(2, 3))


def test_a_model_that_keeps_state_is_refused_and_keeps_the_state_it_had(tmp_path):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, X):
            self.calls += 1
            return X * self.calls

    with pytest.raises(ShimError, match="changes 'calls'"):
        export(module := Counting(), tmp_path / "m.onnx", X)
    assert module.calls.item() == 0


def test_an_unbuilt_model_and_custom_converters_are_refused(tmp_path):
    with pytest.raises(ShimError, match="Initialize or load it first"):
        export(dense := keras.layers.Dense(2), tmp_path / "m", X)
    assert not dense.built
    model = wrap(dense, convert_outputs=lambda _, Y, is_train: (Y.numpy(), None)).initialize(X)
    with pytest.raises(ShimError, match="convert_outputs is Python code"):
        export(model, tmp_path / "m", X)


def test_an_image_size_that_cant_stay_dynamic_is_fixed_with_a_warning(tmp_path):
    class Scaled(keras.Layer):
        def call(self, X):
            return X / X.shape[1]

    with pytest.warns(UserWarning, match="only the example's height and width"):
        assert_exports(wrap(Scaled()).initialize(floats(2, 5, 6, 1)), images, tmp_path, "onnx")
    with pytest.raises(ShimError, match="Scaled"):
        export(Scaled(), tmp_path / "m", images(2, 0), signature=signature(Scaled(), images(2, 0)))


def images(batch, _):
    return floats(batch, 5, 6, 1)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (".", {}, "holds 'notes.txt'"),
        (".", {"format": "onnx"}, "is a folder"),
        ("notes.txt", {}, "is a file"),
        ("notes.txt/m", {}, "not a folder"),
        ("m", {"format": "tflite"}, "'saved_model' or 'onnx'"),
        ("m", {"tolerance": float("nan")}, "tolerance"),
        ("m", {"signature": "serve"}, "Make one with"),
    ],
)
def test_bad_arguments_change_nothing(path, options, message, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ShimError, match=message):
        export(Linear(2, 4).initialize(), tmp_path / path, X, **options)
    assert contents(tmp_path) == before


def test_an_archive_refuses_bad_names_and_specs(tmp_path):
    archive, model = ExportArchive(), Linear(2, 4).initialize()
    with pytest.raises(ShimError, match="no endpoint"):
        archive.write_out(tmp_path)
    archive.track_and_add_endpoint("serve", model, X)
    for name in ("serve", "variables", "../up", "", None):
        with pytest.raises(ShimError, match="name"):
            archive.track_and_add_endpoint(name, model, X)
    with pytest.raises(ShimError, match="no shape"):
        archive.track_and_add_endpoint("other", model, tf.TensorSpec(None))


def test_weights_too_large_for_one_file_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_ONNX_BYTES", 39)
    with pytest.raises(ShimError, match="take 40 bytes"):
        export(Linear(2, 4).initialize(), tmp_path / "m.onnx", X)


def test_a_missing_exporter_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(MissingFrameworkError, match=r"thinc-shims\[export\]"):
        export(wrap(keras.layers.Dense(2)).initialize(X), tmp_path / "m.onnx", X)
