import argparse
import json
import subprocess
import sys

import numpy as np
import pytest
import srsly
import torch
from thinc.api import Linear, PyTorchWrapper, Shim, chain

from tests.data import SHARED_DATA, needs_shared_data
from tests.storage.files import flipped
from thinc_shims.cli import inspect
from thinc_shims.errors import LoadError
from thinc_shims.storage import container

RECIPE = {"kind": "recipe", "name": "net.v1", "args": [], "kwargs": {"width": 300}}
META = {"framework": "tensorflow", "class": "Net", "architecture": RECIPE, "frozen": []}
SHIM = container.dumps("shim", META, {"w": np.ones((2, 300), "float32")}, {"head": "w"})


@pytest.fixture
def run(tmp_path, capsys):
    def run(data, *options):
        (tmp_path / "saved").write_bytes(data)
        parser = argparse.ArgumentParser()
        inspect.add_arguments(parser)
        status = inspect.run(parser.parse_args([str(tmp_path / "saved"), *options]))
        output = capsys.readouterr().out
        return status, json.loads(output) if options else output

    return run


def whole_model(payload):
    class Saved(Shim):
        def to_bytes(self):
            return payload

    linear = Linear(3, 2).initialize()
    linear.shims.append(Saved(None))
    return chain(linear, PyTorchWrapper(torch.nn.Linear(3, 1))).to_bytes()


def test_a_shim_is_described(run):
    status, text = run(SHIM)
    assert status == 0
    assert [line.strip() for line in text.splitlines()[1:]] == [
        "checksum: ok",
        "version: 1",
        "kind: shim",
        "framework: tensorflow",
        "class: Net",
        'recipe: net.v1 kwargs={"width": 300}',
        "tensors: 1, 2.4 kB",
        "w  float32  (2, 300)  2.4 kB",
        "tied: head = w",
    ]


def test_a_whole_model_is_described(run):
    status, report = run(whole_model(SHIM), "--json")
    _, linear, wrapper = report["layers"]
    assert status == 0
    assert linear["dims"] == {"nO": 3, "nI": 2}
    assert linear["tensors"][0] == {"name": "W", "dtype": "float32", "shape": [3, 2], "bytes": 24}
    assert linear["shims"] == [run(SHIM, "--json")[1]]
    assert linear["shims"][0]["architecture"] == RECIPE
    assert wrapper["shims"][0]["format"] == "thinc-pytorch"
    text = run(whole_model(SHIM))[1]
    assert "layer 1: linear (nO=3, nI=2)" in text
    assert "older format, from Thinc's PyTorchShim" in text


@needs_shared_data
@pytest.mark.parametrize("name", ["thinc_sequential.bin", "thinc_subclass.bin"])
def test_older_keras_shims_are_described(run, name):
    status, text = run((SHARED_DATA / "keras2" / name).read_bytes())
    assert status == 0
    assert "Thinc's TensorFlowShim" in text
    assert "(4, 6)" in text


@pytest.mark.parametrize("package", [bytes, whole_model])
def test_damage_is_reported_and_fails(run, package):
    data = package(flipped(SHIM, 9000))
    status, text = run(data)
    assert status == 1
    assert "checksum: damaged" in text
    assert run(data, "--json")[0] == 1


def test_a_shim_with_a_damaged_magic_fails(run):
    status, text = run(whole_model(flipped(SHIM, 20)))
    assert status == 1
    assert "unknown format" in text


@pytest.mark.parametrize(
    "message",
    [3, {"nodes": 3}, {"nodes": [{"name": "a", "dims": {}}], "params": [{"W": 1}], "shims": [[]]}],
)
def test_other_files_are_refused(run, message):
    with pytest.raises(LoadError):
        run(srsly.msgpack_dumps(message))


def test_control_characters_are_escaped(run):
    name = "a\x1b[2J\x9b\r\n\x7f\u202e\ud800"
    meta = {"class": name, "architecture": {"kind": "recipe", "name": name}}
    data = container.dumps(name, meta, {name: np.ones(1)}, {name * 2: name})
    text = run(data)[1]
    assert text.count(r"a\x1b[2J\x9b\r\n\x7f\u202e\ud800") == 7
    assert text.replace("\n", "").isprintable()
    assert run(data, "--json")[1]["class"] == name


def test_no_framework_is_imported(tmp_path):
    (tmp_path / "saved").write_bytes(whole_model(SHIM))
    code = (
        "import argparse, sys; from thinc_shims.cli import inspect;"
        "assert inspect.run(argparse.Namespace(file=sys.argv[1], json=False)) == 0;"
        "assert not {'tensorflow', 'keras', 'torch', 'thinc'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "saved"], check=True)
