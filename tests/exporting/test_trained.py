"""Trained models give the same predictions from both artifacts."""

import csv
import importlib

import numpy
import pytest

from tests.manual import ROOT, run_code
from thinc_shims.cli import main

from .artifacts import load

TEXTS = {
    "card": ["My card has not arrived", "Where is the new card that I ordered last week?"],
    "rate": ["What is today's exchange rate?", "Rates"],
    "pin": ["I forgot my PIN", "How do I change the PIN at a cash machine when I am abroad?"],
}


def test_the_demo_shows_that_both_artifacts_agree(capsys, tmp_path):
    assert main(["demo", "--epochs", "1", "--export", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out.count("Same prediction for 450 of 450 digits") == 2
    assert sorted(x.name for x in (tmp_path / "out").iterdir()) == ["digits.onnx", "saved_model"]


@pytest.mark.slow
def test_the_fine_tuned_minilm_classifier_predicts_alike_from_both_artifacts(tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.syspath_prepend(ROOT / "examples")
    finetune, name = importlib.import_module("finetune"), "sentence-transformers/all-MiniLM-L6-v2"
    rows = [(text, label) for label, texts in TEXTS.items() for text in texts]
    with (data := tmp_path / "data.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("text", "category"), *rows])
    folders = ["--output", str(tmp_path), "--export", str(tmp_path)]
    finetune.main([str(data), str(data), "--epochs", "10", *folders])

    model = finetune.make_model(name, len(TEXTS)).from_disk(tmp_path / "model.bin")
    tokenizer = AutoTokenizer.from_pretrained(name)
    runs = [load(tmp_path / each) for each in ("saved_model", "model.onnx")]
    for texts in ([text for text, _ in rows], ["Hi"], ["My card. " * 40, "PIN"]):
        X = tokenizer(texts, padding=True, return_tensors="np")
        expected = model.predict(X)
        for run in runs:
            (found,) = run(dict(X)).values()
            numpy.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
            assert found.argmax(1).tolist() == expected.argmax(1).tolist()


@pytest.mark.slow
def test_the_code_in_the_page_on_pretrained_models_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_code("docs/pretrained.md")
    (found,) = load(tmp_path / "classifier.onnx")(dict(page.X)).values()
    numpy.testing.assert_allclose(found, page.model.predict(page.X), rtol=0, atol=1e-4)
