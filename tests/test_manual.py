import ast
import inspect
import re

import keras
import pytest
import thinc.api

import thinc_shims
from tests.kits import torch_kit
from tests.manual import ROOT, run_code
from tests.reference import close, layer_weights, random, train
from thinc_shims import parameters, wrap, wrap_sequences


@pytest.mark.parametrize("page", ["wrapping", "finetuning", "saving", "sequences", "gpu"])
def test_the_code_in_a_page_runs(page):
    assert hasattr(run_code(f"docs/{page}.md"), "model")


def test_changing_the_import_keeps_what_thincs_wrapper_saved_and_learns():
    page, X = run_code("docs/migrating.md"), random(8, 4)
    theirs = thinc.api.PyTorchWrapper(torch_kit.dense(layer_weights(4, 6, 3)))
    ours = page.PyTorchWrapper(torch_kit.dense(layer_weights(4, 6, 3, seed=1)))
    assert not isinstance(ours.shims[0], thinc.api.PyTorchShim)
    close(ours.from_bytes(theirs.to_bytes()).predict(X), theirs.predict(X))
    close(*(train(model, thinc.api.Adam(0.1), 3).predict(X) for model in (ours, theirs)))
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    close(page.TensorFlowWrapper(net).predict(X), net(X))


def test_each_name_in_the_page_on_migrating_takes_the_arguments_of_thincs():
    text = (ROOT / "docs/migrating.md").read_text("utf-8")
    listed = re.search(r"The same goes for (.*?)\. Thinc itself", text, re.DOTALL)[1]
    names = ["PyTorchWrapper", "TensorFlowWrapper", *re.findall(r"`(\w+)`", listed)]
    assert len(names) > 10
    for name in names:
        home = next(x for x in (thinc.api, thinc.layers, thinc.shims) if hasattr(x, name))
        ours, theirs = (inspect.signature(getattr(x, name)).parameters for x in (thinc_shims, home))
        assert list(ours)[: len(theirs)] == list(theirs), name


def test_the_readmes_model_learns_the_digits_that_it_never_saw():
    readme = run_code("README.md")
    guesses = readme.model.predict(readme.X[1400:]).argmax(1)
    assert (guesses == readme.y[1400:]).mean() > 0.9


def test_plain_h5py_reads_a_file_as_the_page_on_formats_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := wrap(torch_kit.Net())).shims[0].to_disk("encoder.h5")
    found = run_code("docs/format.md").weights
    assert (found["first.weight"] == parameters(model)["first.weight"]).all()


def test_the_page_on_keras_files_opens_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (saved := keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])).save("classifier.h5")
    close(run_code("docs/keras-files.md").layer.predict(random(3, 4)), saved(random(3, 4)))


def test_the_page_on_serving_trains_a_head_behind_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_code("docs/serving.md").model.layers[1].get_grad("W").any()


def test_the_encoder_in_the_spacy_page_ignores_the_padding():
    model = wrap_sequences(run_code("docs/spacy.md").Attention(8))
    close(model.predict([random(2, 8), random(5, 8)])[0], model.predict([random(2, 8)])[0])


def test_each_message_in_the_page_on_troubleshooting_is_in_the_source():
    files = (ROOT / "thinc_shims").rglob("*.py")
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    quoted = re.findall(r'^\| "(.+?)" \|', page, re.MULTILINE)
    assert len(quoted) > 20 and [each for each in quoted if each not in texts] == []


def test_the_api_page_has_every_public_function_and_class():
    listed = re.findall(r"::: thinc_shims\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"))
    assert set(thinc_shims.__all__) - set(listed) == {"keras_model_fns", "registry"}
