import pytest

from .drivers import DRIVERS


@pytest.fixture(params=DRIVERS)
def driver(request):
    return DRIVERS[request.param]


@pytest.fixture(params=["torch", "keras", "jax", "paddle"])
def eager(request):
    return DRIVERS[request.param]
