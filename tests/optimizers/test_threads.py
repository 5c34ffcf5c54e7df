import multiprocessing
import os
import shutil
import threading
from pathlib import Path

import numpy
import pytest
import torch
from thinc.api import Adam

import thinc_shims
from tests.reference import close, in_new_process, random
from thinc_shims.frameworks.torch import runtime as torch_threads
from thinc_shims.optimizers import threads
from thinc_shims.optimizers.step import Update, step

SHAPES = [(1500, 1001), (5,), (700, 300), (1,)]


def stepped(count, share=threads.share):
    optimizer, weights = Adam(0.01, L2=0.1), [random(*shape) for shape in SHAPES]
    slopes = [random(*shape, seed=1) for shape in SHAPES]
    for _ in range(3):
        updates = [Update((0, str(i)), W, slopes[i], W) for i, W in enumerate(weights)]
        step(optimizer, updates, threads.Pool(lambda: count, share))
    return numpy.concatenate([x.ravel() for x in (*weights, *optimizer.averages.values())])


def test_any_number_of_threads_gives_the_same_bits_and_thincs_result():
    def together(work, count):
        """Hold each thread back until all have come, so that the caller can't do it all alone."""
        barrier, names = threading.Barrier(count), set()

        def join():
            names.add(threading.current_thread().name)
            barrier.wait(60)
            work()

        threads.share(join, count)
        helpers.append(sum(name.startswith("thinc-shims") for name in names))

    alone = stepped(1)
    for count in (2, 5):
        helpers = []
        assert (stepped(count, together) == alone).all() and (stepped(count) == alone).all()
        assert max(helpers) == count - 1
    optimizer, expected = Adam(0.01, L2=0.1), random(*SHAPES[0])
    for _ in range(3):
        optimizer((0, "W"), expected, random(*SHAPES[0], seed=1))
    close(alone[: expected.size], expected.ravel())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_steps_with_threads_of_its_own():
    expected = stepped(3)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (pool.apply_async(stepped, [3]).get(60) == expected).all()


@pytest.mark.parametrize(("value", "most"), [("1", 1), ("1,4", 1), ("", 999), ("many", 999)])
def test_the_environment_limits_the_threads(value, most, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert threads.limit() == min(most, len(os.sched_getaffinity(0)))


@pytest.mark.slow
def test_the_kernels_are_cached_and_run_where_nothing_can_be_written(tmp_path):
    package = shutil.copytree(
        Path(thinc_shims.__file__).parent,
        tmp_path / "thinc_shims",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import numpy, thinc_shims
        from thinc_shims.optimizers import kernels
        weights, _ = thinc_shims.SGD(0.5)((0, "W"), numpy.ones(1, "f"), numpy.ones(1, "f"))
        print(weights[0], sum(kernels.update.stats.cache_hits.values()))
    """
    # A file in the place of each folder, because permissions don't stop root.
    blocked = package / "optimizers" / "__pycache__"
    blocked.touch()
    env = {**os.environ, "HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    assert in_new_process(code, env=env).split() == ["0.5", "0"]
    blocked.unlink()
    assert [in_new_process(code, env=env).split()[1] for _ in range(2)] == ["0", "1"]


def test_torchs_own_threads_give_the_same_bits():
    def trained(count):
        torch.set_num_threads(count)
        module = torch.nn.Linear(1500, 1001, bias=False)
        module.weight.data = torch.tensor(random(1001, 1500))
        model, optimizer = thinc_shims.wrap(module), Adam(0.01, L2=0.1)
        for seed in range(3):
            module.weight.grad = torch.tensor(random(1001, 1500, seed=seed))
            model.finish_update(optimizer)
        return module.weight.detach().numpy()

    before, seen = torch.get_num_threads(), set()
    try:
        assert (trained(1) == trained(3)).all()
        torch_threads.share(lambda: seen.add(threading.get_native_id()), 3)
        with pytest.raises(ZeroDivisionError):
            torch_threads.share(lambda: 1 / 0, 3)
    finally:
        torch.set_num_threads(before)
    assert len(seen) == 3


def test_moments_without_gradients_reach_zero_and_not_denormals():
    optimizer, weights = Adam(0.01, beta1=0.9, beta2=0.9), random(4)
    for slope in [1.0, *[0.0] * 1000]:
        step(optimizer, [Update((0, "W"), weights, numpy.full(4, slope, "f"), weights)])
    assert not optimizer.mom1[0, "W"].any() and not optimizer.mom2[0, "W"].any()
