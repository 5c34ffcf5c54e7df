"""Inputs far larger than the example's."""

import numpy
import pytest
import torch

from tests.kits import torch_kit
from tests.reference import close, random
from thinc_shims import export, wrap

from .artifacts import load

X = random(2, 4)
LARGE = numpy.array([[-17, -20, -120, 100], [99, 100, -numpy.inf, -numpy.inf]], "float32")


@pytest.mark.parametrize("file", ["saved", "model.onnx"])
def test_logarithms_of_exponentials_stay_right(file, tmp_path, recwarn):
    def stable(F, w, x):
        return torch.nn.functional.logsigmoid(x), torch.logaddexp(x, x.flip(1) - 1)

    (name,) = export(wrap(torch_kit.custom(stable)), tmp_path / file, X).user_inputs
    found = load(tmp_path / file)({name: LARGE})
    for key, expected in zip(sorted(found), stable(None, None, torch.tensor(LARGE)), strict=True):
        close(found[key], expected.numpy())
    assert not [x for x in recwarn if "infinity" in str(x.message)]


def test_a_formula_that_overflows_only_in_the_export_gets_a_warning(tmp_path):
    model = wrap(torch_kit.custom(lambda F, w, x: x.logcumsumexp(1)))
    with pytest.warns(UserWarning, match="infinity or a NaN"):
        export(model, tmp_path / "model.onnx", X)
