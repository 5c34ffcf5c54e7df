"""Lending weights back and forth must not pile up views that own one another."""

import gc

import jax
import pytest
from thinc.api import Adam

from tests import kits
from tests.reference import layer_weights, random, train
from thinc_shims import as_jax, wrap

X = random(5, 4)


def growth(step):
    """The objects that 30 steps leave behind."""
    counts = []
    for _ in range(2):
        for _ in range(30):
            step()
        gc.collect()
        counts.append(len(gc.get_objects()))
    return counts[1] - counts[0]


@pytest.mark.parametrize("guest", ["torch", "keras", "jax", "paddle"])
def test_passes_with_lent_params_leave_nothing_behind(guest):
    hosted = as_jax(wrap(kits.load(guest).dense(layer_weights(4, 6, 3))).initialize(X))
    params = hosted.params
    assert growth(lambda: jax.block_until_ready(hosted.apply(params, X))) < 30


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_use_params_leaves_nothing_behind_in_torch(dtype):
    module = kits.load("torch").custom(lambda F, w, X: X @ w.W, dtype, W=random(4, 3))
    model = train(wrap(module), optimizer := Adam(), 2)
    before = model.predict(X)

    def step():
        with model.use_params(optimizer.averages):
            pass

    assert growth(step) < 30 and (model.predict(X) == before).all()
