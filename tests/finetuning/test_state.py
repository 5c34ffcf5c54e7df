"""`state_dict` and `load_state_dict` on whole trees, against safetensors and torch."""

import contextlib
import copy
import gc
import tracemalloc
import types

import keras
import ml_dtypes
import numpy
import pytest
import thinc.api
import torch
from safetensors.numpy import load, load_file, save, save_file
from thinc.api import SGD, HashEmbed, Linear, chain
from torch import nn

import thinc_shims as ts
from tests import interrupting
from tests.frameworks.torch.test_loading import Cached, Packed
from tests.reference import close, opaque, random, same, train
from tests.routes import through_bytes, through_checkpoint

pytestmark = pytest.mark.filterwarnings("error:(state_dict|Rounded)")

X = random(5, 4)


def mixed():
    """One model with a hook, one without, and a layer of Thinc's."""
    return chain(ts.wrap(Cached()), ts.wrap(nn.Linear(4, 4)), Linear(4, 4)).initialize(X)


def through_arrays(source, target):
    ts.load_state_dict(target, ts.state_dict(source))


def with_buffers(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def tensors_of(module):
    return {key: x.numpy() for key, x in module.state_dict().items()}


# Types and layouts


def odd_tensors(n):
    matrix = torch.arange(6.0).reshape(2, 3) * n
    return {
        "scalar": torch.tensor(n),
        "empty": torch.zeros(0, 3),
        "flags": matrix > 4,
        "ids": torch.tensor([2**62 + n]),
        "halves": (matrix / 7).half(),
        "bfloat": torch.tensor([n / 7, torch.nan, torch.inf]).bfloat16(),
        "doubles": matrix.double() / 7,
        "complex": matrix * 1j,
        "transposed": matrix.clone().T,
        "sparse": matrix.to_sparse(),
    }


def test_every_kind_of_tensor_makes_the_round_trip_exactly(tmp_path):
    source, target = with_buffers(**odd_tensors(1)), with_buffers(**odd_tensors(2))
    source.register_buffer("cache", torch.ones(1), persistent=False)
    arrays = ts.state_dict(ts.wrap(source))
    assert list(arrays) == list(odd_tensors(1))
    save_file(arrays, tmp_path / "file")
    for found in (load_file(tmp_path / "file"), load(save(arrays))):
        ts.load_state_dict(ts.wrap(target), found)
        torch.testing.assert_close(
            dict(target.state_dict()), odd_tensors(1), rtol=0, atol=0, equal_nan=True
        )


def test_the_types_that_numpy_lacks_are_widened():
    model = Linear(1, 2).initialize()
    model.set_param("W", numpy.array([[0.5, -448]], ml_dtypes.float8_e4m3fn))
    model.set_param("b", numpy.array([-8], ml_dtypes.int4))
    arrays = load(save(ts.state_dict(model)))
    assert arrays["W"].tolist() == [[0.5, -448]] and arrays["b"].tolist() == [-8]
    ts.load_state_dict(model, arrays)
    assert model.get_param("b").dtype == ml_dtypes.int4


@pytest.mark.parametrize("form", ["npz", "mapped", "big", "fortran", "double", "read-only"])
def test_any_mapping_of_arrays_loads_and_is_left_alone(form, tmp_path):
    source, model = mixed(), mixed()
    arrays = ts.state_dict(source)

    def mapped(array):
        numpy.save(path := tmp_path / f"{id(array)}.npy", array)
        return numpy.load(path, mmap_mode="r")

    convert = {
        "mapped": mapped,
        "big": lambda x: x.astype(">f4"),
        "fortran": numpy.asfortranarray,
        "double": lambda x: x.astype("float64"),
    }.get(form, lambda x: numpy.broadcast_to(x.copy(), x.shape))
    numpy.savez(tmp_path / "all.npz", **arrays)
    with numpy.load(tmp_path / "all.npz") as file:
        converted = types.MappingProxyType({key: convert(x) for key, x in arrays.items()})
        given = file if form == "npz" else converted
        ts.load_state_dict(model, given)
        assert same(ts.state_dict(model), arrays)
        assert not same(ts.state_dict(train(model, SGD(0.1))), arrays)
        assert all((given[key] == arrays[key]).all() for key in arrays)


def test_views_of_the_models_own_weights_can_swap_places():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    swapped = {f"{1 - int(key[0])}{key[1:]}": x for key, x in tensors_of(module).items()}
    expected = copy.deepcopy(swapped)
    ts.load_state_dict(ts.wrap(module), swapped)
    assert same(tensors_of(module), expected)


# All or nothing


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0/inner.bias": random(3)}, "size mismatch"),
        ({"1/bias": random(3)}, r"Layer .*'1/bias': saved as \(3,\)"),
        ({"2/b": random(3)}, r"'2/b': saved as \(3,\)"),
        ({"2/b": numpy.full(4, 1e300)}, "can't hold"),
        ({"1/bias": None}, "Not in the data: '1/bias'. To load the rest, pass strict=False. No"),
        ({"2/W": None}, "Not in the data: '2/W'"),
        ({"0/x": X, "1/x": X, "7/x": X}, "Not in the model: '7/x', '0/x', '1/x'"),
        ({"2/b": torch.ones(4)}, r"torch.Tensor, not a NumPy .*\.numpy\(\)"),
        ({"2/b": [1, 2, 3, 4]}, "it is a list"),
        ({"2/b": numpy.ma.masked_all(4)}, "MaskedArray"),
        ({"2/b": numpy.array(list("1234"))}, "has dtype <U1"),
        ({"2": {"b": random(4)}}, "one flat mapping"),
        ({2: X}, "keys must be paths"),
    ],
)
def test_a_refused_load_changes_nothing(change, message):
    arrays = {k: x for k, x in (ts.state_dict(mixed()) | change).items() if x is not None}
    model = mixed()
    model.begin_update(X)[1](X)
    before, gradients, Y = model.to_bytes(), ts.gradients(model), model.predict(X)
    with pytest.raises(ts.LoadError, match=message):
        ts.load_state_dict(model, arrays)
    assert model.to_bytes() == before and same(ts.gradients(model), gradients)
    assert (model.predict(X) == Y).all() and model.layers[0].shims[0].module.loads == 0


def test_a_hook_that_fails_undoes_the_hooks_before_it():
    modules = Cached(), Cached()
    model = chain(*map(ts.wrap, modules))
    before = ts.state_dict(model)
    modules[1].register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ts.LoadError, match="ZeroDivisionError"):
        ts.load_state_dict(model, {key: x + 1 for key, x in before.items()})
    assert same(ts.state_dict(model), before) and modules[0].loads == 0


@pytest.mark.parametrize("stride", [12, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_leaves_all_old_weights_or_all_new_ones(stride):
    model = mixed()
    old, new = ts.state_dict(model), ts.state_dict(mixed())
    gc.collect()  # Python ignores a Ctrl-C in the callback of a weak reference.
    lines = interrupting.lines_of(lambda: ts.load_state_dict(model, new))
    outcomes = set()
    for position in interrupting.first_runs(lines)[::stride]:
        ts.load_state_dict(model, old)
        interrupting.interrupt(lambda: ts.load_state_dict(model, new), position)
        outcomes.add((same(now := ts.state_dict(model), old), same(now, new)))
    assert outcomes == {(True, False), (False, True)}


def test_only_a_model_with_hooks_is_copied():
    model = chain(ts.wrap(Cached()), ts.wrap(nn.Linear(1000, 1000)))
    arrays = ts.state_dict(model)
    tracemalloc.start()
    try:
        ts.load_state_dict(model, arrays)
        assert tracemalloc.get_traced_memory()[1] < arrays["1/weight"].nbytes / 4
    finally:
        tracemalloc.stop()


def test_the_arguments_are_checked():
    with pytest.raises(ts.LoadError, match=r"not a str\. Read the file first"):
        ts.load_state_dict(mixed(), "model.safetensors")
    with pytest.raises(ts.ShimError, match="must be a Thinc model"):
        ts.load_state_dict(nn.Linear(1, 1), {})
    with pytest.raises(ts.ShimError, match="matches no weight"):
        ts.state_dict(mixed(), "3/*")


# Some of the paths


def test_a_partial_load_reports_both_sides_and_keeps_the_rest():
    model, new = ts.freeze(mixed(), ["1/weight", "2/W"]), ts.state_dict(mixed(), ["*ight", "2/W"])
    ts.param_group(model, "2/b", lr_scale=0)
    model.begin_update(X)[1](X)
    before, gradients = ts.state_dict(model), ts.gradients(model)
    found = ts.load_state_dict(model, new | {"1/x": X, "x": X}, strict=False)
    assert found.missing_keys == ["0/inner.bias", "1/bias", "2/b"]
    assert sorted(found.unexpected_keys) == ["1/x", "x"]
    assert same(ts.state_dict(model), before | new)
    assert same(ts.gradients(model), gradients | {key: 0 * x for key, x in new.items()})
    after = ts.state_dict(train(model, SGD(0.1)))
    kept = [key for key, x in (before | new).items() if (x == after[key]).all()]
    assert kept == ["1/weight", "2/W", "2/b"]


@pytest.mark.parametrize("strict", [True, False])
def test_keys_of_which_none_fits_get_the_nearest_paths(strict):
    with pytest.raises(ts.LoadError, match=r"to 'weight' are '0/inner\.weight', '1/weight'"):
        ts.load_state_dict(mixed(), tensors_of(nn.Linear(4, 4)), strict=strict)
    with pytest.raises(ts.LoadError, match="No key is a path"):
        ts.load_state_dict(mixed(), {"0/x": X}, strict=strict)
    with pytest.raises(ts.LoadError, match="no arrays"):
        ts.load_state_dict(mixed(), {}, strict=strict)


def test_keys_reach_a_hook_that_renames_them_under_nested_prefixes():
    def rename(_module, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "old")

    def make():
        outer, inner = ts.wrap(nn.Linear(4, 4)), ts.wrap(module := nn.Linear(4, 4))
        module.register_load_state_dict_pre_hook(rename)
        outer.layers.extend([inner, Linear(4, 4).initialize()])
        outer.shims.append(ts.wrap(nn.Linear(4, 4)).shims[0])
        return outer

    arrays, model = ts.state_dict(make()), make()
    assert {"weight", "shim1/weight", "0/weight", "1/W"} < arrays.keys()
    ts.load_state_dict(model, {k.replace("0/weight", "0/old"): x for k, x in arrays.items()})
    assert same(ts.state_dict(model), arrays)


# Ties


def test_a_layer_that_is_used_twice_loads_at_either_place():
    native, wrapped = Linear(4, 4).initialize(), ts.wrap(nn.Linear(4, 4, bias=False))
    model = chain(native, wrapped, native, wrapped)
    W, b, V = random(4, 4), random(4), random(4, 4, seed=1)
    ts.load_state_dict(model, {"2/W": W, "0/b": b, "2/b": b.astype("d"), "3/weight": V})
    assert same(ts.state_dict(model), {"0/W": W, "0/b": b, "1/weight": V})
    with pytest.raises(ts.LoadError, match="ties it"):
        ts.load_state_dict(model, {"0/W": W, "2/W": V}, strict=False)


@pytest.mark.parametrize("view", [lambda W: W, numpy.transpose])
def test_native_layers_that_share_memory_stay_tied(view):
    first, second, W = Linear(4, 4).initialize(), Linear(4, 4).initialize(), random(4, 4)
    second.set_param("W", view(first.get_param("W")))
    ts.load_state_dict(chain(first, second), {"0/W": W}, strict=False)
    assert (second.get_param("W") == view(W)).all()
    assert numpy.shares_memory(first.get_param("W"), second.get_param("W"))


# Models that aren't ready


def test_lazy_layers_take_the_shapes_unless_the_load_fails():
    def make():
        return chain(ts.wrap(nn.LazyLinear(4)), ts.wrap(Cached(lazy=True)))

    source, model = make().initialize(X), make()
    arrays = ts.state_dict(source)
    for some, strict in [(ts.state_dict(source, "1/*"), True), ({"0/weight": X[:4]}, False)]:
        with pytest.raises(ts.LoadError, match=r"call initialize\(X\) first"):
            ts.load_state_dict(model, some, strict=strict)
        assert not ts.parameters(model)
    ts.load_state_dict(model, arrays)
    close(model.predict(X), source.predict(X) + arrays["1/inner.weight"].sum(0))


@pytest.mark.parametrize(
    ("make", "key", "message"),
    [
        (Linear, "1/W", r"initialize\(X, Y\) first"),
        (lambda: ts.wrap(None), "1/weight", "holds no model"),
        (opaque, "1/weight", "can't be reached"),
    ],
)
def test_a_part_without_known_weights_can_only_be_left_out(make, key, message):
    model, arrays = chain(ts.wrap(nn.Linear(4, 4, bias=False)), make()), {"0/weight": X[:4]}
    with pytest.raises(ts.LoadError, match=message):
        ts.load_state_dict(model, arrays)
    with pytest.raises(ts.LoadError, match=message):
        ts.load_state_dict(model, arrays | {key: X[:4]}, strict=False)
    ts.load_state_dict(model, arrays, strict=False)
    assert same(ts.state_dict(model, "0/*"), arrays)


# Pending backprops and hosts


def test_a_pending_backprop_has_the_old_weights_of_every_layer():
    model = mixed()
    expected = model.begin_update(X)[1](X)
    _, backprop = model.begin_update(X)
    ts.load_state_dict(model, ts.state_dict(mixed()))
    close(backprop(X), expected)


@pytest.mark.parametrize("owner", ["host", "thinc"])
@pytest.mark.parametrize("name", ["torch", "keras", "jax", "paddle"])
def test_a_host_shows_a_load_and_not_a_refused_one(name, owner):
    model, source = mixed(), mixed()
    arrays, before = ts.state_dict(source), model.predict(X)
    ts.load_state_dict(source, arrays)
    host = getattr(ts, f"as_{name}")(model, owner=owner)

    def output():
        if name in ("torch", "paddle"):
            make = torch.tensor if name == "torch" else pytest.importorskip(name).to_tensor
            return host(make(X)).detach().numpy()
        return keras.ops.convert_to_numpy(host(X))

    with pytest.raises(ts.LoadError):
        ts.load_state_dict(model, arrays | {"x": X})
    close(output(), before)
    ts.load_state_dict(model, arrays)
    if (name, owner) == ("torch", "host"):
        close(*[sum(x.sum() for x in each.values()) for each in (tensors_of(host), arrays)])
    close(output(), source.predict(X))
    assert same(ts.state_dict(model), arrays)


@pytest.mark.parametrize("route", [through_bytes, through_checkpoint, through_arrays])
def test_hooks_write_nothing_to_a_hosts_memory(route):
    model, source = ts.wrap(module := Cached()), ts.wrap(Cached())
    host, before = ts.as_torch(model), ts.state_dict(model)
    with module.register_load_state_dict_post_hook(lambda *_: 1 / 0), pytest.raises(ts.LoadError):
        route(source, model)
    assert same(ts.state_dict(model), before)
    route(source, model)
    for found, expected in zip(host.parameters(), ts.parameters(source).values(), strict=True):
        close(found.detach(), expected)


# State that is no array by path


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


class Noting(keras.layers.Dense):
    def save_own_variables(self, store):
        super().save_own_variables(store)
        store["note"] = 3


def with_table():
    model = Linear(4, 4).initialize()
    model.attrs["table"] = {"rows": [X]}
    model.attrs["cycle"] = cycle = []
    cycle.append(cycle)
    return model


def in_keras(*layers):
    return ts.wrap(keras.Sequential([keras.Input((4,)), *layers]))


def quantized():
    module = nn.Sequential(nn.Linear(4, 4))
    return ts.wrap(torch.ao.quantization.quantize_dynamic(module, {nn.Linear}))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ts.wrap(Counting(4, 4)), "_extra_state"),
        (lambda: ts.wrap(Packed()), "gain"),
        (quantized, "_packed_params"),
        (lambda: in_keras(keras.layers.Discretization([0.0])), "adapted"),
        (lambda: in_keras(Noting(4)), "<note>"),
        (with_table, "table'\\."),
        (lambda: HashEmbed(4, 10).initialize(), "seed"),
    ],
)
def test_other_state_gets_a_warning_if_the_match_covers_it(make, name):
    model = chain(ts.wrap(nn.Linear(4, 4)), make())
    with pytest.warns(UserWarning, match=f"leaves out .*'1/[^']*{name}.*to_bytes"):
        arrays = ts.state_dict(model)
    assert list(ts.state_dict(model, "0/*")) == ["0/weight", "0/bias"]
    assert ts.load_state_dict(model, arrays) == ([], [])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_model_with_only_other_state_is_refused():
    with pytest.raises(ts.ShimError, match=r"only state is .*to_bytes"):
        ts.state_dict(quantized())


def test_common_layers_and_settings_cause_no_warning():
    layers = HashEmbed(4, 10, seed=-1, dropout=0.1), thinc.api.Maxout(4, 4, normalize=True)
    model = chain(*[x.initialize() for x in layers], ts.wrap_sequences(nn.Linear(4, 4)))
    ts.state_dict(ts.freeze(model, "0/*"))


class Merging(nn.Linear):
    """As in loralib, it adds its adapter to its weight for as long as it is in evaluation mode."""

    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.adapter, self.is_merged = nn.Parameter(torch.randn(4, 4)), False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, X):
        return super().forward(X) + (0 if self.is_merged else X @ self.adapter.T)


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("modes", [(True, False), (False, True), (False, False)])
def test_merged_adapters_count_once_in_any_modes(modes, has_hook):
    source, target = Merging(), Merging()
    W, A = (x.copy() for x in tensors_of(source).values())
    arrays = ts.state_dict(ts.wrap(source.train(modes[0])))
    close(arrays["weight"], W)
    if has_hook:
        target.register_load_state_dict_post_hook(lambda *_: None)
    model = ts.wrap(target.train(modes[1]))
    before = model.to_bytes()
    with contextlib.suppress(ts.LoadError):
        ts.load_state_dict(model, arrays | {"x": X})
    assert model.to_bytes() == before
    ts.load_state_dict(model, arrays)
    close(model.predict(X), X @ (W + A).T)
    ts.load_state_dict(model, {"adapter": 2 * A}, strict=False)
    close(model.predict(X), X @ (W + 2 * A).T)
    assert (source.training, target.training) == modes
