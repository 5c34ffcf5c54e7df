"""Runs the backend that docs/backends.md shows, which lives outside the package."""

import pickle

import pytest
from thinc.api import Adam

import thinc_shims as ts
from tests.manual import run_code
from tests.reference import close, native, random, train

X = random(5, 4)


@pytest.fixture(scope="module")
def Affine():
    return run_code("docs/backends.md").Affine


def test_a_backend_from_outside_trains_copies_and_saves(Affine):
    module = Affine(3, 4)
    twin = native([(module.W.value.T, module.b.value)])
    model = train(ts.wrap(module), Adam(0.1), 20)
    close(model.predict(X), train(twin, Adam(0.1), 20).predict(X))
    close(X @ module.W.value + module.b.value, twin.predict(X))
    data = model.to_bytes()
    for other in (ts.wrap(None).from_bytes(data), model.copy(), pickle.loads(pickle.dumps(model))):
        close(other.predict(X), model.predict(X))
