import gc
import os

import pytest
from hypothesis import settings

from tests import kits
from thinc_shims import fix_random_seed

# The tests' models are tiny, so their time goes to compiling.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--frameworks",
        default=",".join(kits.NAMES),
        help="the frameworks that the conformance suite runs on; a missing one fails the run",
    )


def pytest_generate_tests(metafunc):
    if "kit" in metafunc.fixturenames:
        names = metafunc.config.getoption("frameworks").split(",")
        metafunc.parametrize("kit", names, indirect=True)


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        name = item.callspec.params.get("kit") if hasattr(item, "callspec") else None
        test = item.originalname
        return name is None or test in getattr(kits.load(name), "ONLY", {test})

    # The slowest files go first, so that the workers finish together.
    slow = ("test_configs.py", "test_other_backends.py", "test_pipelines.py")
    items[:] = sorted(filter(is_wanted, items), key=lambda item: item.path.name not in slow)
    gc.freeze()  # Four frameworks' objects make each full collection take a second.


@pytest.fixture
def kit(request):
    kit = kits.load(request.param)
    reason = getattr(kit, "NOT_APPLICABLE", {}).get(request.function.__name__)
    if reason:
        pytest.skip(reason)
    return kit


@pytest.fixture(autouse=True)
def _seeded():
    fix_random_seed(0)
