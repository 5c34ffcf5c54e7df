import multiprocessing

import numpy
import paddle
import pytest
from paddle import nn
from paddle.jit.sot.utils import min_graph_size_guard
from thinc.api import SGD, Adam, set_dropout_rate

from tests.conformance.models import DY, X
from tests.conformance.test_copies import COPIERS
from tests.conformance.test_training import has_dropout
from tests.kits import paddle_kit as kit
from tests.reference import close, same, train
from thinc_shims import ShimError, parameters, wrap

from .models import Cubed, Decorated, at_home, check, check_backprop

both = pytest.mark.parametrize("full_graph", [True, False])


@pytest.fixture(autouse=True)
def _compile_small_graphs():
    """With full_graph=False, Paddle runs a graph of a few operations eagerly."""
    with min_graph_size_guard(0):
        yield


def twins(make, full_graph):
    static, eager = make(), make()
    eager.set_state_dict(static.state_dict())
    return paddle.jit.to_static(static, full_graph=full_graph), eager


@both
def test_a_static_layer_trains_copies_and_loads_as_its_eager_twin(full_graph):
    model, twin = map(wrap, twins(kit.Unregistered, full_graph))
    for each in (model, twin):
        train(each, SGD(0.01), 3)
    close(model.predict(X), twin.predict(X))
    before, data = parameters(model), twin.to_bytes()
    expected = train(twin, SGD(0.01)).predict(X)
    for copier in COPIERS.values():
        copied = copier(model)
        assert type(copied.shims[0].module.forward) is type(model.shims[0].module.forward)
        close(train(copied, SGD(0.01)).predict(X), expected)
    assert same(parameters(model), before)
    close(model.from_bytes(twin.to_bytes()).predict(X), expected)
    close(model.from_bytes(data).predict(X), twin.from_bytes(data).predict(X))


@both
def test_a_static_pylayer_has_a_late_backprop(full_graph):
    static, eager = twins(Cubed, full_graph)
    expected, model = at_home(eager, X, DY), wrap(static)
    _, late = model.begin_update(X)
    check(model, X, DY, expected)
    model.finish_update(SGD(0.1))
    model.begin_update(-X)
    check_backprop(model, late, DY, expected)


@both
def test_a_static_backprop_says_that_it_runs_only_once(full_graph):
    static, eager = twins(kit.Unregistered, full_graph)
    expected, model = at_home(eager, X, DY), wrap(static, retain_graph=True)
    _, backprop = model.begin_update(X)
    check_backprop(model, backprop, DY, expected)
    with pytest.raises(ShimError, match="call it once"):
        backprop(DY)


@both
def test_a_static_layer_follows_rates_modes_and_parameters(full_graph):
    net = paddle.jit.to_static(kit.Net(rate=0.5), full_graph=full_graph)
    model = wrap(net, dropout=0.5)
    assert has_dropout(model) and (model.predict(X) == model.predict(X)).all()
    assert not has_dropout(set_dropout_rate(model, 0.0))
    kit.hold_statistics(net)
    close(model.begin_update(X)[0], model.predict(X))
    net.last.weight = kit.parameter(numpy.zeros((6, 3)))
    net.last.weight.trainable = False
    close(model.begin_update(X)[0], numpy.zeros((5, 3)))
    net.last.weight.trainable = True
    assert parameters(train(model, SGD(0.1)))["last.weight"].any()


@pytest.mark.parametrize("how", COPIERS)
def test_a_decorated_forward_copies(how):
    model = train(wrap(Decorated()), Adam(0.1))
    copied, before = COPIERS[how](model), model.predict(X)
    expected = train(copied, Adam(0.1)).predict(X)
    close(model.predict(X), before)
    close(train(model, Adam(0.1)).predict(X), expected)


@both
def test_a_static_embedding_refuses_an_id_outside_it(full_graph):
    inner = nn.Embedding(4, 3, padding_idx=0)
    model = wrap(paddle.jit.to_static(nn.Sequential(inner), full_graph=full_graph))
    ids = numpy.array([[1, 3]])
    close(model.begin_update(ids)[0], inner.weight.numpy()[ids])
    for wrong in (-1, 4, 10**9):
        with pytest.raises(ShimError):
            model.predict(numpy.array([[1, wrong]]))


def test_a_forked_child_is_told_to_use_spawn():
    model = wrap(Decorated())
    model.predict(X)

    def child():
        with pytest.raises(ShimError, match="spawn"):
            model.predict(X)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


def test_a_loaded_program_trains_and_takes_saved_weights(tmp_path):
    layer, path = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), str(tmp_path / "net")
    paddle.jit.save(layer, path, [paddle.static.InputSpec([None, 4])])
    model = train(wrap(paddle.jit.load(path)), Adam(0.1), 3)
    close(model.predict(X), train(wrap(layer), Adam(0.1), 3).predict(X))
    close(wrap(paddle.jit.load(path)).from_bytes(model.to_bytes()).predict(X), model.predict(X))
    with pytest.raises(ShimError, match="Load it again"):
        model.copy()
