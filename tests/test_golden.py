"""Files in each version of the format, which every later release must open.

Never write these again. `python -m tests.test_golden` adds only those that are missing.
"""

import importlib
import json
from pathlib import Path

import pytest
import torch
from thinc.api import Adam

import thinc_shims as ts
from tests import kits
from tests.reference import close, layer_weights, random, train
from thinc_shims.spacy.architectures import TokenEncoder
from thinc_shims.storage import container

FOLDER = Path(__file__).parent / "golden"
X = random(3, 4)


def net(name):
    return lambda: ts.wrap(kits.load(name).Net(2, squash=True)), lambda: ts.wrap(None), X


def encoder(name):
    def make():
        return TokenEncoder(f"thinc_shims.{name}CNN.v1", 4, {"width": 4, "depth": 1})

    return make, make, [X]


def scripted():
    # From a string, because a program records the path of each file that it was compiled from.
    holder = torch.nn.Module()
    holder.W = torch.nn.Parameter(torch.tensor(random(4, 2)))
    module = torch.jit._recursive.create_script_module(holder, lambda _: [])
    module.define("def forward(self, X):\n    return (X @ self.W).tanh()\n")
    return module


def own_code(name, make):
    """Describe a case of version 2. `make` takes a module of tests, and a setting to be saved."""

    def model(gain):
        tests = importlib.import_module(f"tests.frameworks.{name}.test_loading")
        return ts.wrap(make(tests, gain))

    return lambda: model(3.0), lambda: model(1.0), X.copy()


def with_callback(gain):
    return importlib.import_module("tests.frameworks.torch.test_loading").with_gain(gain)


# How each was made, what it loads into, and its input.
CASES = {
    **{name: net(name) for name in ("torch", "keras", "jax", "paddle")},
    **{f"encoder_{name.lower()}": encoder(name) for name in ("Torch", "Keras", "Jax", "Paddle")},
    "keras_config": (
        lambda: ts.wrap(kits.load("keras").dense(layer_weights(4, 2, 3))),
        lambda: ts.wrap(None),
        X,
    ),
    "torchscript": (
        lambda: ts.TorchScriptWrapper_v1(scripted()),
        ts.TorchScriptWrapper_v1,
        X,
    ),
    "hooks_torch": own_code("torch", lambda tests, gain: tests.Packed(gain)),
    "hooks_quantized": own_code("torch", lambda tests, _: tests.quantized(torch.nn.Linear(4, 3))),
    "hooks_keras": own_code("keras", lambda tests, gain: tests.sequential(tests.Stored(gain))),
    "hooks_paddle": own_code("paddle", lambda tests, gain: tests.Scaled(gain)),
}


def outputs(model, given):
    Y = model.predict(given)
    return (Y[0] if isinstance(Y, list) else Y).tolist()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", CASES)
def test_a_golden_file_gives_its_recorded_output(name):
    make, target, given = CASES[name]
    make()  # Imports what registers it.
    model = target().from_disk(FOLDER / f"{name}.bin")
    close(outputs(model, given), json.loads((FOLDER / f"{name}.json").read_text()))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", [x for x in CASES if x != "torchscript"])  # It compiles once.
def test_only_what_version_1_would_drop_is_written_as_version_2(name, tmp_path):
    make, _, given = CASES[name]
    model = make().initialize(given)
    expected = 2 if name.startswith("hooks_") else 1
    shim = next(shim for node in model.walk() for shim in node.shims)
    shim.to_disk(tmp_path / "shim")
    assert (tmp_path / "shim").read_bytes() == shim.to_bytes()
    assert container.loads(shim.to_bytes(), "shim").version == expected
    ts.Checkpoint(model=model).save(tmp_path / "checkpoint")
    with container.load(tmp_path / "checkpoint", "checkpoint") as opened:
        assert opened.meta["version"] == expected


def test_a_checkpoint_of_version_2_has_a_callbacks_state():
    model = with_callback(1)
    ts.Checkpoint(model=model).restore(FOLDER / "checkpoint2.h5")
    assert model.shims[0].module.gain == 3
    close(outputs(model, X), json.loads((FOLDER / "checkpoint2.json").read_text()))


if __name__ == "__main__":
    if not (FOLDER / "checkpoint2.h5").exists():
        module = (model := with_callback(3)).shims[0].module
        module.refresh(None)
        ts.Checkpoint(model=model).save(FOLDER / "checkpoint2.h5")
        (FOLDER / "checkpoint2.json").write_text(json.dumps(outputs(model, X)) + "\n")
    for name, (make, _, given) in CASES.items():
        if not (FOLDER / f"{name}.bin").exists():
            model = make().initialize(given)
            if given is X:
                train(model, Adam(0.1), 2)
            model.to_disk(FOLDER / f"{name}.bin")
            (FOLDER / f"{name}.json").write_text(json.dumps(outputs(model, given)) + "\n")
