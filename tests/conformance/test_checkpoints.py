"""Fine-tuning resumes bit for bit, against the run that was never saved."""

import pickle

import numpy
import pytest
from thinc.api import Adam, Linear, chain

import thinc_shims as ts
from tests.checkpoint.runs import left_out, restore_quietly
from tests.reference import random, same, train
from thinc_shims.storage import container

from .device import parameters, wrap
from .test_finetuning import START, mlp
from .test_sparse import sparse_table


def make(kit, **other):
    head = Linear(3, 3).initialize()
    head.set_param("W", head.ops.asarray(random(3, 3)))
    model = chain(wrap(kit.custom(mlp, **START | other), lr_scale=0.5), head)
    ts.param_group(ts.freeze(model, ["0/W", "1/W"]), "*/b", L2=0.0, lr_scale=2)
    return ts.Checkpoint(model=model, optimizer=Adam(0.05, L2=0.1))


def outcome(run):
    with run.model.use_params(run.optimizer.averages):
        averaged = {f"{path} averaged": x for path, x in parameters(run.model).items()}
    return parameters(run.model) | averaged


@pytest.mark.core
def test_a_run_resumes_on_its_base_through_a_freeze_and_an_unfreeze(kit, tmp_path):
    def refreeze(run):
        ts.unfreeze(ts.freeze(run.model, ["0/V", "1/b"]), "0/W")
        return run

    run, file = make(kit), tmp_path / "run.h5"
    train(run.model, run.optimizer, 2)
    run.save(file, frozen=False)
    assert left_out(file) == {"model/0/W", "model/1/W"}
    resumed = restore_quietly(make(kit, V=random(6, 3, seed=5)), file)
    for each in (run, resumed):
        train(refreeze(each).model, each.optimizer, 1)
    resumed.save(file, frozen=False)
    assert left_out(file) == {"model/1/W"}
    resumed = restore_quietly(refreeze(make(kit)), file)
    for each in (run, resumed):
        train(each.model, each.optimizer, 2)
    assert same(outcome(resumed), outcome(run))


def test_another_base_is_refused_and_a_copy_knows_what_was_stepped(kit, tmp_path):
    run, other, file = make(kit), make(kit, W=START["W"] + 1e-6), tmp_path / "run.h5"
    train(run.model, Adam(), 1)
    ts.freeze(run.model)
    for model in (run.model.copy(), pickle.loads(pickle.dumps(run.model))):
        ts.Checkpoint(model=model).save(file, frozen=False)
        assert left_out(file) == {"model/0/W", "model/1/W"}
    before = parameters(other.model)
    with pytest.raises(ts.LoadError, match=r"'model/0/W'.*another value.*Nothing was changed"):
        other.restore(file, strict=False)
    assert same(parameters(other.model), before)


def test_a_sparse_run_goes_on_between_two_backprops(kit, tmp_path):
    def backprop(run, low, high, scale=1.0):
        ids = numpy.random.default_rng(low).integers(low, high, 30)
        run.model.begin_update(ids)[1](random(30, 3, seed=high) * scale)

    def start():
        run = ts.Checkpoint(model=sparse_table(kit), optimizer=Adam(0.1))
        for low in (8, 0):
            backprop(run, low, low + 4)
            run.model.finish_update(run.optimizer)
        backprop(run, 9, 10, scale=0.0)  # Its moments move this row, because it is touched.
        backprop(run, 1, 4)
        return run

    def finish(run):
        for low in (2, 7):
            backprop(run, low, low + 3)
            run.model.finish_update(run.optimizer)
        return outcome(run)

    run, expected = start(), finish(start())
    copied = pickle.loads(pickle.dumps(run))
    with ts.CheckpointManager(run, tmp_path, background=True) as manager:
        file = manager.save()
        assert same(finish(run), expected)
    with container.load(file, "checkpoint") as opened:
        assert opened.meta["version"] == 2
    resumed = ts.Checkpoint(model=sparse_table(kit), optimizer=Adam(0.1))
    assert same(finish(restore_quietly(resumed, file)), expected)
    assert same(finish(copied), expected)
