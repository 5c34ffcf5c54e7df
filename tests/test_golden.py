"""Files in version 1 of the format, which every later release must open.

Never write these again. `python -m tests.test_golden` adds only those that are missing.
"""

import json
from pathlib import Path

import pytest
import torch
from thinc.api import Adam

import thinc_shims as ts
from tests import kits
from tests.reference import close, layer_weights, random, train
from thinc_shims.spacy.architectures import TokenEncoder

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
}


def outputs(model, given):
    Y = model.predict(given)
    return (Y[0] if isinstance(Y, list) else Y).tolist()


@pytest.mark.parametrize("name", CASES)
def test_a_golden_file_gives_its_recorded_output(name):
    make, target, given = CASES[name]
    make()  # Imports what registers it.
    model = target().from_disk(FOLDER / f"{name}.bin")
    close(outputs(model, given), json.loads((FOLDER / f"{name}.json").read_text()))


if __name__ == "__main__":
    for name, (make, _, given) in CASES.items():
        if not (FOLDER / f"{name}.bin").exists():
            model = make().initialize(given)
            if given is X:
                train(model, Adam(0.1), 2)
            model.to_disk(FOLDER / f"{name}.bin")
            (FOLDER / f"{name}.json").write_text(json.dumps(outputs(model, given)) + "\n")
