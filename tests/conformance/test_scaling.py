import copy
import pickle

import numpy
import pytest
from thinc.api import SGD, PyTorchGradScaler

from tests.reference import close, same
from thinc_shims import ShimError

from .device import gradients, parameters, wrap
from .models import DY, W, X, expected_gradients, linear, squashed


def test_scaled_gradients_come_back_and_add_up_unscaled(kit):
    model = wrap(kit.custom(squashed, W=W), grad_scaler=PyTorchGradScaler(True, init_scale=1000))
    dX, dW = expected_gradients(squashed, {"W": W}, X, DY)
    for count in (1, 2):
        close(model.begin_update(X)[1](DY), dX)
        close(gradients(model)["W"], count * dW["W"])


def has_scale(kit, model, exponent):
    """Tell whether the loss scale is 2**exponent, by the gradient at which a copy overflows."""
    probe = copy.deepcopy(model)
    kit.assign(probe.shims[0].module, "W", numpy.eye(4, 3, dtype="float32"))
    fits, overflows = (numpy.full_like(DY, 2.0 ** (total - exponent)) for total in (127, 128))
    passed = [probe.begin_update(X * 0)[1](dY).any() for dY in (fits, overflows)]
    return passed == [True, False]


@pytest.mark.filterwarnings("error::RuntimeWarning:tests")
def test_an_overflow_skips_the_step_and_the_scale_finds_its_size(kit):
    scaler = PyTorchGradScaler(True, init_scale=2.0**100, growth_interval=2)
    model, optimizer = wrap(kit.custom(linear, W=W), grad_scaler=scaler), SGD(0.1, grad_clip=0.0)
    assert not model.begin_update(X)[1](DY * 1e12).any()
    model.finish_update(optimizer)
    assert same(parameters(model), {"W": W}) and has_scale(kit, model, 99)
    model = pickle.loads(pickle.dumps(model))
    for _ in range(2):
        model.begin_update(X)[1](DY)
        model.finish_update(optimizer)
    close(parameters(model)["W"], W - 0.2 * X.T @ DY)
    assert has_scale(kit, model, 100)


def test_a_nan_that_no_scale_cures_is_reported(kit):
    model = wrap(kit.custom(linear, W=W), grad_scaler=PyTorchGradScaler(True, init_scale=4))
    with pytest.warns(RuntimeWarning, match="NaN") as caught:
        for _ in range(3):
            model.begin_update(X)[1](DY * numpy.nan)
            model.finish_update(SGD(0.1))
    assert sum("skipped a step" in str(each.message) for each in caught) == 1


def test_options_that_cannot_work_are_refused(kit):
    for option, value in [("mixed_precision", "half"), ("grad_scaler", 128), ("jit_compile", "x")]:
        with pytest.raises(ShimError, match=option):
            wrap(kit.custom(linear, W=W), **{option: value})
