import re

import pytest

from tests.reference import in_new_process

MODULES = ["test_tensorflow_wrapper", "test_pytorch_wrapper", "test_torchscriptwrapper"]


@pytest.mark.processes
def test_thincs_installed_tests_pass_on_our_names():
    # The four left out read Thinc's internals, or demand that a plain subclass be refused.
    output = in_new_process(
        "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))",
        *["-p", "tests.thinc_names", "-p", "no:cacheprovider", "-q", "-rs", "--pyargs"],
        *[f"thinc.tests.layers.{name}" for name in MODULES],
        *["-k", "not accumulate_gradients and not keras_subclass_decorator"],
    )
    assert int(re.search(r"(\d+) passed", output)[1]) >= 30 and "4 deselected" in output
    assert all("GPU" in line for line in output.splitlines() if line.startswith("SKIPPED"))
