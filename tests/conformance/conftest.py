import pytest
from thinc.api import use_ops


@pytest.fixture
def cupy():
    import cupy

    with use_ops("cupy"):
        yield cupy
