"""Pickles that release 380a648 wrote, which every later release must load and go on with.

Never write these again. `python -m tests.test_pickles` adds only those that are missing, and
records what the release that runs it computes from them.
"""

import gzip
import json
import os
import pickle
import sys
from pathlib import Path

import cloudpickle
import numpy
import pytest
import thinc.api
from thinc.api import Linear, chain

import thinc_shims as ts
from tests import kits
from tests.reference import close, in_new_process, random, train

FOLDER = Path(__file__).parent / "golden" / "pickles"
X = random(8, 4)
ITEMS = [random(3, 4), random(5, 4)]

# A bias before a BatchNorm has only rounding errors for a gradient, which Adam would magnify.
EPS = 0.01


def net(kit, **options):
    return ts.wrap(kits.load(kit).Net(2, squash=True), **options).initialize(X)


def mid_run(model, optimizer=None):
    """A model and its optimizer after two steps, with a gradient that waits for the third."""
    optimizer = optimizer or thinc.api.Adam(0.1, eps=EPS)
    train(model, optimizer, 2).begin_update(X)[1](random(8, 3))
    return model, optimizer


def go_on(pair):
    model, optimizer = pair
    return [model.predict(X), train(model, optimizer, 2).predict(X)]


def affine(params, X):
    return X @ params["W"]


def linen():
    from flax import linen

    return ts.wrap(linen.Dense(3)).initialize(X)


def torchscript():
    import torch

    from tests.test_golden import scripted

    return chain(ts.TorchScriptWrapper_v1(scripted()), ts.wrap(torch.nn.Linear(2, 3)))


def rnn():
    import torch

    return thinc.api.with_padded(ts.PyTorchRNNWrapper(torch.nn.GRU(4, 2)))


def paddle_static():
    import paddle

    return ts.wrap(paddle.jit.to_static(paddle.nn.Linear(4, 3), full_graph=True))


def keras2():
    return ts.wrap(ts.load_keras(next(Path(__file__).parent.rglob("masked.h5"))))


def predict_ids(model):
    return [model.predict(numpy.array([[1, 2, 3, 0]]))]


def guest():
    return chain(net("torch"), Linear(3, 3)).initialize(X)


def call_torch(host):
    import torch

    return [host.eval()(torch.tensor(X)).detach(), host.thinc_model.predict(X)]


def call_paddle(host):
    import paddle

    host.eval()
    return [host(paddle.to_tensor(X)).numpy(), host.thinc_model.predict(X)]


def call_wrapped_host(model):
    return [model.predict(X), model.shims[0].module.thinc_model.predict(X)]


class Square(ts.PyLayer):
    @staticmethod
    def forward(ctx, X):
        ctx.save_for_backward(X)
        return X * X

    @staticmethod
    def backward(ctx, dY):
        return 2 * ctx.saved_tensor()[0] * dY


def checkpoint():
    rates = iter([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    model, optimizer = mid_run(net("torch"), thinc.api.Adam(rates, eps=EPS))
    return ts.CheckpointManager(ts.Checkpoint(model=model, optimizer=optimizer), "/run")


def signature():
    return ts.signature(ts.wrap_sequences(kits.load("torch").Recurrent()), ITEMS, training=True)


def pipeline():
    """After an update, so that its listener holds a backprop."""
    from tests.spacy.test_pipelines import WIDTH, pipeline, update

    around = {"model": "thinc_shims.TorchCNN.v1", "width": WIDTH, "args": {"width": WIDTH}}
    return update(pipeline(around, "tagger", "textcat"), 2)


def use_pipeline(nlp):
    from tests.spacy.test_pipelines import TEXTS, examples

    nlp.update(examples(nlp), sgd=thinc.api.Adam(0.02, eps=EPS))
    doc = nlp(TEXTS[0])
    return [doc.tensor, [doc.cats[label] for label in sorted(doc.cats)]]


# How each was made, and what is computed from it.
CASES = {
    **{
        name: (lambda name=name: mid_run(net(name)), go_on)
        for name in ("torch", "keras", "jax", "paddle", "tf_module", "saved_model", "exported")
    },
    "keras_on_torch": (lambda: mid_run(net("keras")), go_on),
    "keras_on_jax": (lambda: mid_run(net("keras")), go_on),
    "keras2": (keras2, predict_ids),
    "jax_function": (lambda: mid_run(ts.JaxWrapper(affine, {"W": random(4, 3)})), go_on),
    "linen": (lambda: mid_run(linen()), go_on),
    "torchscript": (lambda: mid_run(torchscript()), go_on),
    "paddle_static": (lambda: mid_run(paddle_static()), go_on),
    "loss_scale": (
        lambda: mid_run(net("torch", grad_scaler=thinc.api.PyTorchGradScaler(True, 4.0))),
        go_on,
    ),
    "empty": (
        lambda: ts.wrap(None),
        lambda slot: [slot.from_bytes(net("torch").to_bytes()).predict(X)],
    ),
    "rnn": (rnn, lambda model: model.predict(ITEMS)),
    "sequences": (
        lambda: ts.wrap_sequences(kits.load("keras").Recurrent()).initialize(ITEMS),
        lambda model: model.predict(ITEMS),
    ),
    "adam": (lambda: mid_run(guest(), ts.Adam(0.1, eps=EPS)), go_on),
    "radam": (lambda: mid_run(guest(), ts.RAdam(0.1, eps=EPS)), go_on),
    "sgd": (lambda: mid_run(guest(), ts.SGD(0.1)), go_on),
    "data_parallel": (lambda: mid_run(ts.DataParallel(net("torch"))), go_on),
    "pylayer": (lambda: mid_run(chain(net("torch"), Square.as_layer())), go_on),
    "host_torch": (lambda: ts.as_torch(guest()), call_torch),
    "host_paddle": (lambda: ts.as_paddle(guest()), call_paddle),
    "host_jax": (lambda: ts.as_jax(guest(), output_shape=(None, 3)), lambda host: [host(X)]),
    # Keras's own pickle goes through a config, which holds no Thinc model.
    "host_keras": (lambda: ts.wrap(ts.as_keras(guest())), call_wrapped_host),
    "checkpoint": (checkpoint, lambda manager: go_on(vars(manager.checkpoint).values())),
    "signature": (signature, lambda found: [list(found.to_json().encode())]),
    "spacy": (pipeline, use_pipeline),
}
KERAS_BACKENDS = {"keras_on_torch": "torch", "keras_on_jax": "jax"}

# These hold closures, which cloudpickle stores as the bytecode of the Python that wrote them.
WITH_BYTECODE = {"spacy", "linen", "sequences", *(name for name in CASES if "keras" in name)}


def load(name):
    return pickle.loads(gzip.decompress((FOLDER / f"{name}.pickle.gz").read_bytes()))


def results(name, obj):
    ts.fix_random_seed(0)
    return [numpy.asarray(array).tolist() for array in CASES[name][1](obj)]


def check(name):
    expected = json.loads((FOLDER / f"{name}.json").read_text())
    for obj in (load(name), pickle.loads(cloudpickle.dumps(load(name)))):
        for found, wanted in zip(results(name, obj), expected, strict=True):
            close(found, wanted)


@pytest.mark.parametrize("name", CASES)
def test_a_released_pickle_loads_and_goes_on_as_it_did(name):
    if name in WITH_BYTECODE and sys.version_info[:2] != (3, 11):
        pytest.skip("it holds bytecode of Python 3.11")
    if name in KERAS_BACKENDS:
        code = f"from tests.test_pickles import check; check({name!r})"
        in_new_process(code, env={**os.environ, "KERAS_BACKEND": KERAS_BACKENDS[name]})
    else:
        check(name)


def add_missing():
    FOLDER.mkdir(exist_ok=True)
    for name, (make, _) in CASES.items():
        runs_here = KERAS_BACKENDS.get(name) == os.environ.get("KERAS_BACKEND")
        if runs_here and not (FOLDER / f"{name}.json").exists():
            ts.fix_random_seed(0)
            data = (cloudpickle if name == "spacy" else pickle).dumps(make())
            (FOLDER / f"{name}.pickle.gz").write_bytes(gzip.compress(data, mtime=0))
            (FOLDER / f"{name}.json").write_text(json.dumps(results(name, load(name))) + "\n")


if __name__ == "__main__":
    from tests import test_pickles  # Under the name by which the pickles must find its classes.

    test_pickles.add_missing()
