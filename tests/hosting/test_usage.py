"""The examples, the manual, and Keras on its other backends."""

import os

import pytest

from examples import keras_with_optax, torch_in_keras
from tests.manual import run_code
from tests.reference import in_new_process


@pytest.mark.parametrize("example", [torch_in_keras, keras_with_optax])
def test_an_example_learns_the_digits_that_it_never_saw(example):
    assert example.main(["--epochs", "3"]) > 0.85


def test_the_code_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_code("docs/hosting.md").hosted


CODE = """
    import sys
    sys.modules["tensorflow"] = None
    import keras, numpy
    from thinc.api import SGD, chain
    from tests.kits import torch_kit
    from tests.reference import close, layer_weights, native, random
    from thinc_shims import as_keras, wrap

    X, truth = random(8, 4), random(8, 2)
    dense = wrap(keras.layers.Dense(3)).initialize(random(2, 3))
    plain = chain(wrap(torch_kit.Net()), dense, native(layer_weights(3, 2)))
    models = {owner: plain.copy() for owner in ("host", "thinc")}
    for _ in range(3):
        Y, backprop = plain.begin_update(X)
        backprop(2 * (Y - truth) / Y.size)
        plain.finish_update(optimizer := SGD(0.1, grad_clip=0, use_averages=False))
    for owner, model in models.items():
        whole = keras.Sequential([keras.Input((4,)), as_keras(model, owner=owner)])
        whole.compile(keras.optimizers.SGD(0.1), "mse")
        step = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: owner == "host" or model.finish_update(optimizer)
        )
        whole.fit(X, truth, epochs=3, verbose=0, callbacks=[step])
        net, twin = (each.layers[0].shims[0].backend.module for each in (model, plain))
        close(torch_kit.weight(net.last, "weight"), torch_kit.weight(twin.last, "weight"))
        close(model.predict(X), plain.predict(X))
        close(whole.predict(X, verbose=0), plain.predict(X))
"""


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.processes
def test_fit_on_keras_other_backends_matches_thincs_own_training(backend):
    in_new_process(CODE, env={**os.environ, "KERAS_BACKEND": backend})
