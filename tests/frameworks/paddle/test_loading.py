"""A layer's own saving and loading code runs as it does under `set_state_dict`."""

import copy

import paddle
import pytest
from paddle import nn
from thinc.api import Adam

import thinc_shims as ts
from tests.reference import close, random, same, train
from tests.routes import (
    both_routes,
    every_route,
    load_arrays,
    restore,
    through_bytes,
    without_record,
)

X = random(8, 4)


def output(layer):
    return layer(paddle.to_tensor(X)).numpy()


@ts.register("tests.paddle_scaled.v1")
class Scaled(nn.Layer):
    """It saves a setting, takes the saved width, and reads the keys of a plain `Linear`."""

    def __init__(self, gain=1.0, width=4, error=None):
        super().__init__()
        self.inner, self.gain, self.loads, self.error = nn.Linear(4, width), gain, 0, error

    def state_dict(self, *args, **kwargs):
        return {**super().state_dict(*args, **kwargs), "gain": self.gain}

    def set_state_dict(self, state, use_structured_name=True):
        state = {f"inner.{k}" if k in ("weight", "bias") else k: x for k, x in state.items()}
        self.gain, self.loads = state.get("gain", 1.0), self.loads + 1
        if state["inner.weight"].shape[1] != self.inner.weight.shape[1]:
            self.inner = nn.Linear(4, state["inner.weight"].shape[1])
        super().set_state_dict(state, use_structured_name)
        if self.error:
            raise self.error

    def forward(self, X):
        return self.inner(X) * self.gain


@every_route
@pytest.mark.parametrize("make", [Scaled, lambda: Scaled(width=2), lambda: None])
def test_an_override_runs_once(route, make):
    source = Scaled()
    source.gain = 3.0
    model = route(ts.wrap(source), ts.wrap(make()))
    close(model.predict(X), output(source))
    assert model.shims[0].module.loads == 1


def test_renamed_weights_keep_their_optimizer_state():
    runs = [{"model": ts.wrap(x), "optimizer": Adam(0.01)} for x in (nn.Linear(4, 4), Scaled())]
    train(*runs[0].values(), 2, X=X)
    restore(*runs)
    close(*[train(*run.values(), 2, X=X).predict(X) for run in runs])


def test_a_state_dict_hook_decides_what_is_loaded():
    def make():
        layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4))
        layer.register_state_dict_hook(lambda x: {**x, "0.weight": 2 * x["0.weight"]})
        layer.eval()
        return layer

    source, expected = make(), make()
    expected.set_state_dict(source.state_dict())
    close(through_bytes(ts.wrap(source), ts.wrap(make())).predict(X), output(expected))


def test_a_recurrent_layer_with_a_hook_loads():
    source, target = nn.LSTM(4, 3), nn.LSTM(4, 3)
    target.register_state_dict_hook(lambda state: state)
    for first, second in [(source, target), (target, nn.LSTM(4, 3))]:
        loaded = through_bytes(ts.wrap(first), ts.wrap(second))
        assert same(ts.parameters(loaded), ts.parameters(ts.wrap(source)))


def test_data_without_a_record_of_the_state_dict_still_loads():
    source, target = Scaled(2.0), Scaled(2.0)
    ts.wrap(target).shims[0].from_bytes(without_record(ts.wrap(source), extra=None))
    close(output(target), output(source))


def test_what_paddle_would_skip_is_refused():
    more, narrow, model = Scaled(), Scaled(), ts.wrap(Scaled())
    more.other, narrow.inner = nn.Linear(1, 1), nn.Linear(2, 4)
    before = model.to_bytes()
    with pytest.raises(ts.LoadError, match=r"Not in the model: 'other\.weight'"):
        through_bytes(ts.wrap(more), model)
    with pytest.raises(ts.LoadError, match=r"Not in the data: 'other\.weight'"):
        through_bytes(model, ts.wrap(more))
    with pytest.raises(ts.LoadError, match=r"'inner\.weight'.*shape"):
        through_bytes(ts.wrap(narrow), model)
    assert model.to_bytes() == before


@both_routes
@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_override_that_fails_changes_nothing(error, width, route):
    model = ts.wrap(layer := Scaled())
    model.begin_update(X)[1](X)
    layer.error, expected, gradients = error, output(layer), copy.deepcopy(ts.gradients(model))
    with pytest.raises(ts.LoadError if error is KeyError else error):
        route(ts.wrap(Scaled(3.0, width)), model)
    close(model.predict(X), expected)
    assert layer.loads == 0 and same(ts.gradients(model), gradients)


def test_a_pending_backprop_keeps_the_weights_of_its_pass():
    model = ts.wrap(Scaled())
    expected, pending = model.begin_update(X)[1](X), model.begin_update(X)[1]
    through_bytes(ts.wrap(Scaled()), model)
    close(pending(X), expected)


def test_a_static_program_follows_what_an_override_sets():
    source, model = Scaled(3.0), ts.wrap(paddle.jit.to_static(Scaled(), full_graph=True))
    model.predict(X)
    close(through_bytes(ts.wrap(source), model).predict(X), output(source))


def test_plain_arrays_go_through_an_override_and_leave_its_other_state():
    source, model = nn.Linear(4, 2), ts.wrap(Scaled(2.0))
    assert not load_arrays(model, ts.parameters(ts.wrap(source)))
    close(model.predict(X), 2 * output(source))
    weight = random(4, 2)
    assert load_arrays(model, {"inner.weight": weight}, strict=False) == ("inner.bias",)
    close(model.predict(X), 2 * (X @ weight + source.bias.numpy()))
