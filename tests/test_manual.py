import keras
import pytest

from tests.kits import torch_kit
from tests.manual import run_code
from tests.reference import close, random
from thinc_shims import parameters, wrap, wrap_sequences


@pytest.mark.parametrize("page", ["wrapping", "saving", "sequences", "migrating", "gpu"])
def test_the_code_in_a_page_runs(page):
    assert run_code(f"docs/{page}.md").__dict__.keys() & {"model", "PyTorchWrapper"}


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


def test_the_encoder_in_the_spacy_page_ignores_the_padding():
    model = wrap_sequences(run_code("docs/spacy.md").Attention(8))
    close(model.predict([random(2, 8), random(5, 8)])[0], model.predict([random(2, 8)])[0])
