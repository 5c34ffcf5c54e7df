"""JSON, renaming, the table and the diagram."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy
import pytest
import torch
from thinc.types import ArgsKwargs
from torch import nn

from tests.manual import ROOT, run_code
from tests.signatures.helpers import floats
from thinc_shims import LoadError, ShimError, signature, wrap_sequences
from thinc_shims.signatures.signature import Signature

GOLDEN = Path(__file__).with_name("version1.json")


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
        self.last.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.scale = torch.ones(2)

    def forward(self, x, options, *, shift):
        self.calls += 1
        y = self.last(nn.functional.dropout(self.first(x.relu_()))) * self.scale + shift
        return {"loss": y.sum(), "scores": [y, None], "other": range(options[1])}


def example():
    return ArgsKwargs((floats(3, 2), {1: 4, "limit": float("inf")}), {"shift": floats(3, 2)})


@pytest.fixture(scope="module")
def found():
    dims = dict.fromkeys(("x", "shift"), ("batch", 2))
    return signature(Everything(), example(), dims=dims, training=True)


@pytest.fixture(scope="module")
def over_sequences():
    return signature(wrap_sequences(nn.Linear(2, 1)), [floats(2, 2), floats(1, 2)])


def test_version_1_is_read_and_written_as_it_was_stored(found, over_sequences):
    for data, expected in zip(json.loads(GOLDEN.read_text()), (found, over_sequences), strict=True):
        loaded = Signature.from_json(json.dumps(data))
        assert loaded == expected
        assert json.loads(expected.to_json()) == data
    assert len({spec.kind for spec in found.input_specs + found.output_specs}) == 11


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_loads(found, encoding):
    text = json.dumps(json.loads(found.to_json()), indent=1).replace("\n", "\r\n")
    assert (
        Signature.from_json(text.encode(encoding)) == Signature.from_json("\ufeff" + text) == found
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(version=2), "version 2.*--upgrade"),
        (lambda x: x.update(version="1"), "damaged"),
        (lambda x: x.update(format="other"), "not a signature"),
        (lambda x: x.pop("outputs"), "'outputs' is missing"),
        (lambda x: x["inputs"].pop(), "damaged"),
        (lambda x: x["inputs"].append(x["inputs"][0]), "one name"),
        (lambda x: x["inputs"][0].update(kind="loss"), "damaged"),
        (lambda x: x["inputs"][0].update(shape=[-1]), "negative"),
        (lambda x: x["inputs"][0].update(shape="22"), "wrong type"),
        (lambda x: x.update(output_structure={"$": "array", "index": 5}), "each output once"),
        (lambda x: x.update(output_structure={"$": "pickle"}), "unknown"),
    ],
)
def test_newer_and_damaged_json_is_refused(found, change, message):
    data = json.loads(found.to_json())
    change(data)
    with pytest.raises(LoadError, match=message):
        Signature.from_json(json.dumps(data))


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000, b"\xff", GOLDEN], ids=range(6))
def test_what_is_not_a_signature_is_refused(text):
    with pytest.raises(LoadError):
        Signature.from_json(text)


def test_renaming_follows_into_every_view(found):
    renamed = found.rename({"x": "shift", "shift": "x"}, loss="cost", p_first_weight="W")
    assert (renamed.user_inputs, found.user_inputs) == (("shift", "x"), ("x", "shift"))
    assert list(renamed.user_inputs_to_mutate.values()) == ["shift"]
    assert list(renamed.backward_signature.gradients_to_user_inputs.values()) == ["shift", "x"]
    assert renamed.backward_signature.loss_output == "cost"
    assert renamed.inputs_to_parameters["W"] == "first.weight"
    assert Signature.from_json(renamed.to_json()) == renamed


@pytest.mark.parametrize(
    ("names", "message"),
    [({"y": "z"}, "nothing has"), ({"x": "loss"}, "Two arrays"), ({"x": "1/2"}, "can't be a name")],
)
def test_a_bad_name_is_refused(found, names, message):
    with pytest.raises(ShimError, match=message):
        found.rename(names)


def test_flat_inputs_follow_the_signatures_order_and_must_fit_it():
    X = {"input1": floats(2, 3), "input2": floats(2, 4)}
    found = signature(nn.Bilinear(3, 4, 1), X)
    numpy.testing.assert_equal(found.flatten_inputs(dict(reversed(X.items()))), list(X.values()))
    for other, message in [
        ({"input1": X["input1"]}, "the signature has a dict"),
        (X | {"input2": floats(2, 5)}, r"X\['input2'\] is float32 \(2, 5\)"),
        (X | {"input2": X["input2"] * 1j}, "complex64"),
    ]:
        with pytest.raises(ShimError, match=message):
            found.flatten_inputs(other)


def test_the_table_has_a_row_for_each_array(found):
    rows = [" ".join(line.split()) for line in str(found).splitlines()]
    assert len(rows) == 4 + len(found.input_specs + found.output_specs)
    assert "parameter p_first_weight first.weight float32 (2, 2) tied to last.weight" in rows
    assert "buffer b_calls calls float32 () not saved" in rows
    assert "gradient_to_input d_x X[0] float32 (batch, 2)" in rows


def test_users_names_stay_text_in_the_diagram_and_the_table():
    name = '<script>"&\n\x1b'
    module = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    module.register_buffer(name, torch.ones(1))
    found = signature(module, floats(1, 2))
    page = ElementTree.fromstring(found._repr_html_())
    assert "script" not in {element.tag for element in page.iter()}
    labels = [element.text for element in page.iter("text")]
    assert {'buffer: <script>"&\\n\\x1b', "parameter: 8 arrays", "float32 (batch, 2)"} <= set(
        labels
    )
    assert len(list(page.iter("tr"))) == 12
    assert "http" not in found._repr_html_() and "\x1b" not in str(found)


def test_the_manual_runs_and_shows_the_real_table():
    page = run_code("docs/signature.md")
    assert str(page.found) in (ROOT / "docs/signature.md").read_text("utf-8")
