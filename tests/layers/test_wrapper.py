import inspect

import numpy
import pytest
import thinc.api
import torch
from torch import nn

import thinc_shims as ts
from tests.reference import in_new_process, random

THINCS_NAMES = [name for name in ts.__all__ if callable(getattr(thinc.api, name, None))]


@pytest.mark.parametrize("name", sorted(set(THINCS_NAMES) - {"keras_model_fns", "registry"}))
def test_thincs_names_take_thincs_arguments(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert arguments(ts) == arguments(thinc.api)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.wrap(nn.Linear), "instance"),
        (lambda: ts.wrap("model.pt"), "must end in .onnx"),
        (lambda: ts.wrap(3), "builtins.int"),
        (lambda: ts.wrap(nn.ReLU(), nO=0), "nO must be"),
        (lambda: ts.wrap(nn.ReLU(), dropout=1.5), "dropout rate"),
        (lambda: ts.wrap(nn.ReLU(), convert_inputs=1), "convert_inputs must be"),
        (lambda: ts.TensorFlowWrapper(nn.ReLU()), "Use wrap"),
        (lambda: ts.TorchScriptWrapper_v1(nn.ReLU()), "ScriptModule"),
        (lambda: ts.PyTorchWrapper_v2(nn.ReLU(), device="cuda:99"), "no GPU 99"),
        (
            lambda: ts.wrap(nn.ReLU()).predict(thinc.api.Ragged(random(2, 2), numpy.array([2]))),
            "Ragged",
        ),
        (lambda: ts.wrap_sequences(nn.ReLU(), max_length=2).predict([random(3, 2)]), "max_length"),
        (lambda: ts.wrap_sequences(nn.Flatten(0)).predict([random(3, 2)]), "must return"),
        (lambda: ts.wrap(nn.ReLU()).shims[0].from_bytes(None), "neither bytes"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(call, message):
    with pytest.raises(ts.ShimError, match=message):
        call()


def test_imports_stay_lazy_and_a_missing_framework_gives_the_install_command():
    code = """
        import sys
        import thinc_shims
        assert "thinc" not in sys.modules
        import thinc.api
        before = set(sys.modules)
        from thinc_shims import *
        fix_random_seed(0)
        heavy = {"tensorflow", "keras", "jax", "flax", "paddle", "numba", "torch"}
        assert not heavy & (set(sys.modules) - before)
        sys.modules.update(keras=None, paddle=None, jax=None)
        for call in (TensorFlowWrapper, PaddleWrapper, lambda model: JaxWrapper(model, {})):
            try:
                call(object())
            except ImportError as error:
                print(isinstance(error, ShimError), error)
    """
    lines = in_new_process(code).splitlines()
    for line, extra in zip(lines, ["tensorflow", "paddle", "jax"], strict=True):
        assert line.startswith("True") and f'pip install "thinc-shims[{extra}]"' in line


def test_wrapping_again_names_the_options_that_it_drops(recwarn):
    inner = ts.wrap(nn.Linear(2, 2), lr_scale=0.1, dropout=0.2)
    ts.wrap(inner, lr_scale=0.5, dropout=0.1)
    assert not recwarn
    with pytest.warns(UserWarning, match="without its dropout and lr_scale"):
        ts.wrap(inner)
    with pytest.warns(UserWarning, match="without its padding"):
        ts.wrap(ts.wrap_sequences(nn.Linear(2, 2)))


def test_gradients_need_an_optimizer():
    model = ts.wrap(nn.Linear(2, 2))
    model.shims[0].finish_update(None)
    model.begin_update(random(3, 2))[1](random(3, 2))
    with pytest.raises(ts.ShimError, match="no optimizer"):
        model.shims[0].finish_update(None)


def test_loading_inside_use_params_warns():
    model, optimizer = ts.wrap(nn.Linear(4, 4)), thinc.api.Adam(0.1)
    data = model.to_bytes()
    model.begin_update(random(3, 4))[1](random(3, 4))
    model.finish_update(optimizer)
    with model.use_params(optimizer.averages), pytest.warns(UserWarning, match="use_params"):
        model.from_bytes(data)


def test_a_complex_buffer_loads_into_a_wider_type():
    narrow, wide = nn.Identity(), nn.Identity()
    narrow.register_buffer("roots", torch.tensor([1 + 2j], dtype=torch.complex64))
    wide.register_buffer("roots", torch.zeros(1, dtype=torch.complex128))
    ts.wrap(wide).from_bytes(ts.wrap(narrow).to_bytes())
    assert numpy.array_equal(wide.roots, [1 + 2j])
