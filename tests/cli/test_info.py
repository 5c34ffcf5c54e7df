import json
import sys
from importlib import metadata

import pytest

from thinc_shims.cli import info, main


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of packages that are found before the real ones."""
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def parts(monkeypatch, capsys, *extras):
    monkeypatch.setattr(info, "_PARTS", {extra: info._PARTS[extra] for extra in extras})
    status = main(["info", "--json"])
    return status, {row["name"]: row for row in json.loads(capsys.readouterr().out)["parts"]}


def distribution(site, name, version, entry_points=""):
    (folder := site / f"{name}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (folder / "entry_points.txt").write_text(entry_points)


@pytest.mark.slow
def test_the_whole_installation_is_sound(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    for name in ("thinc", "torch", "tensorflow", "keras", "jax", "paddlepaddle", "spacy", "onnx"):
        assert metadata.version(name) in output


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("raise OSError('libgomp.so.1 is missing')", "OSError: libgomp.so.1 is missing"),
        ("import os; os._exit(9)", "It ended the process with status 9."),
    ],
)
def test_a_broken_framework_is_named_with_its_cause(site, monkeypatch, capsys, code, problem):
    (site / "paddle.py").write_text(code)
    status, rows = parts(monkeypatch, capsys, "paddle")
    assert status == 1 and [x.strip() for x in rows["paddle"]["problems"]] == [problem]


def test_a_version_that_is_too_old_is_a_problem(site, monkeypatch, capsys):
    (site / "spacy.py").write_text("__version__ = '3.1.0'")
    distribution(site, "spacy", "3.1.0")
    status, rows = parts(monkeypatch, capsys, "spacy")
    assert (status, rows["spacy"]["version"]) == (1, "3.1.0")
    assert rows["spacy"]["problems"] == ["spacy is 3.1.0, and >=3.8.21 is needed."]


def test_an_absent_framework_gets_its_command_and_is_no_failure(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "paddle", None)
    status, rows = parts(monkeypatch, capsys, "paddle")
    assert (status, rows["paddle"]["details"]) == (0, ['pip install "thinc-shims[paddle]"'])


def test_the_backends_of_other_packages_are_tried(site, monkeypatch, capsys):
    (site / "toy.py").write_text("class Toy: pass")
    distribution(site, "toy", "1", "[thinc_shims_backends]\ngood = toy:Toy\nbad = gone:Toy\n")
    status, rows = parts(monkeypatch, capsys)
    assert status == 1 and rows["backend good"]["details"] == ["toy.Toy"]
    assert "No module named 'gone'" in rows["backend bad"]["problems"][0]
