"""Plain arrays by path, through safetensors and into a model with other weights."""

import numpy
import pytest
from safetensors.numpy import load, save
from thinc.api import SGD, Adam, Linear, chain

import thinc_shims as ts
from tests.reference import close, random, same, train

from .device import on, parameters, wrap
from .models import DY, W, X, linear, square


@pytest.mark.core
def test_a_tree_goes_through_safetensors_with_its_statistics(kit):
    nets = kit.Unregistered(), kit.Unregistered()
    source, target = (chain(wrap(net), Linear(2)).initialize(X) for net in nets)
    arrays = ts.state_dict(train(source, Adam(0.1), 2))
    assert arrays.keys() > parameters(source).keys()
    assert all(type(x) is numpy.ndarray and x.flags.carray for x in arrays.values())
    target.predict(X)
    before = target.to_bytes()
    with pytest.raises(ts.LoadError, match=r"'1/b': saved as \(3,\)"):
        ts.load_state_dict(target, arrays | {"1/b": random(3)})
    assert target.to_bytes() == before
    assert ts.load_state_dict(target, load(save(arrays))) == ([], [])
    close(target.predict(X), source.predict(X), 1e-6)
    assert (kit.statistics(nets[0]) == kit.statistics(nets[1])).all()


def test_a_lazy_model_is_built_or_left_as_it_was(kit):
    if (net := kit.lazy()) is None:
        return
    source, target = wrap(kit.lazy()).initialize(X), wrap(net)
    arrays, was_lazy = ts.state_dict(source), target.shims[0].backend.is_lazy()
    with pytest.raises(ts.LoadError):
        ts.load_state_dict(target, arrays | {"other": W})
    assert target.shims[0].backend.is_lazy() == was_lazy
    try:
        ts.load_state_dict(target, arrays)
    except ts.LoadError as error:
        assert "initialize(X)" in str(error)
        ts.load_state_dict(target.initialize(X), arrays)
    close(target.predict(X), source.predict(X), 1e-6)


def test_the_model_shares_no_memory_with_the_arrays(kit):
    module, given = kit.custom(linear, W=W), {"W": W * 2}
    model = wrap(module)
    ts.state_dict(model)["W"][:] = 0
    close(kit.weight(module, "W"), W)
    ts.load_state_dict(model, given)
    kept = ts.state_dict(model)
    train(model, SGD(0.1))
    assert same(given, {"W": W * 2}) and same(kept, given)
    assert not same(parameters(model), given)


def test_a_pending_backprop_keeps_its_weights_and_gradients_are_dropped(kit):
    model = wrap(kit.custom(linear, W=W))
    model.begin_update(X)[1](DY)
    _, backprop = model.begin_update(X)
    ts.load_state_dict(model, {"W": W * 2})
    assert not ts.gradients(model)["W"].any()
    close(backprop(DY), DY @ W.T)
    close(model.predict(X), X @ W * 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_makes_the_round_trip_exactly(kit, dtype):
    source, target = (wrap(kit.custom(linear, dtype, W=x)) for x in (W, W * 2))
    arrays = load(save(ts.state_dict(source)))
    assert arrays["W"].dtype == dtype.replace("bfloat16", "float32")
    ts.load_state_dict(target, arrays)
    assert same(parameters(target), parameters(source))
    with pytest.warns(UserWarning, match="Rounded 'W'"):
        ts.load_state_dict(target, {"W": W})


@pytest.mark.parametrize("path", ["0/W", "1/W"])
def test_a_weight_of_two_wrappers_appears_once_and_loads_under_either_path(kit, path):
    first, new = kit.custom(square, W=random(4, 4)), random(4, 4, seed=1)
    model = chain(wrap(first), wrap(kit.custom(square, W=kit.variable(first, "W"))))
    assert list(ts.state_dict(model)) == ["0/W"]
    with pytest.raises(ts.LoadError, match="ties it to '0/W'"):
        ts.load_state_dict(model, {"0/W": new, "1/W": new + 1})
    assert ts.load_state_dict(model, {path: new}) == ([], [])
    close(model.predict(X), numpy.tanh(numpy.tanh(X @ new) @ new))


def test_use_params_shows_its_values_and_refuses_a_load(kit):
    model = train(wrap(kit.custom(linear, W=W)), optimizer := Adam(0.1), 3)
    with model.use_params(optimizer.averages):
        (average,) = on(numpy, optimizer.averages).values()
        close(ts.state_dict(model)["W"], average.reshape(W.shape))
        with pytest.raises(ts.LoadError, match="inside use_params"):
            ts.load_state_dict(model, {"W": W})
