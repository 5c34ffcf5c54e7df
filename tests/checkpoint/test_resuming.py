"""A resumed run ends bit for bit where the run that was never saved ends."""

import pickle
import random

import numpy
import pytest
from thinc.api import (
    SGD,
    Adam,
    Dropout,
    Linear,
    PyTorchGradScaler,
    PyTorchWrapper,
    RAdam,
    chain,
    cyclic_triangular,
    data_validation,
    set_dropout_rate,
)

import thinc_shims as ts
from tests import kits
from tests.checkpoint.runs import DATA, FRAMEWORKS, make, outcome, train
from tests.reference import in_new_process, same


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.h5"


@pytest.mark.processes
def test_four_frameworks_resume_exactly_in_a_new_process(tmp_path):
    run = train(make(FRAMEWORKS), 4)
    run.save(tmp_path / "run.h5")
    expected = outcome(train(run, 5))
    code = """
        import pickle, sys, pathlib
        from tests.checkpoint.runs import *
        Linear(2, 2)  # So that no layer has the id that it had.
        run = make(FRAMEWORKS, seed=9)
        run.restore(sys.argv[1] + "/run.h5")
        pathlib.Path(sys.argv[1], "end").write_bytes(pickle.dumps(outcome(train(run, 5))))
    """
    in_new_process(code, tmp_path)
    assert pickle.loads((tmp_path / "end").read_bytes()) == expected
    run.restore(tmp_path / "run.h5")
    assert outcome(train(run, 5)) == expected


@pytest.mark.parametrize("how", ["initialize", "no initialize"])
@pytest.mark.parametrize("name", ["torch", "keras", "tf_module"])
def test_a_model_that_is_not_built_yet_resumes_exactly(name, how, file):
    def lazy(seed):
        ts.fix_random_seed(seed)
        shared = Linear(4)
        inner = ts.wrap(kits.load(name).lazy())
        model = chain(shared, Dropout(0.1), shared, inner, Linear(4))
        return ts.Checkpoint(model=model, optimizer=Adam(0.01), state={"losses": []})

    run = lazy(0)
    run.model.initialize(DATA)
    train(run, 2).save(file)
    expected = outcome(train(run, 2))
    resumed = lazy(1)
    resumed.restore(file)
    if how == "initialize":
        resumed.model.initialize(DATA)
    assert outcome(train(resumed, 2)) == expected


def test_only_the_first_initialize_keeps_the_restored_weights(file):
    run = make()
    run.save(file)
    resumed = make(seed=1, built=False)
    resumed.restore(file)
    assert same(ts.parameters(resumed.model.initialize(DATA)), ts.parameters(run.model))
    assert not same(ts.parameters(resumed.model.initialize(DATA)), ts.parameters(run.model))


@pytest.mark.parametrize("how", ["initialize", "no initialize"])
def test_values_wait_for_a_model_that_only_a_real_input_can_build(how, file):
    def lazy(seed):
        ts.fix_random_seed(seed)
        model = ts.wrap(kits.load("tf_module").lazy())
        return ts.Checkpoint(
            model=chain(model, Linear(4, 3)), optimizer=Adam(), state={"losses": []}
        )

    run = lazy(0)
    run.model.initialize(DATA)
    train(run, 2).model.layers[0].shims[0].input_spec = None
    run.save(file)
    expected = outcome(train(run, 2))
    resumed = lazy(1)
    assert "model/0/first.W" in resumed.restore(file).deferred
    with pytest.raises(ts.ShimError, match="waiting for it to be built"):
        resumed.save(file)
    with pytest.raises(ts.ShimError, match="before you copy"):
        resumed.model.copy().predict(DATA)
    resumed.restore(file)  # Copying drew random numbers.
    if how == "initialize":
        with data_validation(True):
            resumed.model.initialize(DATA)
    assert outcome(train(resumed, 2)) == expected


def test_an_empty_slot_is_filled_and_resumes(file):
    run = train(make(["torch"]), 2)
    run.save(file)
    expected = outcome(train(run, 2))
    resumed = make(["torch"], seed=1, built=False)
    resumed.model.layers[2] = ts.wrap(None)
    resumed.restore(file)
    assert outcome(train(resumed, 2)) == expected


def test_tensorflows_own_dropout_resumes_and_saving_does_not_disturb_it(file):
    expected = outcome(train(make(["tf_module"]), 4))
    run = train(make(["tf_module"]), 2)
    run.save(file)
    assert outcome(train(run, 2)) == expected
    resumed = make(["tf_module"], seed=1)
    resumed.restore(file)
    assert outcome(train(resumed, 2)) == expected


def test_a_stream_that_tensorflow_hides_is_reported(file):
    import tensorflow as tf

    class Noisy(tf.Module):
        @tf.function(autograph=False)
        def __call__(self, X):
            return tf.nn.dropout(X, 0.5)

    model = ts.wrap(Noisy())
    model.begin_update(DATA)
    with pytest.warns(UserWarning, match="RandomUniform.*tf.random.Generator"):
        ts.Checkpoint(model=model).save(file)


@pytest.mark.parametrize("name", ["keras", "jax"])
def test_a_stream_that_came_with_the_first_dropout_rate_resumes(name, file):
    def late(seed):
        run = make(seed=seed)
        run.model = chain(ts.wrap(kits.load(name).Net(), dropout=0.0), Linear(4, 3).initialize())
        return run

    run = late(0)
    set_dropout_rate(run.model, 0.4)
    train(run, 2).save(file)
    expected = outcome(train(run, 2))
    resumed = late(1)
    resumed.restore(file)
    assert outcome(train(resumed, 2)) == expected


def test_a_seed_that_the_model_has_yet_to_take_is_still_due(file):
    run = train(make(["keras"]), 1)
    ts.fix_random_seed(5)
    run.save(file)
    expected = outcome(train(run, 2))
    run.restore(file)
    assert outcome(train(run, 2)) == expected


def test_pending_gradients_and_float32_masters_come_back(file):
    def narrow(seed):
        run = make(seed=seed)
        weights = numpy.random.normal(size=4).astype("float32")
        module = kits.load("torch").custom(lambda F, w, X: X * w.scale, "bfloat16", scale=weights)
        run.model = chain(run.model, ts.wrap(module))
        run.optimizer = Adam(1e-3)  # Steps that bfloat16 rounds away.
        return run

    run = train(narrow(0), 3)
    run.model.begin_update(DATA)[1](DATA)
    pending = ts.gradients(run.model)
    run.save(file)
    expected = outcome(train(run, 20))
    resumed = narrow(1)
    resumed.restore(file)
    assert same(ts.gradients(resumed.model), pending)
    assert outcome(train(resumed, 20)) == expected


@pytest.mark.parametrize("optimizer", [SGD, RAdam, ts.Adam, ts.RAdam])
def test_each_optimizer_goes_back_to_before_its_first_step(optimizer, file):
    run = make(["torch"])
    run.optimizer = optimizer(cyclic_triangular(0.01, 0.1, 3))
    run.save(file)
    train(run, 7).save(file.with_name("later"))
    expected = outcome(train(run, 3))
    run.restore(file)
    assert not run.optimizer.nr_update and not run.optimizer.averages
    assert outcome(train(run, 10)) == expected
    run.restore(file.with_name("later"))
    assert outcome(train(run, 3)) == expected


def test_the_loss_scale_comes_back(file):
    def scaled():
        scaler = PyTorchGradScaler(True, init_scale=1024, growth_interval=3)
        return ts.PyTorchWrapper_v2(kits.load("torch").Net(), grad_scaler=scaler)

    def step(model, gradient=1.0):
        """Take a step, and return the gradient as it reached the module."""
        seen, last = [], model.shims[0].module.last
        with last.register_full_backward_hook(lambda _, dX, dY: seen.append(dY[0].max().item())):
            Y, backprop = model.begin_update(DATA)
            backprop(Y * 0 + gradient)
        model.finish_update(Adam())
        return seen[0]

    model, other = scaled(), scaled()
    step(model, float("inf"))
    assert [step(model), step(model)] == [512, 512]
    ts.Checkpoint(model=model).save(file)
    ts.Checkpoint(model=other).restore(file)
    assert [step(other), step(other)] == [512, 1024]


def test_thincs_own_wrapper_resumes_with_its_moments(file):
    def stock(seed):
        run = make(seed=seed)
        run.model = chain(
            PyTorchWrapper(kits.load("torch").Net(rate=0.2)), Linear(4, 3).initialize()
        )
        return run

    run = train(stock(0), 2)
    run.save(file)
    expected = train(run, 3).state["losses"]
    resumed = stock(1)
    resumed.restore(file)
    assert train(resumed, 3).state["losses"] == expected


def test_every_frameworks_global_stream_and_generators_come_back(file):
    import keras
    import paddle
    import tensorflow as tf
    import torch

    own = [
        numpy.random.default_rng(),
        numpy.random.RandomState(),
        random.Random(),
        torch.Generator(),
        tf.random.Generator.from_seed(1),
        keras.random.SeedGenerator(),
    ]

    def draw():
        tensors = [
            torch.rand(2),
            paddle.rand([2]),
            tf.random.uniform([2]),
            tf.random.get_global_generator().normal([2]),
            keras.random.normal([2]),
            torch.rand(2, generator=own[3]),
            own[4].normal([2]),
            keras.random.normal([2], seed=own[5]),
        ]
        plain = [random.gauss(0, 1), numpy.random.normal(), *(each.random() for each in own[:3])]
        return [each.numpy().tolist() for each in tensors] + plain

    draw()
    ts.Checkpoint(own=own).save(file)
    expected = draw()
    assert all(a != b for a, b in zip(draw(), expected, strict=True))
    ts.Checkpoint(own=own).restore(file)
    assert draw() == expected
