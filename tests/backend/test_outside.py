"""What a backend from outside the package gets: that of docs/backends.md, and the toy kit's.

The kit's backend has members of its own that fail the test if the package touches them.
"""

import os
import pickle

import numpy
import pytest
from thinc.api import Adam, Dropout, Linear, chain

import thinc_shims as ts
from tests.checkpoint import runs
from tests.cli.test_info import distribution
from tests.hosting.drivers import DRIVERS, RATE, cotangent, once
from tests.hosting.test_pairs import check, expected, twice
from tests.kits import toy_framework, toy_kit
from tests.manual import run_code
from tests.reference import close, in_new_process, native, random, same, slope, train

X = random(5, 4)
WEIGHTS = {"W": random(4, 4) / 2, "b": random(4)}
HOSTS = ["torch", "keras", "jax", "paddle"]


@pytest.fixture(scope="module")
def manual():
    return run_code("docs/backends.md")


def affine(F, w, X):
    return X @ w.W + w.b


@pytest.fixture(params=["manual", "kit"])
def module(request, manual):
    """An affine model with `WEIGHTS`, of either backend."""
    if request.param == "kit":
        return toy_kit.custom(affine, **WEIGHTS)
    module = manual.Affine(4, 4)
    module.W.value, module.b.value = WEIGHTS["W"].copy(), WEIGHTS["b"].copy()
    return module


def test_a_backend_from_outside_trains_copies_and_saves(manual):
    module = manual.Affine(3, 4)
    twin = native([(module.W.value.T, module.b.value)])
    model = train(ts.wrap(module), Adam(0.1), 20)
    close(model.predict(X), train(twin, Adam(0.1), 20).predict(X))
    close(X @ module.W.value + module.b.value, twin.predict(X))
    data = model.to_bytes()
    for other in (ts.wrap(None).from_bytes(data), model.copy(), pickle.loads(pickle.dumps(model))):
        close(other.predict(X), model.predict(X))


def test_the_kits_own_members_fail_a_test_that_touches_them():
    backend = ts.wrap(toy_kit.Net()).shims[0].backend
    assert not set(toy_kit.OWN_NAMES.split()) & set(dir(ts.Backend))
    with pytest.raises(pytest.fail.Exception, match=r"read .* 'device'"):
        getattr(backend, "device", None)
    with pytest.raises(pytest.fail.Exception, match=r"set .* 'vjp'"):
        backend.vjp = None


@pytest.mark.parametrize("option", ["mixed_precision", "jit_compile"])
def test_an_option_that_the_backend_does_not_declare_is_refused(module, option):
    with pytest.raises(ts.ShimError, match=f"backend has no {option} option"):
        ts.wrap(module, **{option: True})


# Seeding


def test_fix_random_seed_calls_seed_once(module, monkeypatch):
    backend, seeds = type(ts.wrap(module).shims[0].backend), []
    monkeypatch.setattr(backend, "seed", classmethod(lambda cls, seed: seeds.append((cls, seed))))
    ts.fix_random_seed(7)
    assert seeds == [(backend, 7)]


PLUGIN = """
import thinc_shims

class Plugin(thinc_shims.Backend):
    name, seeds = "plugin", []

    @classmethod
    def seed(cls, seed):
        cls.seeds.append(seed)
"""


def test_an_entry_point_is_seeded_once_its_package_is_imported_and_not_before(tmp_path):
    (package := tmp_path / "plugin_package").mkdir()
    (package / "__init__.py").touch()
    (package / "backend.py").write_text(PLUGIN)
    entry = "[thinc_shims_backends]\nplugin = plugin_package.backend:Plugin\n"
    distribution(tmp_path, "plugin_package", "1", entry)
    code = """
        import sys, thinc_shims

        thinc_shims.fix_random_seed(1)
        assert "plugin_package" not in sys.modules
        import plugin_package
        thinc_shims.fix_random_seed(2)
        assert sys.modules["plugin_package.backend"].Plugin.seeds == [2]
    """
    in_new_process(code, env={**os.environ, "PYTHONPATH": str(tmp_path)})


# Checkpoints and signatures


@pytest.mark.parametrize("whose", ["manual", "kit"])
def test_a_run_with_dropout_resumes_exactly(manual, whose, tmp_path):
    def make(seed):
        ts.fix_random_seed(seed)
        # The manual's model has no dropout of its own.
        inner = toy_kit.Net(rate=0.3) if whose == "kit" else manual.Affine(3, 4)
        model = chain(ts.wrap(inner), Dropout(0.2), Linear(4, 3)).initialize(X)
        return ts.Checkpoint(model=model, optimizer=Adam(0.05), state={"losses": []})

    run = runs.train(make(0), 3)
    run.save(tmp_path / "run.h5")
    wanted, resumed = runs.outcome(runs.train(run, 3)), make(1)
    resumed.restore(tmp_path / "run.h5")
    assert runs.outcome(runs.train(resumed, 3)) == wanted


def test_a_signature_has_the_weights_shapes_and_gradients(module):
    found = ts.signature(ts.wrap(module), X, training=True)
    assert found.parameters == ("W", "b")
    assert list(found.backward_signature.gradients_to_parameters.values()) == ["W", "b"]
    assert len(found.backward_signature.gradients_to_user_inputs) == 1
    (given,), (result,) = found.user_input_specs, found.user_output_specs
    assert isinstance(given.shape[0], str) and given.shape == result.shape == (given.shape[0], 4)


def test_a_signature_has_the_state_and_leaves_it_as_it_was():
    model = ts.wrap(net := toy_kit.Net(rate=0.5))
    before, state = model.to_bytes(), net.dropout.state.value.copy()
    found = ts.signature(model, X, training=True)
    assert list(found.buffers_to_mutate.values()) == ["norm.mean", "norm.variance"]
    assert "dropout.state" in found.rng_states
    assert model.to_bytes() == before and (net.dropout.state.value == state).all()


# Hosting


@pytest.mark.parametrize("host", DRIVERS)
def test_a_host_gets_the_right_gradients_in_both_modes_and_trains_it(module, host):
    driver, wanted = DRIVERS[host], expected(affine, twice, WEIGHTS, X)
    hosted = driver.host(ts.wrap(module).initialize(X))
    for training in (True, False):
        check(driver.gradients(hosted, twice, X, training=training), wanted)
    driver.train(hosted, X, X, steps=1)
    gradient = slope(lambda W: ((X @ W + WEIGHTS["b"] - X) ** 2).mean(), WEIGHTS["W"])
    close(module.W.value, WEIGHTS["W"] - RATE * gradient)


def state_of(module):
    return {path: x.value.copy() for path, x in module.walk(toy_framework.Variable)}


@pytest.mark.parametrize("host", HOSTS)
def test_a_forward_with_a_training_parameter_gets_the_hosts_mode(host, monkeypatch):
    def forward(self, inputs, training=True):
        modes.append(training)
        return plain(self, inputs, training)

    plain, modes, driver = toy_kit.TapegradBackend.forward, [], DRIVERS[host]
    monkeypatch.setattr(toy_kit.TapegradBackend, "forward", forward)
    model = train(ts.wrap(net := toy_kit.Net(rate=0.5)).initialize(X), Adam(0.1))
    hosted, before = driver.host(model), state_of(net)
    modes.clear()
    Y, (dX,), _ = driver.gradients(hosted, once, X, training=False)
    assert set(modes) == {False} and same(state_of(net), before)
    close(Y, model.predict(X))
    # In inference mode the net is affine, so these rows are its Jacobian.
    jacobian = model.predict(numpy.eye(4, dtype="f")) - model.predict(X[:4] * 0)
    close(dX, cotangent(Y) @ jacobian.T)
    driver.gradients(hosted, once, X)
    assert modes[-1] is True and not same(state_of(net), before)


@pytest.fixture
def without_training(monkeypatch):
    plain = toy_kit.TapegradBackend.forward
    monkeypatch.setattr(toy_kit.TapegradBackend, "forward", lambda self, X: plain(self, X))


class Counting(toy_framework.Module):
    """An affine model whose state moves in training, and has no effect on its outputs."""

    def __init__(self):
        self.inner = toy_kit.custom(affine, **WEIGHTS)
        self.norm, self.dropout = toy_framework.BatchNorm(4), toy_framework.Dropout(0.5)
        self.norm.scale.kind = self.norm.offset.kind = "buffer"

    def __call__(self, X):
        self.dropout(self.norm(X))
        return self.inner(X)


@pytest.mark.usefixtures("without_training")
@pytest.mark.parametrize("host", HOSTS)
def test_a_forward_without_it_serves_if_it_agrees_with_predict_and_its_effects_are_undone(host):
    driver = DRIVERS[host]
    hosted = driver.host(ts.wrap(module := Counting()).initialize(X))
    before = state_of(module)
    check(driver.gradients(hosted, once, X, training=False), expected(affine, once, WEIGHTS, X))
    assert same(state_of(module), before)


@pytest.mark.usefixtures("without_training")
@pytest.mark.parametrize("host", HOSTS)
def test_a_forward_without_it_that_differs_refuses_the_backward_pass(host):
    driver = DRIVERS[host]
    model = ts.wrap(net := toy_kit.Net(rate=0.5)).initialize(X)
    hosted, before = driver.host(model), state_of(net)
    # Some hosts raise an error of their own, with the text of ours.
    with pytest.raises(Exception, match=r"inference mode.* tapegrad .* parameter `training`"):
        driver.gradients(hosted, once, X, training=False)
    assert same(state_of(net), before)
    assert driver.gradients(hosted, once, X)[1][0].any()


@pytest.mark.usefixtures("without_training")
def test_a_forward_without_it_that_differs_gives_the_outputs_of_predict():
    model = ts.wrap(toy_kit.Net(rate=0.5)).initialize(X)
    Y = ts.as_torch(model).eval()(DRIVERS["torch"].lib.tensor(X))
    assert Y.requires_grad
    close(Y.detach().numpy(), model.predict(X))
