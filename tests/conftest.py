import pytest
from hypothesis import settings

from tests import kits
from thinc_shims import fix_random_seed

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
        test = metafunc.function.__name__
        names = [name for name in names if test in getattr(kits.load(name), "ONLY", {test})]
        metafunc.parametrize("kit", names, indirect=True)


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
