"""A module's own saving and loading code runs as it does under `load_state_dict`."""

import copy
import io
import json
import pickle
import signal
import types

import numpy
import pytest
import thinc.api
import torch
from thinc.api import Adam, Linear, chain
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations

import thinc_shims as ts
from tests.reference import close, random, same, train
from tests.routes import (
    both_routes,
    every_route,
    load_arrays,
    restore,
    through_bytes,
    through_checkpoint,
    without_record,
)
from thinc_shims.shims.weights import SAVED

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|weight_norm)")

X = random(8, 4)


def output(module, X=X):
    result = module.eval()(torch.tensor(X))
    return (result[0] if isinstance(result, tuple) else result).detach().numpy()


def at_home(source, target):
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    return target


@ts.register("tests.cached.v1")
class Cached(nn.Module):
    """It computes with a copy of its weight, which a hook refreshes."""

    def __init__(self, lazy=False):
        super().__init__()
        self.inner, self.loads = nn.LazyLinear(4) if lazy else nn.Linear(4, 4), 0
        self.register_buffer("cache", torch.zeros(4), persistent=False)
        self.register_load_state_dict_post_hook(Cached.refresh)

    def refresh(self, _keys):
        self.cache, self.loads = self.inner.weight.detach().sum(0), self.loads + 1

    def forward(self, X):
        return self.inner(X) + self.cache


class Growing(nn.Module):
    """It takes the saved sizes: by replacing a tied weight, and by resizing two others."""

    def __init__(self, rows):
        super().__init__()
        self.first = self.second = nn.Parameter(torch.randn(rows, 4))
        self.frozen = nn.Parameter(torch.randn(rows), requires_grad=False)
        self.register_buffer("offset", torch.randn(rows))

    def _load_from_state_dict(self, state, prefix, *rest):
        for name in ("first", "second"):
            setattr(self, name, nn.Parameter(torch.empty_like(state[prefix + name])))
        for name in ("frozen", "offset"):
            getattr(self, name).resize_(state[prefix + name].shape)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, X):
        return (X @ self.first.T + self.offset + self.frozen) @ self.second


class Packed(nn.Linear):
    """It saves its weight transposed under another key, renames its bias, and adds a setting."""

    def __init__(self, gain=1.0):
        super().__init__(4, 3)
        self.gain = gain

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "packed"] = 2 * state.pop(prefix + "weight").numpy().T
        state[prefix + "b"], state[prefix + "gain"] = state.pop(prefix + "bias"), self.gain

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = torch.tensor(state.pop(prefix + "packed").T / 2)
        state[prefix + "bias"], self.gain = state.pop(prefix + "b"), state.pop(prefix + "gain")
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, X):
        return super().forward(X) * self.gain


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = -state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Overriding(nn.Linear):
    gain = 1.0

    def state_dict(self):
        return {"inner": super().state_dict(), "gain": self.gain}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])
        self.gain = state["gain"]

    def forward(self, X):
        return super().forward(X) * self.gain


def overriding(gain):
    module = Overriding(4, 3)
    module.gain = gain
    return module


def observed(scale):
    module = nn.Sequential(nn.Linear(4, 3), quantization.default_per_channel_weight_fake_quant())
    if scale:
        module(torch.tensor(X) * scale)
    return module.apply(quantization.disable_observer)


def quantized(layer, config=None, dtype=torch.qint8):
    return quantization.quantize_dynamic(nn.Sequential(layer), config and {"": config}, dtype)


def statically_quantized(scale):
    stubs = quantization.QuantStub(), quantization.DeQuantStub()
    layers = nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 2, 1), nn.Flatten(), nn.Linear(4, 3)
    module = nn.Sequential(stubs[0], *layers, stubs[1]).eval()
    module.qconfig = quantization.default_qconfig
    module = quantization.prepare(module)
    module(torch.tensor(X) * scale)
    return quantization.convert(module)


def twice(make):
    return lambda: (make(), make())


# Each makes the module that is saved, and the one that is loaded.
PAIRS = {
    "refreshed": twice(lambda: nn.Sequential(Cached())),
    "lazy": lambda: (Cached(), Cached(lazy=True)),
    "renamed": lambda: (
        nn.utils.weight_norm(nn.Linear(4, 3)),
        parametrizations.weight_norm(nn.Linear(4, 3)),
    ),
    "spectral": twice(lambda: nn.utils.spectral_norm(nn.Linear(4, 3))),
    "resized": lambda: (Growing(5), Growing(2)),
    "observer": lambda: (observed(3), observed(0)),
    "packed": lambda: (nn.Sequential(Packed(3.0)), nn.Sequential(Packed())),
    "old version": lambda: (nn.Linear(4, 3), Versioned(4, 3)),
    "same version": twice(lambda: Versioned(4, 3)),
    "overridden": lambda: (overriding(3.0), overriding(1.0)),
    "int8": twice(lambda: quantized(nn.Linear(4, 3))),
    "float16": twice(lambda: quantized(nn.Linear(4, 3), dtype=torch.float16)),
    "per channel": twice(
        lambda: quantized(nn.Linear(4, 3), quantization.per_channel_dynamic_qconfig)
    ),
    "static": lambda: (statically_quantized(1), statically_quantized(5)),
}


@both_routes
@pytest.mark.parametrize("name", PAIRS)
def test_a_load_gives_what_torchs_own_gives(name, route):
    source, target = PAIRS[name]()
    expected = output(at_home(source, PAIRS[name]()[1]))
    close(route(ts.wrap(source), ts.wrap(target)).predict(X), expected)


@pytest.mark.parametrize("name", ["refreshed", "resized", "old version", "same version", "int8"])
def test_thincs_bytes_go_through_the_hooks(name):
    source, target = PAIRS[name]()
    data = thinc.api.PyTorchWrapper(source).to_bytes()
    expected = output(at_home(source, PAIRS[name]()[1]))
    close(ts.PyTorchWrapper(target).from_bytes(data).predict(X), expected)


@pytest.mark.parametrize("name", ["refreshed", "renamed", "resized", "packed", "same version"])
def test_data_without_a_record_of_the_state_dict_still_loads(name):
    source, target = PAIRS[name]()
    ts.wrap(target).shims[0].from_bytes(without_record(ts.wrap(source)))
    close(output(target), output(at_home(source, PAIRS[name]()[1])))


def test_a_quantized_lstm_and_a_quantized_embedding_load():
    source, target, sequences = quantized(nn.LSTM(4, 3)), quantized(nn.LSTM(4, 3)), X[None]
    through_bytes(ts.wrap(source), ts.wrap(target))
    close(output(target, sequences), output(source, sequences))
    config, ids = quantization.float_qparams_weight_only_qconfig, numpy.arange(5)
    source, target = (quantized(nn.Embedding(5, 4), config) for _ in range(2))
    close(through_bytes(ts.wrap(source), ts.wrap(target)).predict(ids), output(source, ids))


@every_route
@pytest.mark.parametrize("make", [Cached, lambda: Cached(lazy=True), lambda: None])
def test_a_hook_runs_once(route, make):
    source = Cached()
    module = route(ts.wrap(source), ts.wrap(make())).shims[0].module
    assert module.loads == 1 and torch.equal(module.cache, source.inner.weight.sum(0))


@pytest.mark.parametrize("is_saved", [True, False])
def test_compiled_and_plain_layers_share_their_state(is_saved):
    def make(gain, is_compiled):
        inner = nn.Sequential(Packed(gain))
        return nn.Sequential(torch.compile(inner, backend="eager") if is_compiled else inner)

    source, target = make(3.0, is_saved), make(1.0, not is_saved)
    through_bytes(ts.wrap(source), ts.wrap(target))
    assert all(map(torch.equal, source.parameters(), target.parameters()))
    assert target[0].get_submodule("0").gain == 3


def test_what_only_a_saving_hook_changes_is_loaded_all_the_same():
    def hook(_module, state, _prefix, _metadata):
        state["w"], state["note"] = state.pop("weight"), "for another reader"
        del state["bias"]

    source, target = nn.Linear(4, 3), nn.Linear(4, 3)
    for module in (source, target):
        module.register_state_dict_post_hook(hook)
    close(through_bytes(ts.wrap(source), ts.wrap(target)).predict(X), output(source))


@both_routes
def test_what_the_hooks_leave_unmatched_is_refused(route):
    source, target = ts.wrap(nn.Sequential(Cached())), ts.wrap(nn.Sequential(Cached(), Cached()))
    before = target.to_bytes()
    with pytest.raises(ts.LoadError, match=r"Not in the data: '1\.inner\.weight'"):
        route(source, target)
    with pytest.raises(ts.LoadError, match=r"Not in the model: '1\.inner\.weight'"):
        route(target, source)
    assert target.to_bytes() == before and target.shims[0].module[0].loads == 0
    assert len(restore({"a": source}, {"a": target}, strict=False).missing) == 2


def test_values_that_a_type_or_a_tie_would_lose_are_refused_as_without_hooks():
    source = nn.Sequential(Cached(), Cached())
    tied, narrow = copy.deepcopy(source), copy.deepcopy(source).half()
    tied[1].inner.weight = tied[0].inner.weight
    with pytest.raises(ts.LoadError, match="saved with different values"):
        through_bytes(ts.wrap(source), ts.wrap(tied))
    with pytest.warns(UserWarning, match="rounded"):
        through_bytes(ts.wrap(source), ts.wrap(narrow))
    source[0].inner.bias.data[0] = 1e9
    with pytest.raises(ts.LoadError, match="can't hold"):
        through_bytes(ts.wrap(source), ts.wrap(narrow))
    assert narrow[0].inner.bias.isfinite().all()


def destructive(error):
    module = nn.Sequential(Growing(2), Cached(lazy=True))
    module.notes, module.config = {"seen": [1]}, types.SimpleNamespace(size=2)
    module.table, module.array = torch.zeros(2), numpy.zeros(2)

    def hook(module, _keys):
        module.notes["seen"].append(2)
        module.config.size, module.added = 5, nn.Linear(1, 1)
        module.table += 1
        module.array += 1
        module[1].inner.requires_grad_(False)
        raise error

    module.register_load_state_dict_post_hook(hook)
    return module


@both_routes
@pytest.mark.parametrize("is_built", [True, False])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_hook_that_fails_changes_nothing(error, is_built, route):
    model = ts.wrap(module := destructive(error))
    if is_built:
        model.begin_update(X)[1](X)
    before, weight = model.shims[0].to_bytes(), module[0].first
    address, gradients = weight.data_ptr(), copy.deepcopy(ts.gradients(model))
    with pytest.raises(ts.LoadError if error is KeyError else error):
        route(ts.wrap(nn.Sequential(Growing(5), Cached())), model)
    assert model.shims[0].to_bytes() == before and same(ts.gradients(model), gradients)
    assert module[0].second is weight and weight.data_ptr() == address
    assert (module.notes, module.config.size, module[1].loads) == ({"seen": [1]}, 2, 0)
    assert not (module.table.any() or module.array.any() or module[1].cache.any())
    assert not hasattr(module, "added") and module[1].inner.weight.requires_grad
    train(model, Adam(), X=X)


def test_ctrl_c_in_a_hook_waits_for_the_end_of_the_load():
    source, target = Cached(), Cached()
    target.inner.register_load_state_dict_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        through_bytes(ts.wrap(source), ts.wrap(target))
    close(output(target), output(at_home(source, Cached())))


def test_a_failure_in_one_model_undoes_the_hooks_of_another():
    models = {"a": ts.wrap(Cached()), "b": ts.wrap(destructive(KeyError))}
    before = models["a"].to_bytes()
    with pytest.raises(ts.LoadError, match="KeyError"):
        restore({"a": ts.wrap(Cached()), "b": ts.wrap(nn.Sequential(Growing(5), Cached()))}, models)
    assert models["a"].to_bytes() == before and models["a"].shims[0].module.loads == 0


@pytest.mark.parametrize("make_optimizer", [Adam, ts.Adam])
@pytest.mark.parametrize("name", ["resized", "renamed", "packed"])
def test_training_goes_on_after_a_hook_has_replaced_or_renamed_weights(name, make_optimizer):
    runs = [{"model": ts.wrap(x), "optimizer": make_optimizer(0.01)} for x in PAIRS[name]()]
    for run in runs:
        train(*run.values(), 2, X=X)
        Y, backprop = run["model"].begin_update(X)
        backprop(Y)
    restore(*runs)
    expected, found = (train(*run.values(), 2, X=X).predict(X) for run in runs)
    close(found, expected)
    module = runs[1]["model"].shims[0].module
    assert name != "resized" or module.first is module.second


def test_a_pending_backprop_keeps_the_weights_of_its_pass():
    model = ts.wrap(Cached())
    expected, pending = model.begin_update(X)[1](X), model.begin_update(X)[1]
    through_bytes(ts.wrap(Cached()), model)
    close(pending(X), expected)


@both_routes
def test_a_host_and_a_guest_follow_the_hooks(route):
    def make():
        return ts.wrap(nn.Sequential(Cached(), ts.as_torch(Linear(3, 4).initialize())))

    source, model = make(), ts.wrap(Cached())
    source.shims[0].module[0].refresh(None)
    close(route(source, make()).predict(X), source.predict(X))
    host = ts.as_torch(model)
    route(ts.wrap(source.shims[0].module[0]), model)
    close(output(host), output(source.shims[0].module[0]))


def test_a_module_without_hooks_is_not_copied(monkeypatch):
    monkeypatch.setattr("thinc_shims.shims.loading.Rollback", None)
    source = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    through_bytes(ts.wrap(source), ts.wrap(nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3))))


@pytest.mark.parametrize(
    "make",
    [
        lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
        lambda: parametrizations.spectral_norm(nn.GRU(4, 4), "weight_hh_l0"),
    ],
)
def test_a_parametrized_module_pickles_with_its_ties(make):
    shared = nn.Linear(4, 4)
    module = nn.Sequential(shared, make())
    expected = output(module)
    first, second = pickle.loads(pickle.dumps(chain(ts.wrap(shared), ts.wrap(module)))).layers
    copied = second.shims[0].module
    assert copied[0].weight is first.shims[0].module.weight is not shared.weight
    close(output(copied), expected)
    assert copied.state_dict().keys() == module.state_dict().keys()


@both_routes
def test_running_out_of_memory_in_a_hook_keeps_its_type(route):
    with pytest.raises(MemoryError):
        route(ts.wrap(nn.Sequential(Growing(5), Cached())), ts.wrap(destructive(MemoryError)))


# Plain arrays


def arrays_of(module):
    weights = ts.wrap(module).shims[0].weights
    return {weights.slots[x]: weights.read(x).copy() for x in weights.of_kind(*SAVED)}


@pytest.mark.parametrize("name", ["refreshed", "lazy", "renamed", "resized", "same version"])
def test_plain_arrays_go_through_the_hooks(name):
    source, target = PAIRS[name]()
    assert not load_arrays(ts.wrap(target), arrays_of(source))
    close(output(target), output(at_home(source, PAIRS[name]()[1])))


@pytest.mark.parametrize("make", [Packed, overriding])
def test_plain_arrays_reach_code_that_converts_them_and_leave_its_other_state(make):
    source, model = make(3.0), ts.wrap(make(2.0))
    arrays = arrays_of(source)
    with pytest.raises(ts.LoadError, match="Not in the data: 'weight'"):
        load_arrays(model, {"bias": arrays["bias"]})
    with pytest.raises(ts.LoadError, match=r"'weight': saved as \(1, 4\)"):
        load_arrays(model, {**arrays, "weight": arrays["weight"][:1]})
    assert not load_arrays(model, arrays)
    close(model.predict(X), output(source) * 2 / 3)


def test_some_plain_arrays_leave_the_other_weights_and_their_gradients():
    model, weight = ts.wrap(module := Cached()), random(4, 4)
    model.begin_update(X)[1](X)
    bias = ts.parameters(model)["inner.bias"]
    skipped = load_arrays(model, {"inner.weight": weight, "other": weight}, strict=False)
    assert skipped == ("inner.bias", "other") and module.loads == 1
    close(model.predict(X), X @ weight.T + bias + weight.sum(0))
    assert module.inner.weight.grad is None and module.inner.bias.grad is not None


# Serialization callbacks in a checkpoint


def dump_gain(module):
    return json.dumps(module.gain).encode()


def load_gain(module, data, _device):
    module.gain = json.loads(data)
    if module.gain < 0:
        raise ValueError("A negative gain.")
    return module


def with_gain(gain):
    module = Cached()
    module.gain = gain
    return ts.PyTorchWrapper_v3(module, serialize_model=dump_gain, deserialize_model=load_gain)


def test_a_checkpoint_has_a_callbacks_state_and_the_weights_that_it_leaves_out():
    source, target = with_gain(3), with_gain(1)
    module = through_checkpoint(source, target).shims[0].module
    assert (module.gain, module.loads) == (3, 1)
    assert same(ts.parameters(source), ts.parameters(target))
    with pytest.raises(ts.LoadError, match="negative gain"):
        through_checkpoint(with_gain(-1), target)
    assert module.gain == 3
    with pytest.raises(ts.LoadError, match="serialize_model"):
        through_checkpoint(source, ts.PyTorchWrapper(Cached()))


class Opaque(Cached):
    def get_extra_state(self):
        return range(self.loads)

    def set_extra_state(self, _state):
        pass


@pytest.mark.parametrize("cls", [Cached, Opaque])
@pytest.mark.parametrize("is_empty", [True, False])
def test_a_run_resumes_through_a_callback_that_makes_a_new_module(cls, is_empty):
    def dump(module):
        torch.save(module.state_dict(), stream := io.BytesIO())
        return stream.getvalue()

    def load(_module, data, _device):
        (module := cls()).load_state_dict(torch.load(io.BytesIO(data), weights_only=False))
        module.cache.zero_()
        return module

    def start(module):
        model = ts.PyTorchWrapper_v3(module, serialize_model=dump, deserialize_model=load)
        return {"model": model, "optimizer": Adam(0.01)}

    runs = start(cls()), start(None if is_empty else cls())
    train(*runs[0].values(), 2, X=X)
    restore(*runs)
    close(*[train(*run.values(), 2, X=X).predict(X) for run in runs])
    assert runs[1]["model"].shims[0].module.loads == 1
