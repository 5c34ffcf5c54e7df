"""Installs into clean environments outside the checkout. `make test-install` runs these."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import spacy

from tests.manual import ROOT
from tests.serving.pipelines import curated, initialized
from tests.spacy import corpus
from tests.spacy.tiny_models import PEERS, write_model
from thinc_shims import cli

pytestmark = pytest.mark.install

FRAMEWORKS = {"torch", "tensorflow", "keras", "jax", "paddle"}
CORE = "conformance layers optimizers registry storage checkpoint/test_checkpoint.py test_golden.py"

# Trains `make()` and loads it again, with nothing imported that its extra doesn't bring.
SCRIPT = """
import numpy, thinc.api, thinc_shims
{}
X = numpy.random.default_rng(0).normal(size=(16, 4)).astype("float32")
model, adam = make().initialize(X), thinc.api.Adam(0.05)
for _ in range(200):
    Y, backprop = model.begin_update(X)
    backprop(Y - X[:, :2])
    model.finish_update(adam)
assert abs(model.predict(X) - X[:, :2]).max() < 0.1
assert (make().from_bytes(model.to_bytes()).predict(X) == model.predict(X)).all()
"""
KERAS = "import keras; make = lambda: thinc_shims.wrap(keras.layers.Dense(2))"
MODELS = {
    "torch": "import torch; make = lambda: thinc_shims.wrap(torch.nn.Linear(4, 2))",
    "tensorflow": KERAS,
    "jax": "import flax.linen; make = lambda: thinc_shims.wrap(flax.linen.Dense(2))",
    "paddle": "import paddle; make = lambda: thinc_shims.wrap(paddle.nn.Linear(4, 2))",
}


def run(*command, cwd, status=0, **variables):
    own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=own | variables, capture_output=True, text=True)
    assert done.returncode == status, (done.stdout + done.stderr)[-6000:]
    return done.stdout + done.stderr * bool(status)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Of the last commit, so that a file which was never added is missed here too."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    url = "git+" + clone.as_uri().replace("://", "://localhost")  # An older pip needs a host.
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": url}


@pytest.fixture
def install(sources, tmp_path):
    """Installs into a new environment, and gives a function that runs a command of that."""
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)

    def call(program, *arguments, cwd=tmp_path, **options):
        return run(tmp_path / "env" / "bin" / program, *arguments, cwd=cwd, **options)

    def install(extras, source="wheel", thinc=None):
        pins = (ROOT / "constraints.txt").read_text()
        pins = re.sub(r"(?m)^thinc==.*", f"thinc=={thinc}", pins) if thinc else pins
        (tmp_path / "pins.txt").write_text(pins)
        wanted = f"thinc-shims[{extras}] @ {sources[source]}"
        call("pip", "install", "--quiet", "--no-compile", "--constraint", "pins.txt", wanted)
        return call

    yield install
    shutil.rmtree(tmp_path / "env")


def installed(call, **options):
    parts = json.loads(call("thinc-shims", "info", "--json", **options))["parts"]
    return {part["name"] for part in parts if part["installed"]}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_demo_runs(install, source):
    output = install("demo", source)("thinc-shims", "demo")
    assert float(re.search(r"digits: ([\d.]+)%", output)[1]) >= 97


@pytest.mark.parametrize("extra", MODELS)
def test_a_frameworks_extra_works_alone(install, extra):
    call = install(extra)
    call("python", "-c", SCRIPT.format(MODELS[extra]))
    assert installed(call) & FRAMEWORKS == {extra, *["keras"] * (extra == "tensorflow")}


def test_keras_says_what_it_lacks_and_then_runs_on_jax(install):
    call = install("keras")
    assert "KERAS_BACKEND" in call("thinc-shims", "info", status=1)
    assert 'pip install "thinc-shims[demo]"' in call("thinc-shims", "demo", status=1)
    assert 'pip install "thinc-shims[spacy]"' in call("thinc-shims", "train", "a.cfg", status=1)
    install("keras,jax")("python", "-c", SCRIPT.format(KERAS), KERAS_BACKEND="jax")


def test_torch_exports_to_onnx_without_tensorflow(install, tmp_path):
    call = install("torch,export")
    call("python", "-c", SCRIPT.format(MODELS["torch"]) + "thinc_shims.export(model, 'a.onnx', X)")
    assert (tmp_path / "a.onnx").is_file() and "tensorflow" not in installed(call)


TAG = """
import json, spacy, sys
docs = spacy.load(sys.argv[1]).pipe(sys.argv[2:], n_process=2)
print(json.dumps([doc.to_json() for doc in docs]))
"""


def assert_packaged_pipeline_runs(call, pipeline, folder):
    """Build its wheel here, install that there with its requirements, and run it offline."""
    (packages := folder / f"{pipeline.name}_package").mkdir()
    options = ["--name", pipeline.name, "--build", "wheel"]
    run(sys.executable, "-m", "spacy", "package", pipeline, packages, *options, cwd=folder)
    (wheel,) = packages.glob("*/dist/*.whl")
    call("pip", "install", "--quiet", "--no-compile", "--constraint", "pins.txt", wheel)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "no cache")}
    found = call("python", "-c", TAG, f"en_{pipeline.name}", *corpus.TEXTS, **offline)
    assert json.loads(found) == [doc.to_json() for doc in spacy.load(pipeline).pipe(corpus.TEXTS)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The example's tagger and parser, from the stock command. Their pretrained model is gone."""
    folder = tmp_path_factory.mktemp("trained")
    data = corpus.write(folder / "tiny.spacy", spacy.blank("en").vocab)
    name = write_model("bert", folder / "bert", intermediate_size=64)
    flags = [f"--paths.train={data}", f"--paths.dev={data}", "--training.max_steps=30"]
    flags += ["--training.eval_frequency=30", f"--components.tok2vec.model.name={name}"]
    config = ROOT / "examples" / "spacy" / "transformer.cfg"
    run(sys.executable, "-m", "spacy", "train", config, "-o", folder, *flags, cwd=folder)
    shutil.rmtree(name)
    return (folder / "model-last").rename(folder / "tagger")


def test_a_packaged_transformer_brings_what_it_needs(install, trained, tmp_path):
    assert_packaged_pipeline_runs(install("spacy"), trained, tmp_path)


def test_packaged_exports_run_with_serve_alone(install, trained, tmp_path, monkeypatch):
    call = install("serve")
    monkeypatch.syspath_prepend(PEERS)
    initialized(curated()).to_disk(tmp_path / "live")
    for source, name in [(trained, "ours"), (tmp_path / "live", "curated")]:
        assert cli.main(["export", str(source), str(tmp_path / name)]) == 0
        assert_packaged_pipeline_runs(call, tmp_path / name, tmp_path)
    found = {each["name"] for each in json.loads(call("pip", "list", "--format=json"))}
    assert found.isdisjoint({*FRAMEWORKS, "paddlepaddle", "transformers", "curated-transformers"})


def test_the_core_suite_passes_on_thinc_8_3(install, clone):
    call = install("dev", thinc="8.3.*")
    assert call("python", "-c", "import thinc; print(thinc.__version__)").startswith("8.3.")
    paths = [f"tests/{path}" for path in CORE.split()]
    call("pytest", "-q", "-n", "2", "--dist", "loadfile", *paths, cwd=clone, OMP_NUM_THREADS="1")
