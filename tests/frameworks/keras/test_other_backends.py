"""Keras on torch and on JAX, in processes that can't import TensorFlow."""

import os
import re

import numpy
import pytest
from thinc.api import Adam

import thinc_shims as ts
from tests.conformance.models import X
from tests.kits.keras_kit import Net
from tests.reference import close, in_new_process, train

CODE = """
    import sys
    sys.modules["tensorflow"] = None
    import numpy, pytest, thinc_shims
    from thinc.api import Adam
    from tests.conformance.models import X
    from tests.kits import keras_kit
    from tests.reference import train

    model = thinc_shims.wrap(None).from_disk(sys.argv[1] + "/from_tensorflow")
    numpy.save(sys.argv[1] + "/outputs", [model.predict(X), train(model, Adam(0.1)).predict(X)])
    model.to_disk(sys.argv[1] + "/back")
    quick = ["-m", f"{sys.argv[2]} and not (slow or install or costly)", "--frameworks", "keras"]
    quick += ["-k", "not (_EMPTY_TABLE or _GIVEN_TOKENS)"]  # Keras's lookups need TensorFlow.
    sys.exit(pytest.main([*sys.argv[3:], *quick, "-qp", "no:cacheprovider"]))
"""
OWN = [f"tests/frameworks/keras/test_{name}.py" for name in ("backend", "compat", "loading")]


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize(
    ("part", "own"), [("core", []), pytest.param("not core", OWN, marks=pytest.mark.slow)]
)
@pytest.mark.processes
def test_the_suites_pass_and_weights_cross_between_backends(backend, part, own, tmp_path):
    model = train(ts.wrap(Net(5, squash=True)), Adam(0.1))
    model.to_disk(tmp_path / "from_tensorflow")
    env = {**os.environ, "KERAS_BACKEND": backend}
    output = in_new_process(CODE, tmp_path, part, "tests/conformance", *own, env=env)
    assert int(re.search(r"(\d+) passed", output)[1]) > (100 if own else 20)
    assert "skipped" not in output
    before, after = numpy.load(tmp_path / "outputs.npy")
    close(before, model.predict(X))
    close(ts.wrap(None).from_disk(tmp_path / "back").predict(X), after)
