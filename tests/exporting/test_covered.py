"""The tables of docs/exportable.md, and the code of docs/export.md."""

import re

import numpy
import pytest
from thinc import api

from tests.manual import ROOT, run_code
from thinc_shims import parameters, wrap, wrap_sequences
from thinc_shims.exporting.rules import RULES

from . import covered
from .artifacts import FORMATS, assert_exports
from .test_text_layers import LAYERS as TEXT_LAYERS

PAGE = (ROOT / "docs/exportable.md").read_text("utf-8")


def table(first):
    lines = re.search(rf"^\| {first} \|.*?\n\n", PAGE, re.DOTALL | re.MULTILINE)[0].split("\n")
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "| " in line]


HEADER, *ROWS = table("Model")
CLAIMS = [
    (framework.lower(), row[0])
    for row in ROWS
    for framework, cell in zip(HEADER[1:], row[1:], strict=True)
    if cell == "yes"
]
QUICK = {("torch", "`wrap_sequences`", "onnx"), ("jax", "Pooling", "onnx")}


def test_the_table_lists_the_models_that_are_tested():
    frameworks = [name.lower() for name in HEADER[1:]]
    assert set(CLAIMS) == {(name, row) for name in frameworks for row in covered.models_of(name)}


@pytest.mark.parametrize(
    ("framework", "row", "format"),
    [
        pytest.param(*claim, format, marks=() if (*claim, format) in QUICK else pytest.mark.slow)
        for claim in CLAIMS
        for format in FORMATS
    ],
)
def test_what_the_table_lists_exports(framework, row, format, tmp_path):
    cases = covered.models_of(framework)[row]
    for make, inputs in cases[:1] if (framework, row, format) in QUICK else cases:
        model = (wrap_sequences if inputs is covered.items else wrap)(make())
        path = assert_exports(model.initialize(inputs(2, 3)), inputs, tmp_path, format)
        if format == "saved_model":
            assert_trains(path, model)


def assert_trains(path, model):
    """Each weight is a variable, but for those that the output doesn't use, and has a gradient."""
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    held = loaded.trainable_variables
    unused = [name for name in parameters(model) if "pooler" in name]
    assert len(parameters(model)) - len(unused) <= len(held) <= len(parameters(model))
    serve = loaded.signatures["serve"]
    specs = serve.structured_input_signature[1]
    inputs = {
        name: tf.cast(numpy.ones([size or 8 for size in spec.shape]), spec.dtype)
        for name, spec in specs.items()
    }
    with tf.GradientTape() as tape:
        outputs = list(serve(**inputs).values())
    for gradient in tape.gradient(outputs, list(held)):
        assert numpy.isfinite(tf.convert_to_tensor(gradient)).all()


def noisy(model):
    """Thinc starts many weights at zero, which any graph would match."""
    for layer in model.walk():
        for name in layer.param_names:
            layer.set_param(name, covered.floats(*layer.get_param(name).shape) / 2)
    return model


def over_arrays():
    return api.chain(
        api.concatenate(api.Embed(4, 11, column=0), api.Embed(4, 11, column=1, dropout=0.5)),
        api.array_getitem((slice(None), slice(6, 0, -1))),
        api.with_array(api.Maxout(4, 6, normalize=True, dropout=0.5)),
        api.clone(api.residual(api.Gelu(4, 4)), 2),
        api.add(api.Mish(4, 4), api.Relu(4, 4), api.Sigmoid(4, 4)),
        api.noop(),
        api.tuplify(
            api.Softmax(3, 4),
            api.Softmax_v2(3, 4, temperature=2.0),
            api.Softmax_v2(3, 4, normalize_outputs=False),
            api.chain(api.Linear(3, 4), api.softmax_activation(), api.sigmoid_activation()),
        ),
    )


def over_sequences():
    return api.chain(
        api.residual(api.with_array(api.Linear(4, 4))),
        api.concatenate(api.with_array(api.Relu(2, 4)), api.noop()),
        api.list2ragged(),
        api.ragged2list(),
        api.list2ragged(),
        api.concatenate(api.reduce_sum(), api.reduce_mean(), api.reduce_max()),
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("make", "inputs"),
    [(over_arrays, lambda batch, _: covered.ids(batch, 2)), (over_sequences, covered.items)],
)
def test_thincs_layers_export(make, inputs, format, tmp_path):
    model = make()
    for layer in model.walk():
        if layer.param_names:
            layer.initialize()
    assert_exports(noisy(model), inputs, tmp_path, format)


def test_the_table_lists_the_layers_that_have_rules_and_are_tested():
    listed = {name for row in table("Thinc")[1:] for name in re.findall(r"`(\w+)`", row[1])}
    homes = {getattr(api, name).__module__ for name in listed - {"clone"}}
    assert homes == {x.__module__ for x in RULES if x.__module__.startswith("thinc.")}
    makers = (over_arrays, over_sequences, *(make for make, _ in TEXT_LAYERS.values()))
    tested = [layer for make in makers for layer in make().walk()]
    assert homes == {layer._func.__module__ for layer in tested}


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_code("docs/export.md")
    numpy.testing.assert_allclose(page.scores, page.model.predict(page.X), atol=1e-5)
    assert len(page.gradients) == 6
    assert all(gradient is not None for gradient in page.gradients)
