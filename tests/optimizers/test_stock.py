import inspect
import pickle

import numpy
import pytest
import thinc.api
from thinc.api import Config, registry

import thinc_shims
from tests.conformance.device import ON_GPU
from tests.reference import close, layer_weights, native, random, train

NAMES = ["Adam", "RAdam", "SGD"]


@pytest.mark.parametrize("name", NAMES)
def test_the_arguments_are_thincs(name):
    def arguments(package):
        found = inspect.signature(getattr(package, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    assert arguments(thinc_shims) == arguments(thinc.api)


@pytest.mark.parametrize("decays", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_native_layers_learn_as_under_thincs_optimizer(name, decays):
    pairs, X = layer_weights(4, 8, 3), random(8, 4)
    options = {"learn_rate": [0.05, 0.02, 0.01], "L2": 0.1, "L2_is_weight_decay": decays}
    ours, theirs = getattr(thinc_shims, name)(**options), getattr(thinc.api, name)(**options)
    model, twin = native(pairs), train(native(pairs), theirs, 20, X)
    if ON_GPU:
        model.to_gpu(0)
    train(model, ours, 20, model.ops.asarray(X))
    close(model.ops.to_numpy(model.predict(model.ops.asarray(X))), twin.predict(X))
    with model.use_params(ours.averages), twin.use_params(theirs.averages):
        close(model.ops.to_numpy(model.predict(model.ops.asarray(X))), twin.predict(X))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", [numpy.copy, numpy.asfortranarray])
def test_a_call_honours_lr_scale_and_zeroes_the_gradient(name, layout):
    results = []
    for package in (thinc_shims, thinc.api):
        optimizer, gradient = getattr(package, name)(0.1, L2=0.5), random(3, 2, seed=1)
        weights, _ = optimizer((0, "W"), layout(random(3, 2)), gradient, lr_scale=0.25)
        assert not gradient.any() and type(pickle.loads(pickle.dumps(optimizer))) is type(optimizer)
        results.append(weights)
    close(*results, 1e-6)


def test_a_nan_leaves_a_native_weight_alone():
    optimizer, weights, gradient = thinc_shims.Adam(), random(3), numpy.full(3, numpy.nan, "f")
    with pytest.warns(RuntimeWarning, match="'W'.*NaN"):
        optimizer((0, "W"), weights, gradient)
    assert (weights == random(3)).all() and not gradient.any() and not optimizer.averages


@pytest.mark.parametrize("name", NAMES)
def test_a_config_makes_it_with_a_schedule(name):
    text = f"""
    [optimizer]
    @optimizers = "thinc_shims.{name}.v1"
    L2 = 0

    [optimizer.learn_rate]
    @schedules = "decaying.v1"
    base_rate = 0.5
    decay = 1.0
    """
    optimizer = registry.resolve(Config().from_str(inspect.cleandoc(text)))["optimizer"]
    optimizer.step_schedules()
    assert type(optimizer) is type(thinc_shims.Adam()) and optimizer.learn_rate == 0.25
