"""CuPy arrays from end to end. Collected with `--device gpu` only."""

import copy
import gc

import numpy
import pytest
from thinc.api import SGD, Adam, Linear, chain, set_gpu_allocator, use_ops
from thinc.backends import context_pools

import thinc_shims
from tests.reference import close, layer_weights, native, random, same, train
from thinc_shims import ShimError, wrap

from .device import gradients, on, parameters
from .models import DY, W, X, linear

pytestmark = pytest.mark.gpu


def on_cpu(module):
    with use_ops("numpy"):
        model = wrap(module)
    model.to_cpu()
    return model


def test_everything_stays_on_the_gpu_and_learns_as_on_the_cpu(kit, cupy):
    pairs, optimizer = layer_weights(4, 300, 40, 3), Adam(0.01, L2=0.1)
    model = train(wrap(kit.dense(pairs)), optimizer, 10, cupy.asarray(X))
    Y, backprop = model.begin_update(cupy.asarray(X))
    found = [Y, backprop(Y), *optimizer.mom1.values(), *optimizer.averages.values()]
    found += [*thinc_shims.parameters(model).values(), *thinc_shims.gradients(model).values()]
    assert all(isinstance(array, cupy.ndarray) for array in found)
    with use_ops("numpy"):
        close(Y.get(), train(native(pairs), Adam(0.01, L2=0.1), 10, X).predict(X), 1e-3)


def test_arrays_cross_without_a_copy(kit, cupy):
    backend, array = wrap(kit.custom(linear, W=W)).shims[0].backend, cupy.ones((64, 64), "f")
    assert backend.to_array(backend.to_tensor(array)).data.ptr == array.data.ptr


def test_moves_keep_statistics_pending_gradients_and_moments(kit, cupy):
    def build():
        # Thinc's own optimizer leaves the moments of its own layers behind.
        with use_ops("numpy"):
            return chain(on_cpu(kit.Net()), Linear(3, 3)).initialize(X), thinc_shims.RAdam(0.05)

    (model, optimizer), (twin, twin_optimizer) = build(), build()
    twin.from_bytes(model.to_bytes())
    for step in range(6):
        batch = random(8, 4, seed=step)
        for each in (model, twin):
            Y, backprop = each.begin_update(each.ops.asarray(batch))
            backprop(Y - 1)
        model.to_cpu() if step % 2 else model.to_gpu(0)
        assert model.layers[0].shims[0].backend.gpu_id == (None if step % 2 else 0)
        model.finish_update(optimizer)
        twin.finish_update(twin_optimizer)
    close(model.predict(X), twin.predict(X), 1e-3)
    model.to_gpu(0)
    with model.use_params(on(cupy, optimizer.averages)), twin.use_params(twin_optimizer.averages):
        close(model.predict(cupy.asarray(X)).get(), twin.predict(X), 1e-3)


def test_a_backprop_from_before_a_move_is_refused(kit, cupy):
    model = wrap(kit.custom(linear, W=W))
    backprop = model.begin_update(cupy.asarray(X))[1]
    model.to_cpu()
    with pytest.raises(ShimError, match="another device"):
        backprop(DY)


def test_bytes_cross_between_devices(kit, cupy):
    model = train(wrap(kit.Net()), Adam(0.1), 3, cupy.asarray(X))
    loaded = on_cpu(kit.Net()).from_bytes(model.to_bytes())
    loaded.to_cpu()
    close(loaded.predict(X), model.predict(X).get())
    back = wrap(None).from_bytes(loaded.to_bytes())
    assert back.shims[0].backend.gpu_id == 0 and back.to_bytes() == model.to_bytes()
    assert copy.deepcopy(back).shims[0].backend.gpu_id == 0


def test_a_busy_stream_of_the_users_own_gives_the_same_bits(kit, cupy):
    pairs, batch = layer_weights(512, 512, 512, 3), random(256, 512)
    expected = parameters(train(wrap(kit.dense(pairs)), SGD(0.01), 8, cupy.asarray(batch)))
    model, optimizer, load = wrap(kit.dense(pairs)), SGD(0.01), cupy.ones((4096, 4096), "f")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        given = cupy.asarray(batch)
        for _ in range(8):
            load @ load  # So that each array below is made late.
            Y, backprop = model.begin_update(given + 0)
            load @ load
            backprop(Y - 1)
            load @ load
            model.finish_update(optimizer)
        found = parameters(model)
    for path, array in expected.items():
        close(found[path], array, 1e-6)


def test_thincs_allocator_switch_is_respected(kit, cupy):
    gc.collect()
    before = cupy.get_default_memory_pool().used_bytes()
    set_gpu_allocator("pytorch")
    try:
        optimizer = Adam()
        train(wrap(kit.dense(layer_weights(4, 4096, 3))), optimizer, 2, cupy.asarray(X))
        assert context_pools.get()["pytorch"].used_bytes() > 3 * 4 * 7 * 4096
        assert cupy.get_default_memory_pool().used_bytes() <= before
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)


def test_the_framework_leaves_the_memory_to_others(kit, cupy):
    train(wrap(kit.Net()), Adam(), 1, cupy.asarray(X))
    free, total = cupy.cuda.Device().mem_info
    assert free > total / 2


def test_a_gpu_that_the_framework_lacks_leaves_the_whole_tree_usable(kit, cupy, monkeypatch):
    with use_ops("numpy"):
        model = chain(Linear(4, 4), on_cpu(kit.custom(linear, W=W)), Linear(3, 3)).initialize(X)
    before = model.predict(X)
    monkeypatch.setattr("thinc_shims.devices.current_gpu", lambda: 99)
    with pytest.raises(ShimError, match="no GPU 99"):
        model.to_gpu(0)
    assert (model.predict(X) == before).all()


def test_a_nan_skips_the_step(kit, cupy):
    model, optimizer = wrap(kit.custom(linear, W=W)), Adam(0.1)
    model.begin_update(X)[1](cupy.asarray(DY) * numpy.nan)
    with pytest.warns(RuntimeWarning, match="NaN"):
        model.finish_update(optimizer)
    assert same(parameters(model), {"W": W}) and not gradients(model)["W"].any()


def test_a_copy_and_a_filled_slot_are_where_they_were_put(kit, cupy):
    model, slot = on_cpu(kit.Net()), on_cpu(None)
    for each in (model.copy(), copy.deepcopy(model), slot.from_bytes(model.to_bytes())):
        assert each.shims[0].backend.gpu_id is None
    slot = on_cpu(None)
    slot.to_gpu(0)
    with use_ops("numpy"):
        assert slot.from_bytes(model.to_bytes()).shims[0].backend.gpu_id == 0


def test_a_native_layer_skips_a_nan_and_warns_later(cupy):
    model, optimizer = Linear(3, 4).initialize(), thinc_shims.Adam(0.1)
    before = parameters(model)
    with pytest.warns(RuntimeWarning, match="NaN"):
        model.begin_update(cupy.asarray(X))[1](cupy.asarray(DY) * numpy.nan)
        model.finish_update(optimizer)
        assert same(parameters(model), before)
        train(model, optimizer, 1, cupy.asarray(X))
    assert all(numpy.isfinite(each).all() for each in parameters(model).values())


def test_an_lstm_keeps_its_weights_in_one_buffer(cupy):
    torch = pytest.importorskip("torch")
    model, optimizer = wrap(lstm := torch.nn.LSTM(4, 3)), Adam(0.1)
    lstm.flatten_parameters()

    def buffers():
        return len({each.untyped_storage().data_ptr() for each in lstm.parameters()})

    backprops = [model.begin_update(cupy.asarray(X))[1] for _ in range(2)]
    for backprop in backprops:  # The first step comes while the second backprop is pending.
        backprop((cupy.asarray(DY), None))
        model.finish_update(optimizer)
        assert buffers() == 1
    with model.use_params(optimizer.averages):
        assert buffers() == 1
    assert buffers() == 1 and model.from_bytes(model.to_bytes()) and buffers() == 1
