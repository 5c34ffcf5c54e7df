"""Ranks on one GPU. Collected with `--device gpu` only."""

import pytest

from tests.ranks import launch

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("size", "backend"), [(1, "nccl"), (2, "gloo")])
def test_ranks_on_a_gpu_match_one_process(size, backend):
    pytest.importorskip("torch")
    results = launch(size, "tests.distributed.on_gpu_ranks", backend, fresh=True)
    assert all(code == 0 for code, _ in results), results
    assert len({output.split("saved ")[1].split()[0] for _, output in results}) == 1
