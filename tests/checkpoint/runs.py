"""A training run with every kind of state, for the tests that resume it."""

import random
import warnings

import numpy
from thinc.api import Adam, Dropout, Linear, chain, warmup_linear

import thinc_shims as ts
from tests import kits
from thinc_shims.storage.report import describe_file

FRAMEWORKS = ("torch", "keras", "jax", "paddle")
DATA = numpy.random.default_rng(0).normal(size=(40, 4)).astype("float32")


def make(names=(), seed=0, built=True):
    ts.fix_random_seed(seed)
    layers = [Linear(4, 4), Dropout(0.2)]
    for name in names:
        layers += [ts.wrap(kits.load(name).Net(rate=0.3)), Linear(4, 3)]
    model = chain(*layers)
    optimizer = Adam(warmup_linear(0.05, 3, 30))
    if built:
        model.initialize(DATA[:8])
    return ts.Checkpoint(model=model, optimizer=optimizer, state={"losses": []})


def train(run, steps):
    for _ in range(steps):
        X = DATA[numpy.random.permutation(len(DATA))[:8]] * random.uniform(0.5, 1)
        Y, backprop = run.model.begin_update(X)
        backprop(Y - X)
        run.model.finish_update(run.optimizer)
        run.optimizer.step_schedules()
        run.state["losses"].append(float(((Y - X) ** 2).mean()))
    return run


def outcome(run):
    """What a user would compare, as bytes. Predictions show the statistics too."""
    found = {path: array.tobytes() for path, array in ts.parameters(run.model).items()}
    with run.model.use_params(run.optimizer.averages):
        found["averaged"] = run.model.predict(DATA[:8]).tobytes()
    return {**found, "rate": run.optimizer.learn_rate, "losses": list(run.state["losses"])}


def left_out(path):
    return {weight["name"] for weight in describe_file(path)["left_out"]}


def restore_quietly(run, path):
    """Restore, and fail if that finds a setting to warn of."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*To go on as before")
        run.restore(path)
    return run
