"""Checks that every rank of a job runs. One job runs them all, because starting it is slow."""

import copy
import os
import pickle
import sys
import tempfile
import time
import warnings

import numpy
import pytest
import thinc.api
import torch.distributed as dist
from thinc.api import SGD, Adam, Linear, chain, with_array

import thinc_shims as ts
from tests import kits
from tests.kits import torch_kit
from tests.manual import run_code
from tests.reference import close, layer_weights, native, opaque, random, same
from thinc_shims.distributed import buckets

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROWS = 12
FRAMEWORKS = ["torch", "jax"]


def mixed(seed):
    layers = [
        ts.wrap(kits.load(name).dense(layer_weights(4, 8, 4, seed=seed + index)))
        for index, name in enumerate(FRAMEWORKS)
    ]
    return chain(*layers, native(layer_weights(4, 4, seed=seed)))


def backprop(model, X, rows):
    Y, callback = model.begin_update(X)
    callback((Y - 1) / rows)


def train(model, optimizer, steps=1, share=lambda X: X[RANK::SIZE]):
    """A DataParallel gets its share of each batch, and any other model all of it."""
    split = any(isinstance(node, ts.DataParallel) for node in model.walk())
    for step in range(steps):
        X = random(ROWS, 4, seed=step)
        if (X := share(X) if split else X) is not None:
            backprop(model, X, ROWS / SIZE if split else ROWS)
        model.finish_update(optimizer)
    return model


def agree(value):
    values = [None] * SIZE
    dist.all_gather_object(values, value)
    assert all(each == value for each in values)


def matches(model, alone):
    """Within 1e-5 of one process, and on all ranks exactly."""
    found, expected = ts.parameters(model), ts.parameters(alone)
    agree({path: array.tobytes() for path, array in found.items()})
    assert found.keys() == expected.keys()
    for path in found:
        close(found[path], expected[path], 1e-5)


def check_shares_of_a_batch_match_one_process_clipping_after_the_average():
    for make in (lambda: Adam(0.01, L2=0.01), lambda: SGD(0.5, grad_clip=0.05)):
        model, optimizer, other = ts.DataParallel(mixed(10 * RANK)), make(), make()
        assert (model.rank, model.world_size) == (RANK, SIZE)
        assert same(ts.parameters(model), ts.parameters(mixed(0)))
        matches(train(model, optimizer, 10), alone := train(mixed(0), other, 10))
        with model.use_params(optimizer.averages), alone.use_params(other.averages):
            matches(model, alone)


def check_groups_and_clipping_by_the_norm_of_the_average():
    def tuned():
        return ts.freeze(ts.param_group(mixed(0), "0/*", lr_scale=0.3), f"{len(FRAMEWORKS)}/b")

    model, alone, sgd = ts.DataParallel(inside := tuned()), tuned(), SGD(0.5, grad_clip=0.0)
    for step, clipped in enumerate([model, inside, model, model]):
        X = random(ROWS, 4, seed=step)
        backprop(model, X[RANK::SIZE], ROWS / SIZE)
        backprop(alone, X, ROWS)
        agree(norm := ts.clip_grad_norm(clipped, 0.2))
        close(norm, ts.clip_grad_norm(alone, 0.2), 1e-5)
        assert norm > 0.2
        if step == 2:  # What comes after the clipping is averaged too.
            backprop(model, X[RANK::SIZE] * 2, ROWS / SIZE)
            backprop(alone, X * 2, ROWS)
        model.finish_update(sgd)
        alone.finish_update(sgd)
        matches(model, alone)
    with pytest.raises(ts.ShimError, match="Rank 0 is clipping gradients"):
        ts.clip_grad_norm(model, 1) if RANK == 0 else model.finish_update(sgd)


def check_several_buckets_and_accumulated_gradients():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "MIN_BUCKET_SIZE", 25)
        model, alone, sgd = ts.DataParallel(mixed(10 * RANK)), mixed(0), SGD(0.1, grad_clip=0.0)
        for seed in range(3):
            X = random(ROWS, 4, seed=seed)
            backprop(model, X[RANK::SIZE], ROWS / SIZE)
            backprop(alone, X, ROWS)
            matches(train(model, sgd), train(alone, sgd))


def check_a_rank_with_an_empty_batch_or_none():
    for nothing in (lambda X: X[:0], lambda X: None):
        model = ts.DataParallel(mixed(0))
        train(model, SGD(0.1), 3, lambda X: nothing(X) if RANK == 0 else X[RANK - 1 :: SIZE - 1])  # noqa: B023
        matches(model, train(mixed(0), SGD(0.1), 3))


def branches(F, w, X, used):
    return X * (w.first if used else w.second) * w.frozen


def check_unused_and_frozen_weights():
    def make():
        names = ("first", "second", "never", "frozen")
        module = torch_kit.custom(branches, **{x: random(4, seed=i) for i, x in enumerate(names)})
        torch_kit.freeze(module, "frozen")
        return ts.wrap(module)

    model, alone, adam = ts.DataParallel(make()), make(), Adam(0.1, L2=0.1)
    for _ in range(3):
        for rank in range(SIZE):
            for each, rows in [(alone, SIZE)] + [(model, 1)] * (rank == RANK):
                backprop(each, (random(3, 4, seed=rank), rank == 0), rows)
        model.finish_update(adam)
        alone.finish_update(adam)
    matches(model, alone)
    before, after = ts.parameters(make()), ts.parameters(model)
    assert {x for x in before if (before[x] == after[x]).all()} == {"never", "frozen"}


def check_shared_narrow_scalar_and_sparse_weights():
    def make():
        module, linear = torch_kit.dense(layer_weights(4, 4)), native(layer_weights(4, 4))
        scalar = torch_kit.custom(lambda F, w, X: X * w.s, "float64", s=numpy.array(0.5))
        return chain(ts.wrap(module), linear, ts.wrap(module), ts.wrap(scalar), linear)

    matches(train(ts.DataParallel(make()), SGD(0.1), 3), train(make(), SGD(0.1), 3))
    table = torch_kit.embedding(random(SIZE + 1, 4, seed=RANK))
    narrow = torch_kit.custom(lambda F, w, X: X * w.s, "bfloat16", s=numpy.ones(4) + RANK)
    model = ts.DataParallel(chain(ts.wrap(table), ts.wrap(narrow)))
    backprop(model, numpy.array([RANK, RANK]), 1)
    model.finish_update(SGD(0.1))
    agree(model.to_bytes())
    moved = (ts.parameters(model)["0/weight"] != random(SIZE + 1, 4)).any(1)
    assert moved.tolist() == [True] * SIZE + [False]


def normalized():
    return chain(ts.wrap(torch_kit.Net(rate=0.5)), Linear(2, 3).initialize())


def check_a_nan_on_one_rank_skips_the_step_on_all():
    for bad in range(2):
        model, adam = ts.DataParallel(normalized()), Adam(0.01)
        before = ts.parameters(train(model, adam))
        with pytest.warns(RuntimeWarning, match="skipped a step") as caught:
            train(model, adam, share=lambda X: X * (numpy.nan if bad == RANK else 1))  # noqa: B023
        assert len(caught) == 2 and same(ts.parameters(model), before)
        agree(model.to_bytes())
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert not same(ts.parameters(train(model, adam)), before)
        assert numpy.isfinite(model.predict(random(3, 4))).all()


def check_buffers_agree_and_come_from_a_rank_that_had_data():
    model = ts.DataParallel(normalized())
    for source in range(SIZE):
        alone = normalized().from_bytes(model.to_bytes())
        alone.begin_update(random(ROWS, 4) + source)
        train(model, Adam(0.01), share=lambda X: X + RANK if source <= RANK else X[:0])  # noqa: B023
        agree(model.to_bytes())
        found, expected = (x.layers[0].shims[0].module for x in (model.layers[0], alone))
        assert (torch_kit.statistics(found) == torch_kit.statistics(expected)).all()


def check_a_model_that_is_built_later():
    ts.fix_random_seed(RANK)
    X = random(ROWS, 4)
    model = ts.DataParallel(chain(ts.wrap(torch_kit.lazy()), Linear(2))).initialize(X)
    agree(model.to_bytes())
    model = ts.DataParallel(ts.wrap(torch_kit.lazy()))
    agree(model.begin_update(X)[0].tobytes())
    agree(train(model, Adam(0.01), 2).to_bytes())


def check_freezing_on_the_way():
    model, alone = ts.DataParallel(mixed(0)), mixed(0)
    for each, inner in ((model, model.layers[0]), (alone, alone)):
        for flag in (True, False, True):
            inner.layers[0].shims[0].module.requires_grad_(flag)
            train(each, SGD(0.1), 2)
    matches(model, alone)


def check_inside_another_layer():
    model = with_array(chain(ts.DataParallel(mixed(10 * RANK)), thinc.api.noop()))
    alone = with_array(chain(mixed(0), thinc.api.noop()))
    matches(train(model, Adam(0.01), 3), train(alone, Adam(0.01), 3))


def check_copies_are_taken_alone_and_train_together():
    model = ts.DataParallel(chain(ts.wrap(torch_kit.dense(layer_weights(4, 4))), Linear(2, 4)))
    before = ts.parameters(train(model.initialize(), SGD(0.1)))
    for make in (thinc.api.Model.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        if RANK == 0:
            make(model).predict(random(2, 4))
        matches(train(make(model), SGD(0.1), 2), train(model.layers[0].copy(), SGD(0.1), 2))
    assert same(ts.parameters(model), before)


def check_a_checkpoint_for_each_rank_resumes_exactly():
    def start(seed):
        ts.fix_random_seed(seed + RANK)
        return ts.Checkpoint(model=ts.DataParallel(normalized()), adam=Adam(0.01))

    with tempfile.TemporaryDirectory() as folder:
        run, path = start(0), os.path.join(folder, "run.h5")
        train(run.model, run.adam, 2)
        run.save(path)
        expected = train(run.model, run.adam, 2).to_bytes()
        (run := start(10)).restore(path)
        assert train(run.model, run.adam, 2).to_bytes() == expected


def check_the_manuals_script_learns():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        page = run_code("docs/parallel.md")
        assert len(os.listdir()) == (0 if RANK else 2)
    assert abs(page.model.predict(page.X) - page.Y).mean() < 0.2
    agree(page.model.to_bytes())


def check_different_models_are_refused_on_every_rank():
    with pytest.raises(ts.ShimError, match=r"rank 0 has 'W'.*\(2, 4\).*rank 1 has 'W'.*\(3, 4\)"):
        ts.DataParallel(Linear(2 + RANK, 4).initialize())
    with pytest.raises(ts.ShimError, match="rank 0 has nothing"):
        ts.DataParallel(ts.wrap(torch_kit.dense(layer_weights(*[4] * (2 + RANK)))))
    with pytest.raises(ts.ShimError, match="Wrap its model with thinc_shims"):
        ts.DataParallel(opaque())


def check_ranks_that_drift_apart_are_stopped():
    with pytest.raises(ts.ShimError, match="other values on rank 1"):
        train(ts.DataParallel(mixed(0)), SGD(0.1 + RANK), 2)
    model = ts.DataParallel(mixed(0))
    if RANK == 0:
        model.from_bytes(mixed(5).to_bytes())
    with pytest.raises(ts.ShimError, match="load the same weights on all"):
        train(model, SGD(0.1))
    with pytest.raises(ts.ShimError, match="Rank 0 is finishing an update, while rank 1 is start"):
        train(model, SGD(0.1)) if RANK == 0 else ts.DataParallel(mixed(0))


def check_a_silent_rank_ends_the_others_at_the_timeout():
    ts.DataParallel(Linear(2, 4).initialize())  # Meeting first, so that they connect in time.
    model, start = ts.DataParallel(Linear(2, 4).initialize(), timeout=3), time.monotonic()
    if RANK == 0:
        with pytest.raises(ts.ShimError, match="silent for 3 seconds"):
            train(model, SGD(0.1))
        assert 3 <= time.monotonic() - start < 30
    dist.barrier()


def check_a_dead_rank_ends_the_others_at_once():
    model, start = ts.DataParallel(Linear(2, 4).initialize()), time.monotonic()
    dist.barrier()
    if RANK == 1:
        print("passed check_a_dead_rank_ends_the_others_at_once", flush=True)
        os._exit(0)
    with pytest.raises(ts.ShimError, match="lost the other ranks"):
        train(model, SGD(0.1), 2)
    assert time.monotonic() - start < 30


CHECKS = [name for name in list(globals()) if name.startswith("check_")]

if __name__ == "__main__":
    FRAMEWORKS[:] = sys.argv[1].split(",")
    for name in sys.argv[2:]:
        globals()[name]()
        print("passed", name, flush=True)
