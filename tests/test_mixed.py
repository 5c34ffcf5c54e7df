"""All four frameworks and a native layer in one chain."""

import numpy
import pytest
from thinc.api import Adam, chain

import thinc_shims as ts
from tests import kits
from tests.conformance.models import X
from tests.reference import close, in_new_process, layer_weights, native, train


def weights(seed):
    return [layer_weights(4, 8, 4, seed=seed + index) for index in range(5)]


def mixed(seed):
    *wrapped, last = weights(seed)
    names = ["torch", "keras", "jax", "paddle"]
    layers = [ts.wrap(kits.load(name).dense(x)) for name, x in zip(names, wrapped, strict=True)]
    return chain(*layers, native(last))


@pytest.mark.processes
def test_the_chain_matches_its_native_twin_and_reloads_in_a_new_process(tmp_path):
    model, twin = mixed(0), chain(*map(native, weights(0)))
    start = twin.predict(X)
    close(train(model, Adam(0.01), 20).predict(X), train(twin, Adam(0.01), 20).predict(X))
    assert abs(twin.predict(X) - start).max() > 0.1
    model.to_disk(tmp_path / "model")
    code = """
        import sys, numpy
        from tests.test_mixed import X, mixed
        numpy.save(sys.argv[1] + "/Y", mixed(10).from_disk(sys.argv[1] + "/model").predict(X))
    """
    in_new_process(code, tmp_path)
    close(numpy.load(tmp_path / "Y.npy"), model.predict(X), 1e-6)
