import pytest
import torch
from thinc.api import Adam, Linear, chain

import thinc_shims as ts
from tests.kits import torch_kit
from tests.ranks import launch
from tests.reference import layer_weights, native, random, same, train

from .on_ranks import CHECKS


def run_checks(size, frameworks, checks, fresh=False):
    return launch(size, "tests.distributed.on_ranks", frameworks, *checks, fresh=fresh)


@pytest.fixture(scope="module")
def job():
    return run_checks(2, "torch,jax", CHECKS)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.processes
def test_two_ranks(job, check):
    for code, output in job:
        assert f"passed {check}\n" in output and code == 0, output[-4000:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "frameworks", "checks"),
    [(2, "torch,keras,jax,paddle", CHECKS[:3]), (3, "torch", CHECKS[:-1])],
)
def test_four_frameworks_and_three_ranks(size, frameworks, checks):
    for code, output in run_checks(size, frameworks, checks, fresh=True):
        assert code == 0 and output.count("passed check_") == len(checks), output[-4000:]


def make(seed=0):
    return chain(
        ts.wrap(torch_kit.dense(layer_weights(4, 4, seed=seed))), native(layer_weights(4, 3))
    )


def test_without_a_launcher_it_is_the_model_alone():
    model = ts.DataParallel(make())
    assert (model.rank, model.world_size, model.get_dim("nO")) == (0, 1, 3)
    trained, alone = (ts.parameters(train(x, Adam(0.01), 3)) for x in (model, make()))
    assert same(trained, alone) and not torch.distributed.is_initialized()


def test_bytes_pass_between_it_and_the_plain_model(tmp_path):
    X, model = random(2, 4), ts.DataParallel(make())
    assert model.to_bytes() == make().to_bytes() and model.can_from_bytes(make(1).to_bytes())
    model.to_disk(tmp_path / "model")
    assert (make(1).from_disk(tmp_path / "model").predict(X) == model.predict(X)).all()
    assert model.from_bytes(make(2).to_bytes()) is model
    assert (model.predict(X) == make(2).predict(X)).all()
    outer, other = (
        chain(ts.DataParallel(make(seed)), Linear(2, 3).initialize()) for seed in (0, 1)
    )
    assert (other.from_bytes(outer.to_bytes()).predict(X) == outer.predict(X)).all()


def test_a_checkpoint_passes_between_it_and_the_plain_model(tmp_path):
    model, other, adam, other_adam = ts.DataParallel(make()), make(1), Adam(0.01), Adam(0.01)
    ts.Checkpoint(model=train(model, adam), optimizer=adam).save(tmp_path / "run.h5")
    ts.Checkpoint(model=other, optimizer=other_adam).restore(tmp_path / "run.h5")
    assert same(ts.parameters(train(model, adam)), ts.parameters(train(other, other_adam)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.DataParallel(torch.nn.Linear(2, 2)), "through wrap"),
        (lambda: ts.DataParallel(chain(ts.DataParallel(Linear()), Linear())), "already holds"),
        (lambda: ts.DataParallel(Linear(), timeout=0), "timeout must be"),
        (lambda: ts.DataParallel(Linear(), timeout="60"), "timeout must be"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ts.ShimError, match=message):
        call()


def test_half_a_launchers_environment_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ts.ShimError, match="unset WORLD_SIZE"):
        ts.DataParallel(Linear())
