"""Groups, freezing and clipping, against NumPy with one of Thinc's optimizers for each weight."""

import copy
import pickle

import numpy
import pytest
from thinc.api import SGD, Adam, Optimizer, PyTorchGradScaler, RAdam, chain

import thinc_shims as ts
from tests.reference import close, random, same, train

from .device import gradients, parameters, wrap
from .models import DY, W, X, linear, square

START = {"W": random(4, 6) / 2, "b": random(6), "V": random(6, 3) / 2}


def mlp(F, w, X):
    return F.tanh(X @ w.W + w.b) @ w.V


def slopes(weights, X, dY=None):
    """dX and the weights' gradients, by default for the `dY` of `tests.reference.train`."""
    hidden = numpy.tanh(X @ weights["W"] + weights["b"])
    dY = hidden @ weights["V"] - 1 if dY is None else dY
    d_hidden = dY @ weights["V"].T * (1 - hidden**2)
    return d_hidden @ weights["W"].T, {
        "W": X.T @ d_hidden,
        "b": d_hidden.sum(0),
        "V": hidden.T @ dY,
    }


def train_reference(optimizers, steps, weights=START):
    weights = copy.deepcopy(weights)
    for step in range(steps):
        _, found = slopes(weights, random(8, 4, seed=step))
        for name, optimizer in optimizers.items():
            weights[name], _ = optimizer((0, name), weights[name], found[name])
            optimizer.step_schedules()
    return weights


def check(model, expected):
    found = parameters(model)
    assert found.keys() == expected.keys()
    for name in expected:
        close(found[name], expected[name])


class Halving(Optimizer):
    def __call__(self, key, weights, gradient):
        return super().__call__(key, weights, gradient, lr_scale=0.5)


OPTIMIZERS = {
    "sgd": lambda scale, L2: SGD(0.05 * scale, L2=L2, L2_is_weight_decay=False, grad_clip=3.0),
    "adam": lambda scale, L2: Adam([x * scale for x in (0.03, 0.02, 0.01)], L2=L2),
    "radam": lambda scale, L2: RAdam(0.05 * scale, L2=L2),
    "subclass": lambda scale, L2: Halving(0.02 * scale, L2=L2),
}


@pytest.mark.core
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_groups_equal_one_optimizer_for_each(kit, name):
    make, model = OPTIMIZERS[name], wrap(kit.custom(mlp, **START), lr_scale=0.5)
    ts.param_group(model, ["W", "b"], lr_scale=3, L2=0.4)
    ts.param_group(model, "b", L2=0)
    optimizer = make(1, 0.1)
    separate = {"W": make(3, 0.4), "b": make(3, 0.0), "V": make(0.5, 0.1)}
    check(train(model, optimizer, 8), train_reference(separate, 8))
    with model.use_params(optimizer.averages):
        check(model, {name: each.averages[0, name] for name, each in separate.items()})
    assert optimizer.L2 == 0.1


def test_a_group_holds_while_a_backprop_is_pending(kit):
    model = ts.param_group(wrap(kit.custom(mlp, **START)), "W", lr_scale=0.1)
    pending = model.begin_update(X)
    expected = train_reference({"W": SGD(0.01), "b": SGD(0.1), "V": SGD(0.1)}, 2)
    check(train(model, SGD(0.1), 2), expected)
    close(pending[1](DY), slopes(START, X, DY)[0])


@pytest.mark.parametrize("scaled", [0, 1])
def test_a_shared_weight_has_the_rate_that_either_layer_gives_it(kit, scaled):
    start = random(4, 4)

    def trained(rate, **options):
        module = kit.custom(square, W=start)
        layers = [wrap(module, **(options if index == scaled else {})) for index in range(2)]
        return parameters(train(chain(*layers), SGD(rate), 3))["0/W"]

    close(trained(0.1, lr_scale=0.25), trained(0.025))


def test_a_layer_that_is_no_longer_trained_passes_no_rate_on(kit):
    module = kit.custom(mlp, **START)
    earlier = train(wrap(module, lr_scale=0), SGD(0.1))
    check(train(wrap(module), SGD(0.1)), train_reference({x: SGD(0.1) for x in START}, 1))
    assert earlier.shims[0].module is module


@pytest.mark.core
def test_a_frozen_weight_passes_gradients_on_and_has_no_state(kit):
    model, optimizer = ts.freeze(wrap(kit.custom(mlp, **START)), "[WV]"), Adam(0.05, L2=0.1)
    dX, expected = slopes(START, X, DY)
    close(model.begin_update(X)[1](DY), dX)
    found = gradients(model)
    close(found["b"], expected["b"])
    assert not found["W"].any() and not found["V"].any()
    model.finish_update(optimizer)
    assert [key[1] for key in (*optimizer.mom1, *optimizer.averages)] == ["b", "b"]
    assert [name for name, x in parameters(model).items() if (x != START[name]).any()] == ["b"]


@pytest.mark.core
def test_freezing_and_unfreezing_in_mid_run(kit):
    model, optimizer = wrap(kit.custom(mlp, **START)), Adam(0.05)
    separate = {name: Adam(0.05) for name in START}
    expected = train_reference(separate, 2)
    check(train(model, optimizer, 2), expected)

    expected = train_reference({"b": separate["b"], "V": separate["V"]}, 2, expected)
    check(train(ts.freeze(model, "W"), optimizer, 2), expected)
    assert "W" not in [key[1] for key in (*optimizer.mom2, *optimizer.averages)]

    expected = train_reference({**separate, "W": Adam(0.05)}, 2, expected)
    check(train(ts.unfreeze(model), optimizer, 2), expected)


def test_a_gradient_from_before_or_during_a_freeze_is_not_applied(kit):
    model = wrap(kit.custom(mlp, **START))
    model.begin_update(X)[1](DY)
    pending = model.begin_update(X)[1]
    ts.freeze(model, "W")
    pending(DY)
    ts.unfreeze(model, "W").finish_update(SGD(0.1))
    assert [name for name, x in parameters(model).items() if (x == START[name]).all()] == ["W"]


@pytest.mark.needs("freezing")
def test_unfreeze_undoes_the_frameworks_own_freeze(kit):
    module = kit.custom(mlp, **START)
    kit.freeze(module, "W")
    model = wrap(module)
    if model.shims[0].backend.name == "tapegrad":
        with pytest.raises(ts.ShimError, match="'W' was frozen in the model itself"):
            ts.unfreeze(model)
        return
    expected = train_reference({name: SGD(0.1) for name in START}, 2)
    check(train(ts.unfreeze(model, "W"), SGD(0.1), 2), expected)


COPIES = {
    "copy": lambda model: model.copy(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.core
@pytest.mark.parametrize("route", COPIES)
def test_the_settings_go_with_a_copy_and_are_then_its_own(kit, route):
    model = ts.freeze(wrap(kit.custom(mlp, **START), lr_scale=0.5), "b")
    copied = COPIES[route](ts.param_group(model, "V", L2=0.3))
    ts.param_group(ts.unfreeze(model), "*", lr_scale=7, L2=0)
    check(train(copied, SGD(0.1), 2), train_reference({"W": SGD(0.05), "V": SGD(0.05, L2=0.3)}, 2))


def test_the_settings_outlast_a_load_and_an_assignment(kit):
    module = kit.custom(mlp, **{name: -array for name, array in START.items()})
    model = ts.freeze(ts.param_group(wrap(module), "W", lr_scale=0.1), "b")
    model.from_bytes(wrap(kit.custom(mlp, **START), lr_scale=9).to_bytes())
    kit.assign(module, "W", START["W"])
    check(train(model, SGD(0.1), 2), train_reference({"W": SGD(0.01), "V": SGD(0.1)}, 2))


def test_lr_scale_waits_for_a_lazy_model_and_an_empty_slot(kit):
    data = wrap(kit.Net()).initialize(X).to_bytes()
    models = [wrap(None, lr_scale=0).from_bytes(data)]
    models += [wrap(lazy, lr_scale=0).initialize(X)] if (lazy := kit.lazy()) is not None else []
    for model in models:
        before = parameters(model)
        assert same(parameters(train(model, SGD(0.1))), before)


@pytest.mark.core
def test_a_fixed_extractor_runs_as_in_predict_and_gives_zeros(kit):
    net = kit.Net(rate=0.5)
    model, optimizer = wrap(net, stop_gradient=True).initialize(X), Adam(0.1, L2=0.1)
    before, expected = model.to_bytes(), model.predict(X)
    Y, backprop = model.begin_update(X)
    assert (expected == Y).all()
    dX = backprop(DY)
    assert dX.shape == X.shape and dX.dtype == "float32" and not dX.any()
    model.finish_update(optimizer)
    assert model.to_bytes() == before and not optimizer.mom1


def test_a_fixed_extractor_leaves_a_trained_twin_alone(kit):
    module = kit.custom(square, W=(start := random(4, 4)))
    model = chain(wrap(module, stop_gradient=True), wrap(module))
    hidden = numpy.tanh(X @ start)
    dY = random(5, 4)
    expected = hidden.T @ (dY * (1 - numpy.tanh(hidden @ start) ** 2))
    model.begin_update(X)[1](dY)
    close(ts.clip_grad_norm(model, 1e9), numpy.linalg.norm(expected))
    model.finish_update(SGD(0.1, grad_clip=0.0))
    close(parameters(model)["0/W"], start - 0.1 * expected)


def norm_of(arrays):
    return numpy.sqrt(sum((x.astype("float64") ** 2).sum() for x in arrays.values()))


@pytest.mark.core
@pytest.mark.parametrize("scaler", [None, PyTorchGradScaler(True, init_scale=1024)])
def test_clipping_scales_the_sum_of_the_backprops_and_returns_its_norm(kit, scaler):
    model = ts.freeze(wrap(kit.custom(mlp, **START), grad_scaler=scaler), "b")
    expected = {name: 2 * x for name, x in slopes(START, X, DY)[1].items() if name != "b"}
    for _ in range(2):
        model.begin_update(X)[1](DY)
    close(ts.clip_grad_norm(model, 1e6), norm := norm_of(expected))
    close(ts.clip_grad_norm(model, 0.5), norm)
    close(ts.clip_grad_norm(model, 1e6), 0.5)
    model.finish_update(SGD(1.0, grad_clip=0.0))
    check(model, START | {name: START[name] - x * 0.5 / norm for name, x in expected.items()})


def test_clipping_counts_a_tied_weight_once(kit):
    first = kit.custom(square, W=random(4, 4))
    model = chain(wrap(first), wrap(kit.custom(square, W=kit.variable(first, "W"))))
    model.begin_update(X)[1](random(5, 4))
    (gradient,) = gradients(model).values()
    close(ts.clip_grad_norm(model, 0.1), norm := numpy.linalg.norm(gradient))
    close(gradients(model)["0/W"], gradient * 0.1 / norm)


@pytest.mark.filterwarnings("error::RuntimeWarning:tests")
def test_an_overflow_that_clipping_meets_skips_the_whole_step(kit):
    scaler = PyTorchGradScaler(True, init_scale=2.0**126)
    model = chain(
        wrap(kit.custom(linear, W=W), grad_scaler=scaler), wrap(kit.custom(linear, W=random(3, 3)))
    )
    before, norms = parameters(model), []
    while same(parameters(model), before):
        model.begin_update(X)[1](DY * 8)
        norms.append(ts.clip_grad_norm(model, 1.0))
        model.finish_update(SGD(1.0, grad_clip=0.0))
        assert len(norms) < 20
    assert len(norms) > 1 and not numpy.isfinite(norms[:-1]).any()
    close(norm_of({name: x - before[name] for name, x in parameters(model).items()}), 1.0)
