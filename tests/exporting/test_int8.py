import collections
import logging
import re

import keras
import numpy
import onnx
import paddle
import pytest
import torch
from flax import nnx
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from thinc.api import HashEmbed, Linear, Maxout, chain
from torch import nn

from tests.frameworks.onnx.graphs import parsed
from tests.reference import close, random
from thinc_shims import ShimError, export, wrap
from thinc_shims.exporting.onnx_weights import expose_weights
from thinc_shims.exporting.quantizing import quantize

WIDTH = 64
IDS = numpy.random.default_rng(0).integers(100, size=(3, 7))


def in_torch():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)
    return wrap(nn.Sequential(nn.Embedding(100, WIDTH), layer))


def in_keras():
    ids = keras.Input((None,), dtype="int32")
    X = keras.layers.Embedding(100, WIDTH)(ids)
    X = keras.layers.MultiHeadAttention(2, WIDTH // 2)(X, X)
    return wrap(keras.Model(ids, keras.layers.Dense(WIDTH)(X)))


def in_jax():
    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
    dense = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
    return wrap(nnx.Sequential(nnx.Embed(100, WIDTH, rngs=rngs), attention, dense))


def in_paddle():
    layer = paddle.nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH)
    return wrap(paddle.nn.Sequential(paddle.nn.Embedding(100, WIDTH), layer))


def in_thinc():
    shared = Linear(WIDTH, WIDTH)
    return chain(HashEmbed(WIDTH, 100, column=0), shared, shared, Maxout(WIDTH, WIDTH))


def large_floats(path):
    graph = onnx.load(path).graph
    constants = [x.t for node in graph.node for x in node.attribute if x.HasField("t")]
    arrays = map(numpy_helper.to_array, (*graph.initializer, *constants))
    return [x.shape for x in arrays if x.dtype.kind == "f" and x.size >= 1024]


def error(found, expected):
    return numpy.linalg.norm(found - expected) / numpy.linalg.norm(expected)


@pytest.mark.parametrize("make", [in_torch, in_keras, in_jax, in_paddle, in_thinc])
def test_all_products_and_tables_are_quantized_by_us_and_by_onnxruntime(make, tmp_path, capsys):
    model, other = make().initialize(IDS), IDS[:0:-1] // 2
    export(model, tmp_path / "float.onnx", IDS)
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "theirs.onnx", reduce_range=True)
    capsys.readouterr()
    export(model, tmp_path / "ours.onnx", IDS, int8=True)
    for path in (tmp_path / "theirs.onnx", tmp_path / "ours.onnx"):
        assert large_floats(path) == []
        assert 0 < (found := error(wrap(path).predict(other), model.predict(other))) < 0.05
    report = re.fullmatch(r"ours.onnx: (.*) MB in int8.* is (.*)%\.\n", capsys.readouterr().out)
    assert float(report[1]) == pytest.approx(path.stat().st_size / 1e6, rel=0.01)
    assert 0.5 < float(report[2]) / 100 / found < 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(100, WIDTH), nn.Conv1d(WIDTH, WIDTH, 1)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, ids):
        X = self.conv(self.table(ids).transpose(1, 2)).transpose(1, 2)
        return self.normed(self.lstm(X)[0]) @ self.table.weight.T


def test_tied_and_derived_weights_are_quantized_and_the_rest_is_named(tmp_path, capsys):
    model, handlers = wrap(Mixed()), list(logging.root.handlers)
    export(model, path := tmp_path / "a.onnx", IDS, int8=True)
    assert capsys.readouterr().out.endswith("Not quantized: 'conv.weight in Conv'.\n")
    assert large_floats(path) == [(WIDTH, WIDTH, 1)] and logging.root.handlers == handlers
    assert error(wrap(path).predict(IDS), model.predict(IDS)) < 0.05


def test_no_cpu_can_saturate(tmp_path):
    model, X = Linear(WIDTH, WIDTH).initialize(), numpy.ones((2, WIDTH), "float32")
    model.set_param("W", numpy.ones((WIDTH, WIDTH), "float32"))
    export(model, path := tmp_path / "a.onnx", X, int8=True)
    weights = [numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer]
    assert 2 * 255 * max(int(abs(x).max()) for x in weights if x.dtype == "int8") < 2**15
    close(wrap(path).predict(X), X * WIDTH)


def with_outliers(kind, seed):
    X = random(40, WIDTH, seed=seed)
    if kind == "rows":
        X[0] *= 200
    return X


@pytest.mark.parametrize("kind", ["rows", "channels"])
def test_outliers_cost_the_other_values_little(kind, tmp_path):
    gain, W = numpy.ones(WIDTH, "float32"), random(WIDTH, WIDTH)
    gain[5], W[5] = 100, W[5] / 100
    first = "Identity(X)" if kind == "rows" else "LayerNormalization(X, G)"
    text = f"g (float[N, 64] X) => (float[N, 64] Y) {{ H = {first} Y = MatMul(H, W) }}"
    onnx.save(model := parsed(text, 20, W=W, G=gain), tmp_path / "a.onnx")
    quantize_dynamic(tmp_path / "a.onnx", tmp_path / "b.onnx", per_channel=True, reduce_range=True)
    ours = quantize(model.SerializeToString(), [with_outliers(kind, 0)]).graph
    X = with_outliers(kind, 1)
    live, plain, tamed = (
        wrap(each).predict(X)[1:]
        for each in (model, tmp_path / "b.onnx", onnx.load_model_from_string(ours))
    )
    assert error(tamed, live) < 0.25 * error(plain, live)


@pytest.mark.parametrize(
    "equation, shape, products",
    [
        ("abc,cde->abde", (4, 5, 6), 1),
        ("abc,ebc->ae", (5, 3, 4), 1),
        ("...c,dc->...d", (5, 4), 1),
        ("abc,cde->aebd", (4, 5, 6), 0),
        ("abc,bcd->abd", (3, 4, 5), 0),
        ("abc,cb->ab", (4, 3), 0),
        ("abc,cd->ad", (4, 5), 0),
    ],
)
def test_an_einsum_becomes_a_matmul_only_where_it_is_one(equation, shape, products):
    X, W = random(2, 3, 4), random(*shape)
    expected = numpy.einsum(equation, X, W)
    output = ",".join(map(str, expected.shape))
    node = f'Y = Einsum<equation="{equation}">(X, W)'
    model = parsed(f"g (float[2,3,4] X) => (float[{output}] Y) {{ {node} }}", W=W)
    expose_weights(model.graph)
    close(wrap(model).predict(X), expected)
    assert collections.Counter(x.op_type for x in model.graph.node)["MatMul"] == products


def test_it_is_for_onnx_alone(tmp_path):
    with pytest.raises(ShimError, match="int8 is for ONNX"):
        export(torch.nn.Linear(4, 2), tmp_path / "model", random(2, 4), int8=True)
    assert not any(tmp_path.iterdir())
