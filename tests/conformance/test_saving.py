import io
import time

import h5py
import numpy
import pytest
from thinc.api import SGD, Adam, Linear, chain

from tests.reference import close, random, same, train
from tests.routes import load_arrays
from thinc_shims import LoadError, ShimError, fix_random_seed
from thinc_shims.shims.loading import undone_on_failure

from .device import parameters, wrap
from .models import DY, W, X, linear, two_heads
from .test_training import twice


def trained(module):
    model = train(wrap(module), Adam(0.1), 3)
    fix_random_seed(99)  # For the model that is loaded into.
    return model


@pytest.mark.core
def test_bytes_load_into_a_fresh_instance_with_their_statistics(kit):
    net = kit.Unregistered()
    model = trained(net)
    for fresh in filter(None, [kit.Unregistered(), kit.lazy()]):
        loaded = wrap(fresh).from_bytes(model.to_bytes())
        assert loaded.shims[0].module is fresh
        close(loaded.predict(X), model.predict(X), 1e-6)
        assert (kit.statistics(fresh) == kit.statistics(net)).all()
        assert not same(parameters(train(loaded, Adam())), parameters(model))


def test_plain_arrays_load_and_a_later_failure_undoes_that(kit):
    arrays = parameters(trained(kit.Unregistered()))
    model = wrap(kit.Unregistered()).initialize(X)
    before = model.to_bytes()
    with pytest.raises(KeyError), undone_on_failure(model.shims[0].weights):
        load_arrays(model, arrays, strict=False)
        assert same(parameters(model), arrays)
        raise KeyError
    assert model.to_bytes() == before


def test_a_registered_class_is_rebuilt_with_its_arguments(kit):
    model = chain(wrap(kit.Net(5, squash=True)), Linear(2)).initialize(X)
    data = train(model, Adam(0.1), 2).to_bytes()
    loaded = chain(wrap(None), Linear()).from_bytes(data)
    assert type(loaded.layers[0].shims[0].module) is type(kit.Net())
    close(loaded.predict(X), model.predict(X), 1e-6)
    assert loaded.to_bytes() == data
    close(train(loaded, Adam(0.1)).predict(X), train(model, Adam(0.1)).predict(X), 1e-5)


def test_other_arguments_than_the_saved_ones_give_a_warning(kit):
    data = trained(kit.Net(squash=True)).to_bytes()
    with pytest.warns(UserWarning, match="other values for 'squash'"):
        wrap(kit.Net()).from_bytes(data)


def test_an_empty_slot_says_how_to_register_and_how_to_fill_it(kit):
    slot, net = wrap(None), kit.Unregistered()
    with pytest.raises(LoadError, match=rf"{type(net).__name__}.*@thinc_shims\.register"):
        slot.from_bytes(trained(net).to_bytes())
    with pytest.raises(ShimError, match="from_bytes"):
        slot.predict(X)


@pytest.mark.core
def test_save_load_save_gives_the_same_bytes_and_files(kit, tmp_path):
    shim = trained(kit.Net()).shims[0]
    data = shim.to_bytes()
    shim.to_disk(tmp_path / "shim")
    assert (tmp_path / "shim").read_bytes() == data == shim.to_bytes()
    assert wrap(kit.Net()).shims[0].from_bytes(data).to_bytes() == data
    assert wrap(None).shims[0].from_disk(str(tmp_path / "shim")).to_bytes() == data


def test_plain_h5py_reads_the_weights(kit):
    with h5py.File(io.BytesIO(wrap(kit.custom(linear, W=W)).shims[0].to_bytes())) as file:
        assert (file["tensors/W"][...] == W).all()


@pytest.mark.core
def test_a_wrong_shape_in_the_last_tensor_changes_nothing(kit):
    data = wrap(kit.custom(two_heads, V=W, W=W)).to_bytes()
    model = wrap(kit.custom(two_heads, V=-W, W=random(4, 2)))
    before = parameters(model)
    with pytest.raises(LoadError, match=r"'W'.*\(4, 3\).*\(4, 2\)"):
        model.from_bytes(data)
    assert same(parameters(model), before)


def test_a_failed_load_leaves_a_lazy_model_free_to_be_built(kit):
    model = wrap(kit.lazy() or kit.Unregistered())
    with pytest.raises(LoadError):
        model.from_bytes(
            wrap(kit.custom(linear, W=random(7, 3))).initialize(random(2, 7)).to_bytes()
        )
    assert wrap(model.shims[0].module).predict(X).shape == (5, 3)


@pytest.mark.parametrize(("saved", "own"), [({"gone": W}, {}), ({}, {"gone": W})])
def test_a_tensor_on_one_side_only_is_named_and_can_be_skipped(kit, saved, own):
    data = wrap(kit.custom(linear, W=W, **saved)).to_bytes()
    model = wrap(kit.custom(linear, W=-W, **own))
    with pytest.raises(LoadError, match=r"'gone'.*strict=False"):
        model.from_bytes(data)
    close(model.predict(X), X @ -W)
    model = wrap(kit.custom(linear, W=-W, **own), strict=False)
    with pytest.warns(UserWarning, match="skipped.*'gone'"):
        model.from_bytes(data)
    assert model.shims[0].skipped == ("gone",)
    close(model.predict(X), X @ W)


@pytest.mark.costly
def test_damaged_bytes_are_refused_quickly_and_change_nothing(kit):
    data, shim = trained(kit.Net()).shims[0].to_bytes(), wrap(kit.Net()).initialize(X).shims[0]
    before, generator, start = shim.to_bytes(), numpy.random.default_rng(0), time.monotonic()
    damaged = [data[:cut] for cut in [0, 1, *generator.integers(len(data), size=198)]]
    for bit in [*range(0, 400, 4), *generator.integers(8 * len(data), size=900)]:
        damaged.append(bytearray(data))
        damaged[-1][bit // 8] ^= 1 << bit % 8
    for each in damaged:
        with pytest.raises(LoadError):
            shim.from_bytes(bytes(each))
    assert shim.to_bytes() == before
    assert time.monotonic() - start < 30


def test_tied_weights_are_stored_once_and_stay_tied(kit):
    def make(W):
        shared = kit.variable(kit.custom(linear, W=W), "W")
        return wrap(kit.custom(twice, W=shared, V=shared))

    big = random(200, 200)
    data = make(big).to_bytes()
    assert len(data) < 1.1 * big.nbytes
    (loaded,) = parameters(make(-big).from_bytes(data)).values()
    assert (loaded == big).all()
    with pytest.raises(LoadError, match="ties it to"):
        make(big).from_bytes(wrap(kit.custom(twice, W=big, V=-big)).to_bytes())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_float_types_and_scalars_come_back_exactly(kit, dtype):
    saved = kit.custom(linear, dtype, W=W, s=numpy.float32(1.1))
    fresh = kit.custom(linear, dtype, W=-W, s=numpy.float32(0))
    wrap(fresh).from_bytes(wrap(saved).to_bytes())
    assert all((kit.weight(fresh, name) == kit.weight(saved, name)).all() for name in "Ws")


def test_loading_into_a_narrower_type_warns_or_refuses(kit):
    model = wrap(kit.custom(linear, "float16", W=-W))
    with pytest.warns(UserWarning, match="rounded 'W'"):
        model.from_bytes(wrap(kit.custom(linear, W=W)).to_bytes())
    with pytest.raises(LoadError, match="can't hold"):
        model.from_bytes(wrap(kit.custom(linear, W=W * 1e9)).to_bytes())
    close(model.predict(X), X @ W, 0.02)


def test_loading_drops_the_gradients_of_the_old_weights(kit):
    model = wrap(kit.custom(linear, W=-W))
    model.begin_update(X)[1](DY)
    model.from_bytes(wrap(kit.custom(linear, W=W)).to_bytes()).finish_update(SGD(0.1))
    close(model.predict(X), X @ W)
