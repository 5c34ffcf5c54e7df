import gc
import os
import signal

import pytest
from hypothesis import Phase, settings

from tests import kits
from thinc_shims import MissingFrameworkError, fix_random_seed

# The tests' models are tiny, so their time goes to compiling.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
gc.set_threshold(50_000)  # Imports and tracing make many objects, and little garbage.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--frameworks",
        default=",".join(kits.NAMES),
        help="the frameworks that the conformance suite runs on; a missing one fails the run. "
        "'installed' takes those that are",
    )
    parser.addoption(
        "--device",
        choices=["cpu", "gpu"],
        help="where the conformance suite puts its models; gpu also collects the tests marked so",
    )


def pytest_configure(config):
    # A job in the background inherits an ignored Ctrl-C, and would pass that on to its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if device := config.getoption("device"):
        os.environ["THINC_SHIMS_TEST_DEVICE"] = device  # For child processes too.
    if device == "gpu":
        # The tolerances are those of float32. `make test-gpu` runs the exports with TF32 too.
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"


def pytest_generate_tests(metafunc):
    if "kit" in metafunc.fixturenames:
        names = metafunc.config.getoption("frameworks").split(",")
        names = kits.installed() if names == ["installed"] else names
        metafunc.parametrize("kit", names, indirect=True)


@pytest.hookimpl(tryfirst=True)  # It marks tests, before pytest selects by their marks.
def pytest_collection_modifyitems(items):
    def is_wanted(item):
        name = item.callspec.params.get("kit") if hasattr(item, "callspec") else None
        if item.get_closest_marker("gpu") and os.environ.get("THINC_SHIMS_TEST_DEVICE") != "gpu":
            return False
        markers = name and getattr(kits.load(name), "MARKERS", None)
        if not markers or any(map(item.get_closest_marker, markers)):
            return True
        item.add_marker("slow")
        return item.path.parent.name == "conformance" and hasattr(kits.load(name), "REST_IS_SLOW")

    # The slowest files go first, so that the workers finish together.
    slow = ("test_configs.py", "test_other_backends.py", "test_pipelines.py")
    items[:] = sorted(filter(is_wanted, items), key=lambda item: item.path.name not in slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except MissingFrameworkError as error:
        if "NNX modules need a newer Flax" not in str(error):
            raise
        pytest.skip(str(error))  # `make test-versions` has the oldest Flax too.


@pytest.fixture
def kit(request):
    kit = kits.load(request.param)
    for marker in request.node.iter_markers("needs"):
        (capability,) = marker.args
        if reason := getattr(kit, "LACKS", {}).get(capability):
            pytest.skip(reason)
    return kit


@pytest.fixture(autouse=True, scope="module")
def _earlier_objects_frozen():
    """Keep collections short. With all that earlier files have left, each would take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    fix_random_seed(0)
