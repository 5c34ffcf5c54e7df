import json
import subprocess
import sys

import keras
import numpy
import onnx
import paddle
import pytest
import tensorflow as tf
import torch
from flax import nnx
from thinc.api import Linear, Relu, Softmax, chain, glorot_uniform_init, with_array

from thinc_shims import (
    ExportArchive,
    export,
    gradients,
    parameters,
    registry,
    signature,
    wrap,
    wrap_sequences,
)

from .artifacts import assert_exports, load, padded
from .covered import floats, items, rows

FINE_TUNE = """
import json, sys
for name in ("thinc_shims", "thinc", "torch", "jax", "flax", "paddle", "onnx"):
    sys.modules[name] = None
import tensorflow as tf
model, X = tf.saved_model.load(sys.argv[1]), tf.constant(json.loads(sys.argv[2]))
with tf.GradientTape() as tape:
    before = tf.reduce_sum(model.serve(X)[:, 0])
found = tape.gradient(before, model.trainable_variables)
for variable, gradient in zip(model.trainable_variables, found):
    variable.assign_sub(0.01 * gradient)
after = tf.reduce_sum(model.serve(X)[:, 0])
print(json.dumps([float(before), float(after), [x.numpy().tolist() for x in found]]))
"""


@pytest.fixture(scope="module")
def mixed():
    return chain(
        wrap(torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Dropout(), torch.nn.Tanh())),
        wrap(keras.layers.Dense(6, "gelu")),
        wrap(nnx.Linear(6, 7, rngs=nnx.Rngs(0))),
        wrap(paddle.nn.Linear(7, 8)),
        Relu(9, normalize=True),
        Softmax(3, init_W=glorot_uniform_init),
    ).initialize(rows(2, 0))


def test_a_chain_of_four_frameworks_is_one_onnx_file(mixed, tmp_path):
    before = mixed.to_bytes()
    path = assert_exports(mixed, rows, tmp_path, "onnx")
    (stored,) = onnx.load(path).metadata_props
    assert (stored.key, stored.value) == (
        "thinc_shims.signature",
        signature(mixed, rows(2, 0)).to_json(),
    )
    assert mixed.to_bytes() == before
    assert b"site-packages" not in path.read_bytes()


@pytest.mark.processes
def test_a_chain_of_four_frameworks_fine_tunes_with_tensorflow_alone(mixed, tmp_path):
    path, X = assert_exports(mixed, rows, tmp_path, "saved_model"), rows(5, 0)
    assert json.loads((path / "assets.extra/serve.signature.json").read_text())
    command = [sys.executable, "-c", FINE_TUNE, str(path), json.dumps(X.tolist())]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    before, after, found = json.loads(done.stdout)
    assert after < before

    model = mixed.copy()
    model.layers[0].shims[0].module[1].p = 0
    Y, backprop = model.begin_update(X)
    backprop(_d_logits(Y))
    expected = gradients(model).values()
    assert len(found) == len(expected)
    for wanted in expected:
        assert any(
            numpy.shape(each) == wanted.shape and numpy.allclose(each, wanted, atol=1e-4)
            for each in found
        )


def _d_logits(Y):
    """Thinc's Softmax takes the gradient of its logits. This is that of the first probability."""
    return Y[:, :1] * (numpy.eye(3, dtype="float32")[0] - Y)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)

    def forward(self, left, right):
        return {"sum": self.first(left) + self.second(right), "best": left.argmax(1)}


def test_endpoints_share_weights_and_a_bare_module_is_left_as_it_was(tmp_path):
    module, left, right = Tied(), rows(3, 0), rows(3, 0)
    module.first.weight.grad = pending = torch.ones(4, 4)
    head = Linear(2, 4).initialize()
    archive = ExportArchive()
    specs = [tf.TensorSpec([None, 4], name=name) for name in ("a", "b")]
    archive.track_and_add_endpoint("both", module, specs)
    archive.track_and_add_endpoint("head", head, signature(head, left))
    archive.track_and_add_endpoint("again", chain(head, Relu(2, 2).initialize()), left)
    with torch.no_grad():
        module.second.bias += 1
    archive.write_out(tmp_path / "a b" / "1")
    assert module.training and module.first.weight.grad is pending

    loaded = tf.saved_model.load(str(tmp_path / "a b" / "1"))
    assert (len(loaded.trainable_variables), len(loaded.non_trainable_variables)) == (6, 1)
    expected = module(torch.from_numpy(left), torch.from_numpy(right))
    for found in (loaded.both(left, right), loaded.signatures["serving_default"](a=left, b=right)):
        numpy.testing.assert_allclose(found["sum"], expected["sum"].detach(), atol=1e-5)
        numpy.testing.assert_array_equal(found["best"], expected["best"])
    for variable in loaded.variables:
        if variable.shape == (2, 4):
            variable.assign(tf.zeros((2, 4)))
    assert not loaded.head(left).numpy().any() and not loaded.again(left).numpy().any()


def test_a_shared_layer_is_stored_once_and_a_signature_gives_the_names(tmp_path):
    layer, X = Linear(4, 4).initialize(), rows(1, 0)
    model = chain(layer, layer)
    own = signature(model, X).rename(input="features", output="scores")
    assert export(model, tmp_path / "m.onnx", X, signature=own) == own
    assert len(onnx.load(tmp_path / "m.onnx").graph.initializer) == len(parameters(model))
    X = rows(6, 0)
    found = load(tmp_path / "m.onnx")({"features": X})
    numpy.testing.assert_allclose(found["scores"], model.predict(X), atol=1e-5)


def test_the_averages_are_exported_inside_use_params(tmp_path):
    model, X = Linear(2, 4).initialize(), rows(2, 0)
    with model.use_params({(model.id, "W"): numpy.ones((2, 4), "float32")}):
        export(model, tmp_path / "m.onnx", X)
    found = load(tmp_path / "m.onnx")({"input": X})["output"]
    numpy.testing.assert_allclose(found[:, 0], X.sum(1), atol=1e-5)


def test_padding_may_hold_anything_and_an_item_may_be_empty(tmp_path):
    pool = keras.Sequential([keras.layers.Dense(3), keras.layers.GlobalAveragePooling1D()])
    model = chain(with_array(Linear(4, 4)), wrap_sequences(pool)).initialize(items(2, 3))
    archive = ExportArchive()
    specs = [keras.InputSpec("float32", (None, None, 4)), keras.InputSpec("bool", (None, None))]
    archive.track_and_add_endpoint("serve", model, specs)
    archive.write_out(tmp_path)
    X = [floats(3, 4), floats(0, 4), floats(1, 4)]
    data, mask = padded(X)
    data[~mask] = numpy.nan
    loaded = tf.saved_model.load(str(tmp_path))
    found = loaded.serve(data, mask)
    numpy.testing.assert_allclose(found, model.predict(X), atol=1e-5)


def test_a_rule_stands_in_for_custom_converters(tmp_path):
    def convert_outputs(layer, Y, is_train):
        return 2 * Y.numpy(), None

    model = wrap(keras.layers.Dense(2), convert_outputs=convert_outputs).initialize(rows(2, 0))
    model.name = "doubled"
    registry.export_rules.register("doubled")(
        lambda graph, layer, X: graph.op("Mul", graph.module(layer, X), 2.0)
    )
    assert_exports(model, rows, tmp_path, "onnx")


def test_a_lookup_table_is_saved_with_its_layer(tmp_path):
    X = numpy.array([[7, 9], [5, 7]])
    export(keras.layers.IntegerLookup(vocabulary=[7, 5]), tmp_path, X)
    assert tf.saved_model.load(str(tmp_path)).serve(X).numpy().tolist() == [[1, 0], [2, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["saved_model", "onnx"])
@pytest.mark.parametrize("kind", ["script", "program", "tf_module"])
def test_models_in_other_forms_export(kind, format, tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LayerNorm(3))
    if kind == "script":
        module = torch.jit.script(module)
    elif kind == "program":
        shapes = [{0: torch.export.Dim("batch")}]
        module = torch.export.export(module, (torch.ones(2, 4),), dynamic_shapes=shapes)
    else:
        module = type("Dense", (tf.Module,), {"__call__": lambda self, X: X @ self.W})()
        module.W = tf.Variable(floats(4, 3))
    path = assert_exports(wrap(module), rows, tmp_path, format)
    if format == "saved_model":
        loaded = tf.saved_model.load(str(path))
        assert len(loaded.trainable_variables) == len(parameters(wrap(module)))
        assert_exports(wrap(loaded), rows, tmp_path / "again", format)
