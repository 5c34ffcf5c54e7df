import functools

import keras
import numpy
import pytest
from keras import layers, optimizers

import thinc_shims as ts
from tests.reference import in_new_process

from .runs import DATA, batch, check_refused, check_resumes, guest

HAS_EMA = keras.backend.backend() != "jax"  # There, Keras's own `fit` fails with it.
OPTIMIZERS = {
    "scaled": lambda: optimizers.LossScaleOptimizer(
        optimizers.Adam(optimizers.schedules.CosineDecay(0.05, 20), use_ema=HAS_EMA),
        initial_scale=4.0,
        dynamic_growth_steps=2,
    ),
    "accumulating": lambda: optimizers.SGD(0.05, 0.9, gradient_accumulation_steps=2),
}


def make(seed, optimizer="scaled", eager=False):
    model = guest(seed, lambda: keras.Sequential([layers.Dense(4), layers.Dropout(0.2)]))
    inside = [ts.as_keras(model), layers.BatchNormalization(), layers.Dropout(0.1), layers.Dense(4)]
    net = keras.Sequential([keras.Input((4,)), *inside])
    net.compile(OPTIMIZERS[optimizer](), "mse", run_eagerly=eager)
    return ts.Checkpoint(net=net)


def fit(run):
    X = batch()
    return run.net.fit(X, X, batch_size=8, shuffle=False, verbose=0).history["loss"][0]


@pytest.mark.parametrize(
    ("optimizer", "eager"),
    [
        ("scaled", False),
        pytest.param("scaled", True, marks=pytest.mark.slow),
        pytest.param("accumulating", False, marks=pytest.mark.slow),
    ],
)
def test_fit_resumes_exactly(optimizer, eager, file):
    check_resumes(functools.partial(make, optimizer=optimizer, eager=eager), fit, file)


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() == "torch", reason="Each epoch's start draws a seed.")
def test_a_callback_can_save_during_fit(file):
    run = make(0, "accumulating")
    saver = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda number, logs: run.save(file) if number == 2 else None
    )
    run.net.fit(DATA, DATA, batch_size=8, shuffle=False, verbose=0, callbacks=[saver])
    (fresh := make(1, "accumulating")).restore(file)
    fresh.net.fit(DATA[24:], DATA[24:], batch_size=8, shuffle=False, verbose=0)
    for found, expected in zip(fresh.net.get_weights(), run.net.get_weights(), strict=True):
        numpy.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_fit_resumes_from_the_end_of_an_epoch(file):
    run = make(0, "accumulating")
    saver = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: run.save(file) if epoch == 0 else None
    )
    options = {"batch_size": 16, "epochs": 2, "verbose": 0, "shuffle": False}
    expected = run.net.fit(DATA, DATA, callbacks=[saver], **options).history["loss"]
    (fresh := make(1, "accumulating")).restore(file)
    assert fresh.net.fit(DATA, DATA, initial_epoch=1, **options).history["loss"] == expected[1:]


def stepped(optimizer, *shapes):
    weights = [keras.Variable(numpy.ones(shape, "f")) for shape in shapes]
    optimizer.apply([keras.ops.ones(shape) for shape in shapes], weights)
    return ts.Checkpoint(optimizer=optimizer)


def test_an_unbuilt_optimizer_gets_its_count_and_rate_now_and_the_rest_later(file):
    (run := stepped(optimizers.Adam(0.5), (2,))).save(file)
    fresh = optimizers.Adam(0.1)
    assert ts.Checkpoint(optimizer=fresh).restore(file).deferred == ("optimizer",)
    assert int(fresh.iterations.numpy()) == 1 and float(fresh.learning_rate.numpy()) == 0.5
    fresh.learning_rate = 0.25
    fresh.build([keras.Variable(numpy.ones(2, "f"))])
    assert float(fresh.learning_rate.numpy()) == 0.25 and "build" not in vars(fresh)
    assert fresh.variables[2].numpy().tolist() == run.optimizer.variables[2].numpy().tolist()
    ts.Checkpoint(optimizer=(wider := optimizers.Adam())).restore(file)
    with pytest.raises(ts.LoadError, match=r"saved as \(2,\).*lacks its saved state"):
        stepped(wider, (3,))


def test_what_does_not_fit_is_refused(file):
    run = stepped(optimizers.Adam(), (2,))
    for other, message in [
        (ts.Checkpoint(optimizer=optimizers.SGD()), "class Adam, but here it is SGD"),
        (ts.Checkpoint(optimizer=optimizers.Adam(amsgrad=True)), "amsgrad=False"),
        (stepped(optimizers.Adam(), (3,)), r"saved as \(2,\), but here it is \(3,\)"),
        (stepped(optimizers.Adam(), (2,), (2,)), "4 variables, but here it has 6"),
    ]:
        check_refused(run, other, message, file)
    check_refused(ts.Checkpoint(optimizer=optimizers.Adam()), run, "before it was built", file)


@pytest.mark.slow
def test_a_new_process_resumes(file):
    fit(run := make(0))
    run.save(file)
    expected = [fit(run), fit(run)]
    in_new_process(f"""
        from tests.checkpoint.hosted.test_keras import make, fit
        (run := make(1)).restore({str(file)!r})
        assert [fit(run), fit(run)] == {expected}
    """)
